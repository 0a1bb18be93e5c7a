"""How strongly a few labels speak for each of many heads.

The highest accuracy among a hundred heads on a few dozen rows is mostly luck. So each head is taken as a hypothesis.
Each kind of head has a prior weight that its members share, so a crowd of near-identical heads gains nothing from its
size. The evidence is the labels' likelihood, averaged over the sharpness of the head's logits. A head that carries over
to the new rows should be about as sharp there as on the training rows: one that is perfect in training and mediocre on
the labels is refuted, where one that is mediocre on both is not.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hf_divbias.metrics.calibration import SHARPNESS, Blocks, log_likelihoods, logit_spreads, total_log_likelihoods

MOST_AVERAGED = 8

_DRIFT, _BREAK = 0.5, 0.15  # The deviation of the log sharpness from training, and the prior that any will do.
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


def weigh_heads(
    blocks: Blocks, labels: np.ndarray, prior: Tensor, expected: Tensor, depths: Sequence[int], most: int
) -> Posterior:
    """Weigh the heads, given their `prior` weights.

    Args:
        expected: Each head's `fitting_sharpness` on the training rows, or NaN where that says nothing.
        depths: Each head's number of layers. Only heads as deep as the likeliest one are averaged.
        most: The number of heads that may be averaged.
    """
    spreads, layers, flat = logit_spreads(blocks), torch.tensor(depths), 1 / len(SHARPNESS)
    near = (-(((SHARPNESS.log() - expected[:, None]) / _DRIFT) ** 2) / 2).softmax(-1).nan_to_num(flat)
    before = (prior[:, None] * ((1 - _BREAK) * near + _BREAK * flat)).log()

    def weigh(fits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights = (_TEMPER * fits + before).logsumexp(-1).softmax(-1)
        shares = weights * (layers == layers[weights.argmax(-1, keepdim=True)])
        top, indices = shares.topk(min(most, len(prior)))
        top = top * (top >= _LEAST_SHARE * top[..., :1])
        shares = torch.zeros_like(shares).scatter(-1, indices, top / top.sum(-1, keepdim=True))
        return weights, shares, fits.softmax(-1) @ SHARPNESS / spreads

    total, held_out = total_log_likelihoods(blocks, labels, spreads), []
    for logits, fits in log_likelihoods(blocks, labels, spreads):
        _, shares, scales = weigh(total - fits)
        held_out.append((logits * (shares * scales)[..., None]).sum(1))
    return Posterior(*weigh(total), torch.cat(held_out))
