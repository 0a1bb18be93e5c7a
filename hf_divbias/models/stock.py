"""Write a linear head on mean or first-token pooling into the weights of a stock `...ForSequenceClassification`.

Those classes read the first token, through a dense layer and an activation. One more encoder layer, with uniform
attention and no feed-forward part, leaves the mean of the tokens there. The dense layer passes that on linearly.

The result must survive float16 and further training. Adam moves every weight by about the learning rate, whatever its
size, so no matrix here is small: only layer norms, which have few weights, scale values down. Large gains are spread
over many weights. In return the logits are not exact. They differ from the head's by about a ten-thousandth of the
largest one, and by up to a hundredth for many classes on a mean that is not normalised.
"""

import copy
from dataclasses import dataclass
from typing import Any, cast

import torch
from scipy.fft import dct
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from hf_divbias.models.encoder import EncoderConfig

TOKEN_SIZE = 1 / 64  # The root mean square of the tokens that are averaged, and of the one that the dense layer reads.
_GAIN = 128  # Of each of two projections of the mean, so that it outweighs the first token's residual connection.
_OFFSET = 128  # In token sizes. Beside so large a constant, a layer norm divides every row by nearly the same number.


@dataclass(frozen=True)
class _Family:
    """The names of a stock class's parts. `value` and `output` are within one encoder layer."""

    dense: str = "classifier.dense"
    classifier: str = "classifier.out_proj"
    tanh: bool = True
    layers: str = "encoder.layer"
    value: str = "attention.self.value"
    output: str = "attention.output.dense"


FAMILIES = {
    "bert": _Family("bert.pooler.dense", "classifier"),
    "roberta": _Family(),
    "xlm-roberta": _Family(),
    "camembert": _Family(),
    "electra": _Family(tanh=False),
    "mpnet": _Family(value="attention.attn.v", output="attention.attn.o"),
    "distilbert": _Family(
        "pre_classifier", "classifier", False, "transformer.layer", "attention.v_lin", "attention.out_lin"
    ),
}


def can_pool(backbone: PreTrainedConfig, pooling: str) -> bool:
    """Say whether the backbone's stock classifier can be made to pool in this way."""
    return backbone.model_type in FAMILIES and pooling in ("mean", "cls") and not getattr(backbone, "is_decoder", False)


def needs_pooling_layer(backbone: PreTrainedConfig, pooling: str) -> bool:
    """Say whether the features must come from `with_pooling_layer` if a head on them is to fit the stock class.

    All layers of MPNet share a bias for relative positions, so none can attend uniformly: its mean is a weighted one.
    """
    return backbone.model_type == "mpnet" and pooling == "mean"


def fits_stock_class(config: EncoderConfig) -> bool:
    """Say whether `stock_classifier` can hold a linear head on these features."""
    backbone: Any = config.backbone_config
    if backbone is None or not can_pool(backbone, config.pooling) or needs_pooling_layer(backbone, config.pooling):
        return False
    if config.dense_layers or config.unpooled_tokens or config.normalisation == "l2":
        return False
    any_size = FAMILIES[backbone.model_type].tanh and (config.pooling == "cls" or bool(config.normalisation))
    return any_size or 2 * (config.num_labels + 1) <= config.pooled_features


@torch.no_grad()
def with_pooling_layer(backbone: PreTrainedModel) -> PreTrainedModel:
    """Return a copy of the backbone with one more layer, whose first token is the layer norm of the tokens' mean."""
    model, layers = classifier_of(backbone, 1)
    _average(layers, FAMILIES[backbone.config.model_type])
    return model.base_model.eval()


@torch.no_grad()
def stock_classifier(backbone: PreTrainedModel, config: EncoderConfig, weight: Tensor, bias: Tensor) -> PreTrainedModel:
    """Return a copy of the backbone that gives the logits of the head `weight`, (classes, features), and `bias`."""
    family, weight = FAMILIES[backbone.config.model_type], weight.cpu().float()
    model, layers = classifier_of(backbone, int(config.pooling == "mean" or bool(config.normalisation)))
    model.config.id2label, model.config.label2id = dict(config.id2label), dict(config.label2id)
    model.config.problem_type, model.num_labels = "single_label_classification", len(bias)
    if config.pooling == "mean" and not config.normalisation:
        weight = average_without_normalising(layers, family, weight)
    else:
        if config.pooling == "mean":
            _average(layers, family)
        if config.normalisation:
            weight = weight / config.num_features**0.5  # A layer norm gives vectors of that length.
        weight = weight / _shrink(layers[-1])
    read_first_token(model, family, weight, bias)
    return model.to(backbone.device)


