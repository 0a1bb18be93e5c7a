"""Find groups of new rows that are unlike the reference rows, and unlike the labelled rows of every class."""

from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

_MOST_GROUPS, _TRIED, _ROUNDS = 5, 12, 4
_LEAST_ROWS, _LEAST_SHARE = 5, 0.02
_LEAST_EVIDENCE = 8.0  # A log likelihood ratio.
_GAP = 10.0  # What a gap of a standard deviation at its edge adds to that, in choosing a ball's radius.
_LEAST_ODDS = 5.0  # A group's ratio of new rows to reference rows, over that of all rows.
_MOST_OF_A_CLASS = 0.25  # A region that holds more of a class's labelled rows belongs to that class.


class _Ball(NamedTuple):
    inside: np.ndarray  # The nearest row first.
    centre: np.ndarray
    edge: float  # The least product of a row inside with the centre.
    evidence: float


def find_groups(
    vectors: np.ndarray, is_new: np.ndarray, strangeness: np.ndarray, labelled: np.ndarray, labels: np.ndarray
) -> list[np.ndarray]:
    """Return the groups, the largest first, each as indices of new rows with the most typical first.

    Args:
        vectors: Unit vectors of the reference rows and the new rows, (rows, width).
        strangeness: (rows,). Groups are grown from the new rows where it is highest.
        labelled: The unit vectors of labelled rows, whose classes are `labels`.
    """
    free, untried = np.ones(len(vectors), bool), is_new.copy()
    groups: list[np.ndarray] = []
    for _ in range(_TRIED):
        if not untried.any() or len(groups) == _MOST_GROUPS:
            break
        start = int(np.where(untried, strangeness, -np.inf).argmax())
        inside, centre, edge, evidence = _grow(start, vectors, np.flatnonzero(free), is_new)
        members = inside[is_new[inside]]
        untried[[start, *members]] = False
        if len(members) < max(_LEAST_ROWS, _LEAST_SHARE * is_new.sum()) or evidence < _LEAST_EVIDENCE:
            continue
        held = np.bincount(labels, labelled @ centre >= edge) / np.bincount(labels).clip(1)
        expected = len(members) * (~is_new).sum() / is_new.sum()
        if held.max() <= _MOST_OF_A_CLASS and _LEAST_ODDS * (len(inside) - len(members)) <= expected:
            groups.append(members)
            free[members] = False
    return sorted(groups, key=len, reverse=True)


def _grow(start: int, vectors: np.ndarray, free: np.ndarray, is_new: np.ndarray) -> _Ball:
    """Move a ball to the mean of its new rows, and take the radius of their greatest excess, as in Kulldorff's scan."""
    share, sizes = is_new.mean(), np.arange(1, len(free) + 1)
    order, size = free[np.argsort(-(vectors @ vectors[start])[free], kind="stable")], 0
    for _ in range(_ROUNDS):
        nearest = order[: max(size, 2 * _LEAST_ROWS)]
        members = nearest[is_new[nearest]] if is_new[nearest].any() else np.array([start])
        centre = vectors[members].mean(0)
        scores = vectors @ centre
        # A member is compared with the others alone. In many dimensions, any few rows are nearest to their own mean.
        scores[members] = (len(members) * scores[members] - 1) / max(len(members) - 1, 1)
        order = free[np.argsort(-scores[free], kind="stable")]
        new = is_new[order].cumsum()
        ratios = xlogy(new, new / sizes / share) + xlogy(sizes - new, (1 - new / sizes) / (1 - share))
        gaps = -np.diff(scores[order], append=scores[order[-1]]) / (scores.std() or 1)
        size = int(np.where(new > share * sizes, ratios + _GAP * gaps * (sizes >= _LEAST_ROWS), 0).argmax()) + 1
    return _Ball(order[:size], centre, float(scores[order[size - 1]]), float(ratios[size - 1]))
