"""Write a linear head on mean or first-token pooling into the weights of a stock `...ForSequenceClassification`.

Those classes read the first token, through a dense layer and an activation. One more encoder layer, which attends to
all tokens alike and has no feed-forward part, leaves the layer norm of the tokens' mean there. The dense layer hands
that on where its activation is linear. The constants are powers of two, so they cost no digits.
"""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from hf_divbias.models.encoder import EncoderConfig

_FADE = 2.0**-14  # On the tokens that enter the added layer, so that its residual path counts for nothing.
_GAIN = 2.0**8  # On their mean. The two are apart so that either stays within the range of float16.
_BALLAST = 2.0**15  # A constant so large that a layer norm divides all rows by the same number.
_TANH_GAIN = 2.0**-11
_DROWNING = 2.0**20  # Its square is an attention score to which adding a position's bias changes no bit.


@dataclass(frozen=True)
class _Family:
    """The names of a stock class's parts. Those from `query` on are within one encoder layer."""

    dense: str
    classifier: str
    tanh: bool = True
    relative_bias: bool = False
    layers: str = "encoder.layer"
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    output: str = "attention.output.dense"


_ROBERTA = _Family("classifier.dense", "classifier.out_proj")
_FAMILIES = {
    "bert": _Family("bert.pooler.dense", "classifier"),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "electra": _Family("classifier.dense", "classifier.out_proj", tanh=False),
    "mpnet": _Family(
        *("classifier.dense", "classifier.out_proj", True, True, "encoder.layer"),
        *(f"attention.attn.{part}" for part in "qkvo"),
    ),
    "distilbert": _Family(
        *("pre_classifier", "classifier", False, False, "transformer.layer"),
        *(f"attention.{part}_lin" for part in ("q", "k", "v", "out")),
    ),
}


def can_pool(backbone: PreTrainedConfig, pooling: str) -> bool:
    """Say whether the backbone's stock classifier can be made to pool so."""
    return (
        backbone.model_type in _FAMILIES and pooling in ("mean", "cls") and not getattr(backbone, "is_decoder", False)
    )


def fits_stock_class(config: EncoderConfig) -> bool:
    """Say whether `stock_classifier` can hold a linear head on these features."""
    if config.backbone_config is None or not can_pool(config.backbone_config, config.pooling):
        return False
    if config.dense_layers or config.unpooled_tokens or config.normalisation == "l2":
        return False
    return config.pooling == "cls" or bool(config.normalisation) or config.num_labels + 3 <= config.num_features


@torch.no_grad()
def stock_classifier(backbone: PreTrainedModel, config: EncoderConfig, weight: Tensor, bias: Tensor) -> PreTrainedModel:
    """Return a copy of the backbone that gives the logits of the head `weight`, (classes, features), and `bias`."""
    family, width = _FAMILIES[backbone.config.model_type], config.num_features
    grown = config.pooling == "mean" or bool(config.normalisation)
    model = _with_more_layers(backbone, config, int(grown)).to(weight.device)
    layers = model.base_model.get_submodule(family.layers)
    if grown:
        _pass_on(layers[-1])
    if config.pooling == "mean" and config.normalisation:
        _average(layers, family, _GAIN * torch.eye(width))
    elif config.pooling == "mean":
        weight = _average_logits(layers, family, weight)
    if config.normalisation:
        weight = weight / width**0.5  # A layer norm gives vectors of that length.
    _read_linearly(model, family, width**0.5 if grown else _largest_length(layers[-1]), weight, bias)
    return model


def _with_more_layers(backbone: PreTrainedModel, config: EncoderConfig, count: int) -> PreTrainedModel:
    settings = copy.deepcopy(backbone.config)
    settings.num_hidden_layers += count
    settings.id2label, settings.label2id = dict(config.id2label), dict(config.label2id)
    settings.problem_type = "single_label_classification"
    with torch.random.fork_rng(devices=[]), no_init_weights():  # Drawing them would be a third of a selection's time.
        model = AutoModelForSequenceClassification.from_config(settings, dtype=torch.float32)
    for values in model.parameters():
        values.zero_()
    model.base_model.load_state_dict(backbone.state_dict(), strict=False)
    return model


def _pass_on(layer: nn.Module) -> None:
    """Make an encoder layer give the plain layer norm of its input."""
    for values in layer.parameters():
        values.zero_()
    for norm in _norms(layer):
        norm.weight.fill_(1)


def _average(layers: nn.ModuleList, family: _Family, projection: Tensor) -> None:
    """Make the last layer normalise `projection` of the tokens' mean, in place of each token."""
    for values in _norms(layers[-2])[-1].parameters():
        values.mul_(_FADE)
    part = layers[-1].get_parameter
    part(f"{family.value}.weight").copy_(torch.eye(len(projection)) / _FADE)
    part(f"{family.output}.weight").copy_(projection)
    if family.relative_bias:  # All layers share it, so it cannot be set to zero.
        for name in (family.query, family.key):
            part(f"{name}.bias").fill_(_DROWNING)


def _average_logits(layers: nn.ModuleList, family: _Family, weight: Tensor) -> Tensor:
    """Make the last layer hold the logits of the mean as it is, and return the weight that reads them out.

    The first coordinates hold the logits, the last two hold the ballast, and those between make the sum zero.
    """
    classes, width = weight.shape
    spare = width - classes - 2
    rows = torch.cat([weight, -weight.sum(0).expand(spare, -1) / spare])
    gain = _GAIN / (torch.linalg.matrix_norm(rows.cpu(), 2).clamp_min(1e-12).item() * _largest_length(layers[-2]))
    _average(layers, family, nn.functional.pad(gain * rows, (0, 0, 0, 2)))
    layers[-1].get_parameter(f"{family.output}.bias")[-2:] = torch.tensor([_BALLAST, -_BALLAST])
    norm = _norms(layers[-1])[-1]
    norm.weight[:classes], norm.weight[classes:] = _BALLAST / _GAIN, 0
    return torch.eye(classes, width, device=weight.device) * _GAIN * (2 / width) ** 0.5 / gain


def _read_linearly(model: PreTrainedModel, family: _Family, largest: float, weight: Tensor, bias: Tensor) -> None:
    """Apply the head to the first token, whose values are at most `largest`.

    tanh is linear near zero, and ReLU and GELU are linear well above it.
    """
    dense, classifier = model.get_submodule(family.dense), model.get_submodule(family.classifier)
    gain, shift = (_TANH_GAIN, 0.0) if family.tanh else (1.0, largest + 6)
    dense.weight.copy_(gain * torch.eye(weight.shape[1]))
    dense.bias.fill_(shift)
    classifier.weight.copy_(weight / gain)
    classifier.bias.copy_(bias - shift * weight.sum(1))


def _largest_length(layer: nn.Module) -> float:
    """Return a bound on the length of any token that leaves this layer."""
    norm = _norms(layer)[-1]
    return float(norm.weight.abs().max() * len(norm.weight) ** 0.5 + norm.bias.norm())


def _norms(layer: nn.Module) -> list[nn.LayerNorm]:
    return [module for module in layer.modules() if isinstance(module, nn.LayerNorm)]
