"""Active learning: which rows to query."""

import numpy as np
import torch
from torch import Tensor

from hf_divbias.features.affine import (
    TINY,
    doubt,
    softmax,
)
from hf_divbias.heads.adapted import BIAS_VARIANCE, Adaptation
from hf_divbias.heads.neighbours import TargetGraph

MOST_POOL_ROWS = 20_000

_SHARPNESS = 0.7
_LABEL_NOISE = 0.05
_MOST_HEADS = 128
_NUMBERS_HELD = 2**26


_ASKING_VARIANCE = 5.0  # That of the slight correction. With the large one, a rare class was found less often.
_SAME = 1e-4  # A squared distance that rounding alone can cause.
_LEAST_DOUBT = 0.02  # No answer is taken to be certain.
_UNCHECKED, _CHECK_EVERY, _CHECK_NOISE = 8, 4, 4.0  # The noise is that of a toss between two classes.


def query_by_variance(
    target: TargetGraph, fitted: Adaptation, labelled: np.ndarray, count: int, allowed: np.ndarray
) -> np.ndarray:
    """Return the indices of the target rows whose labels would most lower the logits' variance at doubtful rows.

    Rows are chosen one after the other, as if the earlier ones had been answered. Near-duplicates of those and of the
    `labelled` rows, (labelled, features), come only when nothing else is left, and exact ones never. `allowed` masks
    all target rows.

    In a long batch, every fourth row is one that the head is sure of. The doubtful rows may all be those on which a
    shortcut and the evidence clash, and their labels alone would teach the shortcut's opposite.
    """
    allowed = allowed[target.indices]
    known, unit = target.smoothed(labelled), target.space(target.rows)
    logits = np.vstack([fitted.logits, fitted.head(labelled)])
    noise = (1 / np.maximum(doubt(softmax(logits)), _LEAST_DOUBT)).astype(np.float32)
    care = doubt(softmax(fitted.logits + fitted.even)).astype(np.float32)  # A rare class's border counts in full.
    size, sure = len(unit), care <= np.median(care)
    kernel = _ASKING_VARIANCE * target.kernel + BIAS_VARIANCE
    among = _ASKING_VARIANCE * known @ known.T + BIAS_VARIANCE + np.diag(noise[size:])
    across = _ASKING_VARIANCE * known @ target.smooth.T + BIAS_VARIANCE
    kernel -= across.T @ np.linalg.solve(among, across)
    distances = _distances(unit, target.space(labelled))
    gains, variances = care @ np.square(kernel), kernel.diagonal() + noise[:size]
    chosen: list[int] = []
    columns = np.zeros((0, size), np.float32)
    while len(chosen) < count and (fresh := allowed & (distances > _SAME)).any():
        apart = fresh & (distances > target.near)
        offered, worth = apart if apart.any() else fresh, gains / variances
        if len(chosen) >= _UNCHECKED and len(chosen) % _CHECK_EVERY == _CHECK_EVERY - 1 and (offered & sure).any():
            offered, worth = offered & sure, gains / (variances - noise[:size] + _CHECK_NOISE)
        best = int(np.where(offered, worth, -np.inf).argmax())
        column = (kernel[best] - columns[:, best] @ columns) / np.sqrt(variances[best])
        cared = care * column
        gains += column * (column * (cared @ column) - 2 * (kernel @ cared - columns @ cared @ columns))
        variances, columns = np.maximum(variances - column**2, TINY), np.vstack([columns, column])
        distances = np.minimum(distances, _distances(unit, unit[[best]]))
        chosen.append(best)
    return target.indices[chosen]


def _distances(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return each row's squared distance to the nearest of the others."""
    lengths = [np.einsum("ij,ij->i", side, side) for side in (rows, others)]
    return lengths[0] + (lengths[1] - 2 * rows @ others.T).min(1, initial=np.inf)


def query_by_disagreement(logits: Tensor, prior: Tensor, count: int) -> list[int]:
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
