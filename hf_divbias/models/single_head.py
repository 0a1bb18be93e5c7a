"""Turn one head of a `MultiHeadModel` into a classifier with its own copy of the backbone."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_divbias.models.bank import Head
from hf_divbias.models.encoder import EncoderConfig, EncoderModel
from hf_divbias.models.one_head import OneHeadConfig, OneHeadModel
from hf_divbias.models.stock import fits_stock_class, stock_classifier
from hf_divbias.models.stock_attention import attention_classifier, fits_stock_attention

_LEAST_SHARE = 1e-4  # Of a token head's logit in another head's. A smaller one is left out of an export.
_NO_BIAS = 1e-4  # What rounding leaves of a bias of zero.


@torch.no_grad()
def classifier_of(source: EncoderModel, layers: Head) -> PreTrainedModel:
    """Return a classifier that gives exactly the logits of these layers on the source's features."""
    if not (read := _token_heads_in(source, layers)):
        return pooled_classifier(source, layers)
    assert source.token_heads is not None
    if source.backbone is not None and _fits_attention_layer(source, layers):
        own, (weight, bias), index = source.token_heads, layers[0], read[0]
        mix = own.gain * weight[:, source.config.pooled_features :].unflatten(1, own.bias.shape)[:, index]
        weight, query = mix @ own.weight[index] / own.scale, own.query[index] / own.scale
        bias = bias + mix @ own.bias[index] - weight @ own.centre
        return attention_classifier(source.backbone, source.config, query, weight, bias).requires_grad_().eval()
    model = OneHeadModel(one_head_config(source.config, head_hidden_sizes=[]), copy.deepcopy(source.backbone))
    model.token_heads = copy.deepcopy(source.token_heads)
    model.layers[0].weight, model.layers[0].bias = map(nn.Parameter, layers[0])
    return model.requires_grad_().eval()


@torch.no_grad()
def pooled_classifier(source: EncoderModel, layers: Head) -> PreTrainedModel:
    """Like `classifier_of`, but without the layers' weights on any token heads."""
    width, given = source.config.pooled_features, source.config
    layers = [(layers[0][0][:, :width].contiguous(), layers[0][1]), *layers[1:]]
    hidden = [len(bias) for _, bias in layers[:-1]]
    config = one_head_config(given, head_hidden_sizes=hidden, token_heads=None, num_features=width)
    if source.backbone is not None and len(layers) == 1 and fits_stock_class(config):
        return stock_classifier(source.backbone, config, *layers[0]).eval()
    backbone = copy.deepcopy(source.backbone)
    slots: list[nn.Module]
    fits_layer = len(layers) == 1 and (given.classifier_bias or layers[0][1].abs().max() < _NO_BIAS)
    if backbone is not None and given.pooling == "classifier" and fits_layer:
        model, slots = backbone, [nn.Linear(width, given.num_labels, given.classifier_bias)]
        model.set_submodule(given.classifier_path, slots[0])
    else:
        model = OneHeadModel(config, backbone)
        slots = list(model.layers)
    for slot, (weight, bias) in zip(slots, layers, strict=True):
        slot.weight, slot.bias = nn.Parameter(weight), None if slot.bias is None else nn.Parameter(bias)
    return model.requires_grad_().eval()


def needs_distilling(source: EncoderModel, layers: Head) -> bool:
    """Say whether only its token heads keep a head from going into the stock class."""
    has_stock_class = source.config.pooling == "classifier" or fits_stock_class(source.config)
    return has_stock_class and bool(_token_heads_in(source, layers)) and not _fits_attention_layer(source, layers)


def one_head_config(config: EncoderConfig, **changes: Any) -> OneHeadConfig:
    """Return the configuration of a classifier with this encoder and these classes."""
    names = (*EncoderConfig.__annotations__, "id2label", "label2id")
    return OneHeadConfig(**{name: getattr(config, name) for name in names} | changes)


def _token_heads_in(source: EncoderModel, layers: Head) -> list[int]:
    """Return the indices of the token heads that have a share in a head."""
    if source.token_heads is None:
        return []
    shares = source.token_heads.gain * layers[0][0][:, source.config.pooled_features :].abs().amax(0)
    return (shares.view_as(source.token_heads.bias).amax(1) > _LEAST_SHARE).nonzero().flatten().tolist()


def _fits_attention_layer(source: EncoderModel, layers: Head) -> bool:
    alone = len(_token_heads_in(source, layers)) == 1 and not layers[0][0][:, : source.config.pooled_features].any()
    return alone and fits_stock_attention(source.config)
