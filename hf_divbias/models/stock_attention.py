"""Write one token head into the weights of a stock classifier, as one more encoder layer.

That layer's queries are a constant, its keys are the tokens' products with the head's query, and its values hold the
head's linear layer. The layers after the one that the head reads are left out.
"""

import copy
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import AutoModelForImageClassification, PreTrainedModel
from transformers.initialization import no_init_weights

from hf_divbias.models import stock
from hf_divbias.models.encoder import EncoderConfig

_VISION_LAYERS = {"vit": "layers", "dinov2": "encoder.layer"}
_QUERY_AND_KEY = {"distilbert": ("attention.q_lin", "attention.k_lin")}
_BERT_QUERY_AND_KEY = ("attention.self.query", "attention.self.key")
_SINGLE_TOKEN = 32  # A head may attend to one token that points just its way, where a mean of many would be short.
_GAIN = 2.0**16  # Of a ViT's logits, so that they outweigh the residual connection. float16 cannot hold them.
_OFFSET = 2.0**12  # In logits. Beside so large a constant, the last layer norm divides every row by the same number.


def fits_stock_attention(config: EncoderConfig) -> bool:
    """Say whether `attention_classifier` can hold a token head of this model."""
    backbone: Any = config.backbone_config
    if backbone is None or not config.token_heads or 2 * (config.num_labels + 2) > config.token_heads["width"]:
        return False
    if backbone.model_type in _VISION_LAYERS:
        return getattr(backbone, "qkv_bias", True)
    return stock.can_pool(backbone, "mean") and not stock.needs_pooling_layer(backbone, "mean")


@torch.no_grad()
def attention_classifier(
    backbone: PreTrainedModel, config: EncoderConfig, query: Tensor, weight: Tensor, bias: Tensor
) -> PreTrainedModel:
    """Return a copy of the backbone whose logits are `weight @ Σ softmax(tokens @ query) tokens + bias`.

    The shapes are (width,), (classes, width) and (classes,).
    """
    assert config.token_heads
    depth = config.token_heads["layer"] % (backbone.config.num_hidden_layers + 1)
    write = _vision if backbone.config.model_type in _VISION_LAYERS else _text
    model = write(backbone.base_model, depth, *(one.cpu().float() for one in (query, weight, bias)))
    model.config.id2label, model.config.label2id = dict(config.id2label), dict(config.label2id)
    model.config.problem_type, model.num_labels = "single_label_classification", len(bias)
    return model.to(backbone.device)


def _text(base: PreTrainedModel, depth: int, query: Tensor, weight: Tensor, bias: Tensor) -> PreTrainedModel:
    """One added layer normalises the tokens, and the next pools them."""
    kind = base.config.model_type
    family = stock.FAMILIES[kind]
    model, layers = stock.classifier_of(base, depth + 2 - base.config.num_hidden_layers)
    for layer in layers[depth:]:
        _clear(layer)
    weight = stock.average_without_normalising(layers, family, weight)
    linears = (layers[-1].get_submodule(name) for name in _QUERY_AND_KEY.get(kind, _BERT_QUERY_AND_KEY))
    _attend(query / stock.TOKEN_SIZE, base.config.num_attention_heads, *linears)
    stock.read_first_token(model, family, weight, bias, _SINGLE_TOKEN)
    return model


def _vision(base: PreTrainedModel, depth: int, query: Tensor, weight: Tensor, bias: Tensor) -> PreTrainedModel:
    """The added layer writes the logits into the first features, and a large constant into the last two."""
    settings, (classes, width) = copy.deepcopy(base.config), weight.shape
    settings.num_hidden_layers, settings.num_labels = depth + 1, classes
    if hasattr(settings, "stage_names"):  # DINOv2's, which loading checks against the number of layers.
        settings.stage_names = ["stem", *(f"stage{number + 1}" for number in range(depth + 1))]
        settings.set_output_features_output_indices(None, None)
    with torch.random.fork_rng(devices=[]), no_init_weights():
        model = AutoModelForImageClassification.from_config(settings, dtype=torch.float32)
    model.base_model.load_state_dict(base.state_dict(), strict=False)
    layer, norm = model.base_model.get_submodule(_VISION_LAYERS[settings.model_type])[-1], model.base_model.layernorm
    for part in (layer, norm, model.classifier):
        _clear(part)
    attention = layer.attention
    _attend(query, settings.num_attention_heads, attention.q_proj, attention.k_proj)
    attention.v_proj.weight[:classes] = weight
    attention.o_proj.weight[:classes, :classes] = _GAIN * torch.eye(classes)
    attention.o_proj.bias[-2:] = _GAIN * _OFFSET * torch.tensor([1.0, -1.0])
    if hasattr(layer, "layer_scale1"):
        layer.layer_scale1.lambda1.fill_(1)
    norm.weight[: classes + 1] = _OFFSET * (2 / width) ** 0.5
    model.classifier.weight[:, :classes] = torch.eye(classes)
    model.classifier.weight[:, classes] = -1  # That feature holds the mean, which the layer norm has taken off.
    model.classifier.bias.copy_(bias)
    return model


def _attend(query: Tensor, attention_heads: int, *query_and_key: nn.Module) -> None:
    """Give all of a layer's attention heads the scores `tokens @ query`."""
    constant, key = (cast(nn.Linear, layer) for layer in query_and_key)
    size = constant.out_features // attention_heads
    constant.bias.fill_(size**-0.5)
    key.weight.copy_(query.expand_as(key.weight))


def _clear(module: nn.Module) -> None:
    """Make its layer norms plain, and all else zero."""
    for values in module.parameters():
        values.zero_()
    for norm in module.modules():
        if isinstance(norm, nn.LayerNorm):
            norm.weight.fill_(1)
