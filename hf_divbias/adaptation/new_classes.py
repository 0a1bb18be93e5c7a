"""Classes that the training rows lack. Before any label, such a class gets the target rows that fit no other."""

import numpy as np

from hf_divbias.adaptation.graph import TargetGraph
from hf_divbias.features.affine import TINY, Affine, centred, weighted_sum
from hf_divbias.features.repeats import kth_smallest, squared_distances

_NEIGHBOUR = 1
_QUANTILE, _NOVELTY, _MEAN = 0.3, 1.0, 1.0


def novelty(source: np.ndarray, target: TargetGraph) -> Affine:
    """Return a linear function that follows the distance from a target row to the nearest training rows.

    It has one output, with a mean of 0 and a deviation of 1 on the target. `source` is (rows, features).
    """
    unit = target.scaling(target.rows)
    distances = np.sqrt(np.maximum(kth_smallest(squared_distances(unit, target.scaling(source)), _NEIGHBOUR), 0))
    fitted = target.scaling.head(target.ridge @ (distances - distances.mean())[:, None], np.zeros(1))
    return fitted.times(1 / (fitted(target.rows).std() + TINY))


def widened(head: Affine, count: int, unlike: Affine, target: np.ndarray) -> Affine:
    """Give a head `count` more classes, which win where its own largest logit is low and `unlike` is high."""
    known = len(head.bias)
    top = centred(head(target)).max(1)
    mixing = np.hstack([np.eye(known), np.full((known, count), 1 / known)])
    new = np.arange(known + count) >= known
    extra = unlike.times(_NOVELTY * top.std()).plus(_MEAN * np.quantile(top, _QUANTILE)).mixed(1.0 * new[None])
    return weighted_sum([head.mixed(mixing), extra], [1, 1])
