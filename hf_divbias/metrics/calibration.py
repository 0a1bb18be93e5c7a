"""How sharp a head's logits must be to fit some labels."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

Blocks = Callable[[], Iterable[Tensor]]
"""Gives the heads' logits, in blocks of (rows, heads, classes), as often as it is called."""

SHARPNESS = torch.tensor([0.25, 0.4, 0.6, 0.9, 1.35, 2.0, 3.0, 4.5, 7.0, 10.0])  # Factors for logits of unit spread.

_LABEL_NOISE = 0.02


def fitting_sharpness(blocks: Blocks, labels: np.ndarray) -> Tensor:
    """Return the log of the sharpness with which each head fits these labels, (heads,)."""
    return total_log_likelihoods(blocks, labels, logit_spreads(blocks)).softmax(-1) @ SHARPNESS.log()


def best_scale(logits: Tensor, labels: np.ndarray) -> float:
    """Return the factor that makes one head's logits, (rows, classes), fit the labels."""
    return float(fitting_sharpness(lambda: [logits[:, None]], labels).exp() / logit_spreads(lambda: [logits[:, None]]))


def logit_spreads(blocks: Blocks) -> Tensor:
    """Return the usual deviation of a row's logits from their mean, (heads,)."""
    return torch.cat([logits.var(-1, correction=0) for logits in blocks()]).mean(0).sqrt().clamp_min(1e-6)


def total_log_likelihoods(blocks: Blocks, labels: np.ndarray, spreads: Tensor) -> Tensor:
    """Return the sum over the rows, (heads, sharpness)."""
    return torch.stack([fits.sum(0) for _, fits in log_likelihoods(blocks, labels, spreads)]).sum(0)


def log_likelihoods(blocks: Blocks, labels: np.ndarray, spreads: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    """Yield each block with its log-likelihoods, (rows, heads, sharpness)."""
    start = 0
    for logits in blocks():
        unit, truth = logits / spreads[:, None], torch.tensor(labels[start : start + len(logits)])
        probabilities = torch.stack([(unit * s).softmax(-1)[torch.arange(len(truth)), :, truth] for s in SHARPNESS], -1)
        yield logits, ((1 - _LABEL_NOISE) * probabilities + _LABEL_NOISE / logits.shape[-1]).log()
        start += len(logits)
