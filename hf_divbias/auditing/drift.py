"""A permutation test that finds also what `measure_shift` misses: a shift of a few rows, or one within the classes.

Under its null hypothesis only the classes' shares have changed. So each permutation draws a class for every row from
the model's probabilities, and shuffles the two sides within each class.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse, stats
from scipy.special import softmax

from hf_divbias.auditing.records import Sign

_PERMUTATIONS, _SIGNIFICANCE = 499, 0.03  # For all statistics together.
_MOST_FEATURES = 1024
_SHRINKAGE = 0.02  # Whitening adds this share of the total variance to that of each direction.
_NEIGHBOURS, _USUAL_ROWS = np.array([6, 12, 24, 48]), 800  # Among more rows, the neighbourhoods grow in proportion.
_UNSURE = 0.7  # The weight of low confidence in a row's strangeness, beside its distance from the reference.
_STRANGEST = 4.0  # In standard deviations, so that no few outliers make a group.
# With thousands of rows, differences too small to matter are significant. These are differences of means.
# The size of an overall shift is left to the AUC of `measure_shift`.
_LEAST_EXCESS = {"overall": 0.0, "group": 0.03, "within_classes": 0.001, "confidence": 0.12}


@dataclass(frozen=True)
class Directions:
    """Maps features to unit vectors, centred and partly whitened, whose products say how alike two rows are."""

    centre: np.ndarray
    matrix: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> Self:
        """Fit to features, (rows, features). Very wide ones, such as raw pixels, are first projected at random."""
        centre, width = rows.mean(0), rows.shape[1]
        wide = width > _MOST_FEATURES
        basis = np.random.default_rng(0).standard_normal((width, _MOST_FEATURES), np.float32) if wide else np.eye(width)
        centred = (rows - centre) @ basis.astype(np.float32)
        variances, axes = np.linalg.eigh(centred.T @ centred)
        scales = (variances.clip(0) + (_SHRINKAGE * variances.sum() or 1)) ** -0.5
        return cls(centre, (basis @ (axes * scales)).astype(np.float32))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        vectors = (rows - self.centre) @ self.matrix
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-20)


@dataclass(frozen=True)
class Drift:
    """The test's result.

    Attributes:
        signs: The statistics that are both significant and large enough to matter.
        strangeness: For each row, its mean over the nearest rows, of which only new ones count. Groups start there.
    """

    signs: list[Sign]
    p_value: float
    strangeness: np.ndarray


def permutation_test(vectors: np.ndarray, logits: np.ndarray, is_new: np.ndarray, seed: int = 0) -> Drift:
    """Test whether the new rows differ from the reference rows in more than the classes' shares.

    The statistics are: the distance between the two sides' means, overall and within the classes; the total strangeness
    of the new rows in the strangest neighbourhood (a scan statistic); and the mean margin between the two best classes.

    Args:
        vectors: What `Directions` gives, (rows, width).
        logits: (rows, classes), calibrated, and held out on both sides.
        is_new: (rows,).
    """
    probabilities, margins = softmax(logits, 1), np.ptp(np.sort(logits)[:, -2:], axis=1)
    odds = _odds_of_new(probabilities, is_new)
    sides = _permuted(is_new, np.where(is_new[:, None], probabilities * odds, probabilities), seed)
    similarities = vectors @ vectors.T
    np.fill_diagonal(similarities, -np.inf)
    unsure = stats.norm.ppf(stats.rankdata(-margins) / (len(is_new) + 1))
    strange = (_novelty(similarities, sides) + _UNSURE * unsure[:, None]).clip(0, _STRANGEST) * sides
    totals = [near @ strange.astype(np.float32) for near in _neighbourhoods(similarities)]
    np.fill_diagonal(similarities, 0)
    residuals = sides - (1 - 1 / (1 + probabilities @ odds)).astype(np.float32)[:, None]
    similarities *= probabilities.astype(np.float32) @ probabilities.astype(np.float32).T
    scale = len(is_new) / is_new.sum() / (~is_new).sum()  # Turns a sum over the new rows into a difference of means.
    statistics: dict[Sign, np.ndarray] = {
        "overall": (np.square(vectors.T @ residuals) - np.square(vectors).T @ residuals**2).sum(0, keepdims=True),
        "group": np.array([total.max(0) for total in totals]) * scale,
        "within_classes": (residuals * (similarities @ residuals)).sum(0, keepdims=True) * scale**2,
        "confidence": unsure[None] @ sides * scale,
    }
    p_values = _adjusted_p_values([_standardised(values).max(0) for values in statistics.values()])
    signs = [
        name
        for (name, values), p_value in zip(statistics.items(), p_values, strict=True)
        if p_value <= _SIGNIFICANCE and (values[:, 0] - values[:, 1:].mean(1)).max() >= _LEAST_EXCESS[name]
    ]
    return Drift(signs, float(min(p_values)), totals[1][:, 0])


def _odds_of_new(probabilities: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    """Return for each class the odds that a row of it is new, by maximum likelihood with half a row as a prior."""
    odds, prior = np.full(probabilities.shape[1], is_new.sum() / (~is_new).sum()), is_new.mean() / 2
    for _ in range(60):
        ratio = probabilities @ odds
        observed, expected = (probabilities.T @ (is_new / ratio), probabilities.T @ (1 / (1 + ratio)))
        odds = odds * (odds * observed + prior) / (odds * expected + prior)
    return odds


def _permuted(is_new: np.ndarray, weights: np.ndarray, seed: int) -> np.ndarray:
    """Return the sides as they are, and then shuffled within classes that are drawn anew, (rows, 1 + permutations)."""
    rng, bounds = np.random.default_rng(seed), weights.cumsum(1) / weights.sum(1, keepdims=True)
    sides = np.tile(is_new.astype(np.float32), (1 + _PERMUTATIONS, 1))
    for own in sides[1:]:
        classes = (bounds < rng.random((len(is_new), 1))).sum(1)
        own[np.argsort(classes + rng.random(len(is_new)))] = is_new[np.argsort(classes, kind="stable")]
    return sides.T


def _novelty(similarities: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Return each row's soft distance to the nearest reference rows under each permutation, in standard deviations."""
    nearest = similarities.max(1, keepdims=True)
    width = float(nearest.std()) / 2 + 1e-3
    kernel = np.exp(((similarities - nearest) / width).clip(-40))
    distances = -nearest - width * np.log(kernel @ (1 - sides))
    return (distances - distances[:, 1:].mean()) / (distances[:, 1:].std() or 1)


def _neighbourhoods(similarities: np.ndarray) -> Iterator[sparse.csr_array]:
    """Yield for each size a mask, (rows, rows), of each row and its nearest others."""
    rows = len(similarities)
    sizes = np.minimum(_NEIGHBOURS * max(rows, _USUAL_ROWS) // _USUAL_ROWS, rows // 2)
    nearest = np.array([np.r_[index, np.argsort(-own)[: sizes[-1]]] for index, own in enumerate(similarities)])
    for size in sizes + 1:
        ones = np.ones(rows * size, np.float32)
        yield sparse.csr_array((ones, nearest[:, :size].ravel(), size * np.arange(rows + 1)), (rows, rows))


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values[:, 1:].mean(1, keepdims=True)) / values[:, 1:].std(1, keepdims=True).clip(1e-9)


def _adjusted_p_values(statistics: list[np.ndarray]) -> np.ndarray:
    """Return each statistic's p-value, adjusted for the others by Westfall and Young's minimum-p method."""
    ranks = stats.rankdata(-np.array(statistics), "max", axis=1)
    return (ranks.min(0) <= ranks[:, :1]).mean(1)
