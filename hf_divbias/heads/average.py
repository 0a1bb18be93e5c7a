"""Several heads as one."""

from collections.abc import Sequence

import torch

from hf_divbias.models.bank import Head


def weighted_sum(heads: Sequence[Head], factors: Sequence[float]) -> Head:
    """Return the head whose logits are the weighted sum of these heads'. They must be equally deep."""
    *hidden, last = (list(zip(*layer, strict=True)) for layer in zip(*heads, strict=True))
    weights, biases = ([factor * part for factor, part in zip(factors, parts, strict=True)] for parts in last)
    layers = [
        (torch.block_diag(*own) if index else torch.cat(own), torch.cat(own_biases))
        for index, (own, own_biases) in enumerate(hidden)
    ]
    return [*layers, (torch.cat(weights, 1) if hidden else torch.stack(weights).sum(0), torch.stack(biases).sum(0))]