def classifier_of(backbone: PreTrainedModel, more_layers: int) -> tuple[PreTrainedModel, nn.ModuleList]:
    """Return a stock classifier with the backbone's weights, and its layers. An added layer is a plain layer norm."""
    settings = copy.deepcopy(backbone.config)
    settings.num_hidden_layers += more_layers
    with torch.random.fork_rng(devices=[]), no_init_weights():  # Drawing them would be a third of a selection's time.
        model = AutoModelForSequenceClassification.from_config(settings, dtype=torch.float32)
    for values in model.parameters():
        values.zero_()
    for norm in _norms(model):
        norm.weight.fill_(1)
    model.base_model.load_state_dict(backbone.state_dict(), strict=False)
    return model, model.base_model.get_submodule(FAMILIES[settings.model_type].layers)


def _average(layers: nn.ModuleList, family: _Family) -> None:
    """Make the last layer give the layer norm of the tokens' mean. A rotation and its inverse carry the gain."""
    _shrink(layers[-2])
    value, output = _value_and_output(layers[-1], family)
    rotation = torch.from_numpy(dct(torch.eye(value.in_features).numpy(), norm="ortho"))
    value.weight.copy_(_GAIN * rotation.T)
    output.weight.copy_(_GAIN * rotation)


def average_without_normalising(layers: nn.ModuleList, family: _Family, weight: Tensor) -> Tensor:
    """Make the last layer give the part of the tokens' mean that `weight` reads. Return the weight on that output.

    Runs of earlier releases have such features. The layer holds copies of that part, and of a constant
    that keeps its layer norms linear.
    """
    weight = weight / _shrink(layers[-2])
    value, output = _value_and_output(layers[-1], family)
    basis = _row_basis(weight)
    copies = _signed_copies(len(basis) + 1, weight.shape[1], paired=True)
    signal, constant, count = copies[:, :-1], copies[:, -1], float(copies[:, 0].abs().sum())
    value.weight.copy_(_GAIN / 16 * signal @ basis)
    value.bias.copy_(_GAIN / 16 * _OFFSET * TOKEN_SIZE * constant)
    output.weight.copy_(_GAIN * 4 * copies @ copies.T / count)
    _norms(layers[-1])[-1].weight.copy_(signal.abs().sum(1) * _OFFSET * TOKEN_SIZE * constant.square().mean().sqrt())
    return weight @ basis.T @ signal.T / count


def read_first_token(model: PreTrainedModel, family: _Family, weight: Tensor, bias: Tensor, size: float = 1.0) -> None:
    """Make the dense layer and the classifier apply the head to the first token.

    tanh is linear near zero. For ReLU and GELU, f(x) - f(-x) = x. `size` says how much longer than a mean of
    tokens the part that the head reads can be.
    """
    basis, dense = _row_basis(weight), model.get_submodule(family.dense)
    copies = _signed_copies(len(basis), weight.shape[1], paired=not family.tanh)
    gain, slope = (0.5 / size, 1.0) if family.tanh else (4.0, 0.5)
    dense.weight.copy_(gain * copies @ basis)
    classifier = model.get_submodule(family.classifier)
    classifier.weight = nn.Parameter(weight @ basis.T @ (copies / copies.abs().sum(0)).T / (gain * slope))
    classifier.bias, classifier.out_features = nn.Parameter(bias.float()), len(bias)


def _value_and_output(layer: nn.Module, family: _Family) -> list[nn.Linear]:
    return [cast(nn.Linear, layer.get_submodule(name)) for name in (family.value, family.output)]


def _row_basis(weight: Tensor) -> Tensor:
    """Return orthonormal rows that span those of `weight`, (at most classes, features)."""
    return torch.linalg.qr(weight.T).Q.T


def _signed_copies(size: int, width: int, paired: bool) -> Tensor:
    """Return the matrix, (width, size), that repeats a vector with alternating signs, and pads it with zeros."""
    count = 2 * (width // (2 * size)) if paired else width // size
    copies = torch.cat([(-1) ** number * torch.eye(size) for number in range(count)])
    return nn.functional.pad(copies, (0, 0, 0, width - len(copies)))


def _shrink(layer: nn.Module) -> float:
    """Scale the layer's output to `TOKEN_SIZE`, and return the factor."""
    norm = _norms(layer)[-1]
    factor = TOKEN_SIZE / float((norm.weight.square() + norm.bias.square()).mean().sqrt())
    for values in norm.parameters():
        values.mul_(factor)
    return factor


def _norms(module: nn.Module) -> list[nn.LayerNorm]:
    return [part for part in module.modules() if isinstance(part, nn.LayerNorm)]
