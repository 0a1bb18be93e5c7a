"""Active learning: which rows to query."""

import numpy as np
import torch
from torch import Tensor

MOST_POOL_ROWS = 20_000

_SHARPNESS = 0.7
_LABEL_NOISE = 0.05
_MOST_HEADS = 128
_NUMBERS_HELD = 2**26


def query_rows(logits: Tensor, prior: Tensor, count: int) -> list[int]:
    """Return the indices of the rows whose labels would best tell the heads apart, given (rows, heads, classes).

    Each head is a guess at how labels come about, with its `prior` weight. Once some rows are labelled, the risk of
    mistaking one guess for another is bounded by the product of their Bhattacharyya coefficients on those rows. A
    mistake costs the share of rows on which the two differ. Rows are added one by one so that the bound on the expected
    cost falls most. That favours rows on which the heads differ and are sure.
    """
    kept, costs = _unlike_heads(logits.argmax(-1).T.numpy(), prior.numpy())
    logits = logits[:, kept]
    spread = logits.var(-1, correction=0).mean(0).sqrt().clamp_min(1e-12)[:, None]  # A head's own scale says little.
    probabilities = (_SHARPNESS * (logits.shape[-1] - 1) ** 0.25 * logits / spread).softmax(-1)
    roots = ((1 - _LABEL_NOISE) * probabilities + _LABEL_NOISE / logits.shape[-1]).sqrt()
    doubt = (costs @ roots * roots).sum((1, 2))  # Low where the heads differ.
    pool = doubt.argsort(stable=True)[: max(count, _NUMBERS_HELD // len(kept) ** 2)]
    overlaps, bounds = (roots[pool] @ roots[pool].mT).flatten(1), costs.flatten()
    chosen: list[int] = []
    for _ in range(min(count, len(pool))):
        remaining = overlaps @ bounds
        remaining[chosen] = torch.inf
        chosen.append(int(remaining.argmin()))
        bounds = bounds * overlaps[chosen[-1]]
        bounds /= bounds.max().clamp_min(1e-30)
    return pool[chosen].tolist()


def _unlike_heads(predicted: np.ndarray, prior: np.ndarray) -> tuple[list[int], Tensor]:
    """Take the control and, one by one, the head that adds most. Return them, and the weighted cost of each pair."""
    kept, distances = [0], [(predicted != predicted[0]).mean(1)]
    while len(kept) < _MOST_HEADS and (gains := np.min(distances, axis=0) * np.sqrt(prior)).max() > 0:
        kept.append(int(gains.argmax()))
        distances.append((predicted != predicted[kept[-1]]).mean(1))
    weights = np.sqrt(np.bincount(np.argmin(distances, axis=0), prior, len(kept)))
    return kept, torch.tensor(np.array(distances)[:, kept] * np.outer(weights, weights), dtype=torch.float32)
