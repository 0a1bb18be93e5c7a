"""How strongly a few labels speak for each of many heads.

The highest accuracy among a hundred heads on a few dozen rows is mostly luck. So each head is taken as a hypothesis.
Each kind of head has a prior weight that its members share, so a crowd of near-identical heads gains nothing from its
size. The evidence is the labels' likelihood, averaged over the sharpness of the head's logits. A head that carries over
to the new rows should be about as sharp there as on the training rows: one that is perfect in training and mediocre on
the labels is refuted, where one that is mediocre on both is not.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

Blocks = Callable[[], Iterable[Tensor]]
"""Gives the heads' logits, in blocks of (rows, heads, classes), as often as it is called."""

MOST_AVERAGED = 8

_KIND_WEIGHTS = {"plain": 1.0, "diverse": 0.5, "refit": 0.5, "target": 3.0, "words": 2.0, "labels": 0.5}
_APART = 4.0  # The factor for target heads, if the training signal clearly comes apart on the target rows.
_SHARPNESS = torch.tensor([0.25, 0.4, 0.6, 0.9, 1.35, 2.0, 3.0, 4.5, 7.0, 10.0])  # Factors for logits of unit spread.
_DRIFT, _BREAK = 0.5, 0.15  # The deviation of the log sharpness from training, and the prior that any will do.
_LABEL_NOISE = 0.02
_TEMPER = 0.7  # No head is the true model, so the likelihood counts for less than it would then.
_LEAST_SHARE = 0.02


@dataclass(frozen=True)
class Posterior:
    """The heads after the labels.

    Attributes:
        weights: They add up to 1, (heads,).
        shares: The best few heads' parts in their average, and 0 for the rest, (heads,).
        scales: The factors that make each head's logits fit the labels, (heads,).
        held_out: For each row, the logits of the average that the other rows alone give, (rows, classes).
    """

    weights: Tensor
    shares: Tensor
    scales: Tensor
    held_out: Tensor


def prior_weights(origins: Sequence[Mapping[str, Any]]) -> Tensor:
    """Return each head's weight before any label is seen, given how it was made."""
    kinds = ["labels" if "fitted_on" in provenance else provenance["kind"] for provenance in origins]
    sizes = Counter(kinds)
    weights = torch.tensor([_KIND_WEIGHTS[kind] / sizes[kind] for kind in kinds])
    weights *= torch.tensor([_APART if provenance.get("apart") else 1.0 for provenance in origins])
    return weights / weights.sum()


def fitting_sharpness(blocks: Blocks, labels: np.ndarray) -> Tensor:
    """Return the log of the sharpness with which each head fits these labels, (heads,)."""
    return _total_fits(blocks, labels, _spreads(blocks)).softmax(-1) @ _SHARPNESS.log()


def weigh_heads(
    blocks: Blocks, labels: np.ndarray, prior: Tensor, expected: Tensor, depths: Sequence[int], most: int
) -> Posterior:
    """Weigh the heads, given their `prior` weights.

    Args:
        expected: Each head's `fitting_sharpness` on the training rows, or NaN where that says nothing.
        depths: Each head's number of layers. Only heads as deep as the likeliest one are averaged.
        most: The number of heads that may be averaged.
    """
    spreads, layers, flat = _spreads(blocks), torch.tensor(depths), 1 / len(_SHARPNESS)
    near = (-(((_SHARPNESS.log() - expected[:, None]) / _DRIFT) ** 2) / 2).softmax(-1).nan_to_num(flat)
    before = (prior[:, None] * ((1 - _BREAK) * near + _BREAK * flat)).log()

    def weigh(fits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights = (_TEMPER * fits + before).logsumexp(-1).softmax(-1)
        shares = weights * (layers == layers[weights.argmax(-1, keepdim=True)])
        top, indices = shares.topk(min(most, len(prior)))
        top = top * (top >= _LEAST_SHARE * top[..., :1])
        shares = torch.zeros_like(shares).scatter(-1, indices, top / top.sum(-1, keepdim=True))
        return weights, shares, fits.softmax(-1) @ _SHARPNESS / spreads

    total, held_out = _total_fits(blocks, labels, spreads), []
    for logits, fits in _fits(blocks, labels, spreads):
        _, shares, scales = weigh(total - fits)
        held_out.append((logits * (shares * scales)[..., None]).sum(1))
    return Posterior(*weigh(total), torch.cat(held_out))


def best_scale(logits: Tensor, labels: np.ndarray) -> float:
    """Return the factor that makes one head's logits, (rows, classes), fit the labels."""
    return float(fitting_sharpness(lambda: [logits[:, None]], labels).exp() / _spreads(lambda: [logits[:, None]]))


def _spreads(blocks: Blocks) -> Tensor:
    return torch.cat([logits.var(-1, correction=0) for logits in blocks()]).mean(0).sqrt().clamp_min(1e-6)


def _total_fits(blocks: Blocks, labels: np.ndarray, spreads: Tensor) -> Tensor:
    return torch.stack([fits.sum(0) for _, fits in _fits(blocks, labels, spreads)]).sum(0)


def _fits(blocks: Blocks, labels: np.ndarray, spreads: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    """Yield each block with its log-likelihoods, (rows, heads, sharpness)."""
    start = 0
    for logits in blocks():
        unit, truth = logits / spreads[:, None], torch.tensor(labels[start : start + len(logits)])
        probabilities = torch.stack(
            [(unit * s).softmax(-1)[torch.arange(len(truth)), :, truth] for s in _SHARPNESS], -1
        )
        yield logits, ((1 - _LABEL_NOISE) * probabilities + _LABEL_NOISE / logits.shape[-1]).log()
        start += len(logits)
