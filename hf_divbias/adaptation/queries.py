"""Active learning: which target rows to query."""

import numpy as np
from scipy.special import softmax

from hf_divbias.adaptation.graph import TargetGraph
from hf_divbias.adaptation.hypotheses import BIAS_VARIANCE, Posterior
from hf_divbias.features.affine import TINY, gini_impurity
from hf_divbias.features.repeats import squared_distances

_ASKING_VARIANCE = 5.0  # That of the small correction. With the large one, a rare class was found less often.
_SAME = 1e-4  # A squared distance that rounding alone can cause.
_LEAST_IMPURITY = 0.02  # No answer is taken to be certain.
_CYCLE, _FIRST_RANDOM = 4, 8  # In each cycle of questions one is random, and one may be about a distinct part.


def query_by_variance(
    target: TargetGraph, fitted: Posterior, labelled: np.ndarray, count: int, allowed: np.ndarray, avoided: np.ndarray
) -> np.ndarray:
    """Return the indices of the target rows whose labels would most lower the logits' variance at uncertain rows.

    Rows are chosen one after the other, as if the earlier ones had been answered. Near-duplicates of those and of the
    `labelled` rows, (labelled, features), come only when nothing else is left, and exact ones never. `allowed` masks
    all target rows. The sample's `avoided` rows, a mask, come only by chance.

    From the ninth label on, every fourth row is drawn at random. The uncertain rows alone would hide the mistakes that
    the head is sure of, and may all be those on which a shortcut and the evidence clash. Each small, distinct part of
    a large target gets one question too, since it has too few rows to win one by its variance.
    """
    allowed = allowed[target.indices]
    known, unit = target.transform(labelled), target.scaling(target.rows)
    logits = np.vstack([fitted.logits, fitted.head(labelled)])
    noise = (1 / np.maximum(gini_impurity(softmax(logits, 1)), _LEAST_IMPURITY)).astype(np.float32)
    # Under a uniform prior, so that a rare class's border counts in full.
    uncertainty = gini_impurity(softmax(fitted.logits + fitted.to_uniform, 1)).astype(np.float32)
    size = len(unit)
    kernel = _ASKING_VARIANCE * target.kernel + BIAS_VARIANCE
    among = _ASKING_VARIANCE * known @ known.T + BIAS_VARIANCE + np.diag(noise[size:])
    across = _ASKING_VARIANCE * known @ target.smooth.T + BIAS_VARIANCE
    kernel -= across.T @ np.linalg.solve(among, across)
    distances = _distances(unit, target.scaling(labelled))
    gains, variances = uncertainty @ np.square(kernel), kernel.diagonal() + noise[:size]
    luck = np.random.default_rng(0).random(size)
    chosen: list[int] = []
    columns = np.zeros((0, size), np.float32)
    while len(chosen) < count and (fresh := allowed & (distances > _SAME)).any():
        apart = fresh & (distances > target.duplicate_distance)
        offered, turn = apart if apart.any() else fresh, len(labelled) + len(chosen)
        parts = target.parts[apart[target.parts]]
        if turn % _CYCLE == _CYCLE - 1 and len(parts):
            best = int(parts[0])
        else:
            worth = luck if turn >= _FIRST_RANDOM and turn % _CYCLE == 0 else np.where(avoided, -1, gains / variances)
            best = int(np.where(offered, worth, -np.inf).argmax())
        column = (kernel[best] - columns[:, best] @ columns) / np.sqrt(variances[best])
        weighted = uncertainty * column
        gains += column * (column * (weighted @ column) - 2 * (kernel @ weighted - columns @ weighted @ columns))
        variances, columns = np.maximum(variances - column**2, TINY), np.vstack([columns, column])
        distances = np.minimum(distances, _distances(unit, unit[[best]]))
        chosen.append(best)
    return target.indices[chosen]


def _distances(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return each row's squared distance to the nearest of the others."""
    return squared_distances(rows, others).min(1, initial=np.inf)
