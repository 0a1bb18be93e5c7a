"""Which rows to label."""

import numpy as np
import torch
from torch import Tensor

MOST_POOL_ROWS = 20_000

_SHARPNESS = 2.0
_LABEL_NOISE = 0.05
_MOST_HEADS = 72
_NUMBERS_HELD = 2**25


def telling_rows(logits: Tensor, count: int) -> list[int]:
    """Return the places of the rows whose labels would best tell the heads apart, given (rows, heads, classes).

    Each head is a guess at how labels come about. After some rows are labelled, the chance of mistaking one guess for
    another is bounded by the product of their Bhattacharyya coefficients on those rows. Rows are added one by one so
    that the sum of this bound over all pairs falls most. That favours rows on which the heads differ and are sure.
    """
    centred = logits - logits.mean(-1, keepdim=True)
    spread = centred.square().mean((0, 2), keepdim=True).sqrt().clamp_min(1e-12)  # A head's own scale says little.
    chances = (_SHARPNESS / 2 * centred / spread).softmax(-1)
    roots = ((1 - _LABEL_NOISE) * chances + _LABEL_NOISE / logits.shape[-1]).sqrt()[:, _unlike_heads(logits)]
    heads = roots.shape[1]
    doubt = roots.sum(1).square().sum(-1)  # Low where the heads differ.
    pool = doubt.argsort(stable=True)[: max(count, _NUMBERS_HELD // heads**2)]
    overlaps = (roots[pool] @ roots[pool].mT).flatten(1)
    bounds = 1 - torch.eye(heads).flatten()
    chosen: list[int] = []
    for _ in range(min(count, len(pool))):
        remaining = overlaps @ bounds
        remaining[chosen] = torch.inf
        chosen.append(int(remaining.argmin()))
        bounds = bounds * overlaps[chosen[-1]]
        bounds /= bounds.max().clamp_min(1e-30)
    return pool[chosen].tolist()


def _unlike_heads(logits: Tensor) -> list[int]:
    """Return the control and, one by one, the head that is furthest from all so far."""
    said = logits.max(-1).indices.T.numpy()
    kept, distances = [0], (said != said[0]).mean(1)
    while len(kept) < _MOST_HEADS and distances.max() > 0:
        kept.append(int(distances.argmax()))
        distances = np.minimum(distances, (said != said[kept[-1]]).mean(1))
    return kept
