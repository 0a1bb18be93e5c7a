"""Scores of predictions against the true class indices, as fractions, and their 90% confidence intervals."""

import math

import numpy as np
from scipy import sparse
from scipy.stats import binomtest, norm
from sklearn.metrics import f1_score, recall_score

LEVEL = 0.9  # Of every interval.

Interval = tuple[float, float]

_DRAWS, _MOST_NUMBERS = 400, 2**22
_RESAMPLED = ("balanced_accuracy", "macro_f1", "worst_group")


def accuracy(predictions: np.ndarray, references: np.ndarray) -> float:
    """Return the share of rows that are right."""
    return float((predictions == references).mean())


def group_accuracies(predictions: np.ndarray, references: np.ndarray, groups: np.ndarray) -> dict[int | str, float]:
    """Return the accuracy within each group that occurs."""
    names, codes = np.unique(groups, return_inverse=True)
    shares = np.bincount(codes, predictions == references) / np.bincount(codes)
    return dict(zip(names.tolist(), shares.tolist(), strict=True))


def worst_group_accuracy(predictions: np.ndarray, references: np.ndarray, groups: np.ndarray) -> float:
    """Return the lowest accuracy of any group."""
    return min(group_accuracies(predictions, references, groups).values())


def balanced_accuracy(predictions: np.ndarray, references: np.ndarray) -> float:
    """Return the mean recall of the classes that occur among the references."""
    return float(recall_score(references, predictions, labels=np.unique(references), average="macro"))


def macro_f1(predictions: np.ndarray, references: np.ndarray) -> float:
    """Return the mean F1 of the classes that occur among the references or the predictions."""
    return float(f1_score(references, predictions, average="macro"))


def calibration_error(confidences: np.ndarray, right: np.ndarray) -> float:
    """Return the mean gap between confidence and accuracy (ECE), over ten equally wide bins of confidence."""
    bins = np.nan_to_num(10 * confidences).astype(int).clip(max=9)
    return float(np.abs(np.bincount(bins, confidences - right)).sum() / len(right))


def accuracy_interval(accuracy: float, rows: int) -> Interval:
    """Return Wilson's interval. It covers the sampling of rows, and not that of training seeds."""
    return binomtest(round(accuracy * rows), rows).proportion_ci(LEVEL, method="wilson")


def gain_interval(gained: int, lost: int, rows: int) -> Interval:
    """Return Agresti and Min's interval for the difference of two accuracies on the same rows."""
    total, gain = rows + 2, gained - lost
    low, high = norm.interval(LEVEL, gain / total, math.sqrt(gained + lost + 1 - gain**2 / total) / total)
    return max(-1.0, low), min(1.0, high)


def score_intervals(predictions: np.ndarray, references: np.ndarray, groups: np.ndarray) -> dict[str, Interval]:
    """Return an interval for each metric: Wilson's for accuracy, and a Bayesian bootstrap's for the others."""
    (drawn,) = _bootstrap(predictions[None], references, groups)
    return _limits(drawn) | {"accuracy": accuracy_interval(accuracy(predictions, references), len(references))}


def gain_intervals(
    own: np.ndarray, other: np.ndarray, references: np.ndarray, groups: np.ndarray
) -> dict[str, Interval]:
    """Return intervals for the gains of `own` over `other`. They are 0 to 0 only if all answers are the same."""
    if np.array_equal(own, other):
        return dict.fromkeys(("accuracy", *_RESAMPLED), (0.0, 0.0))
    right, other_right = own == references, other == references
    counts = int((right & ~other_right).sum()), int((other_right & ~right).sum()), len(references)
    first, second = _bootstrap(np.stack([own, other]), references, groups)
    return _limits(first - second) | {"accuracy": gain_interval(*counts)}


def _bootstrap(predictions: np.ndarray, references: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Resample the scores of one or two models, (models, rows), as (models, metrics, draws). Like rows draw together.

    Two imagined rows are spread over the groups: one that only the first model has right, and one that only it has
    wrong. Without them, a few rows that all point one way would seem to be proof.
    """
    real, counts = np.unique(np.vstack([references, groups, predictions]), axis=1, return_counts=True)
    (truth, group), no_class = np.unique(real[:2], axis=1), real.max() + 1
    classes = np.unique(truth)
    wrong = np.roll(classes, 1)[np.searchsorted(classes, truth)] if len(classes) > 1 else np.full_like(truth, no_class)
    answers = [truth, wrong]
    imagined = [np.stack([truth, group, *answers[::order][: len(predictions)]]) for order in (1, -1)]
    cells, counts = np.hstack([real, *imagined]), np.r_[counts, np.full(2 * len(truth), 1 / len(truth))]
    draws = int(np.clip(_MOST_NUMBERS // len(counts), 40, _DRAWS))
    weights = np.random.default_rng(0).gamma(counts[:, None], size=(len(counts), draws))

    def totals(codes: np.ndarray, mask: np.ndarray | float = 1.0) -> np.ndarray:
        entries = mask * np.ones(len(codes)), (codes, np.arange(len(codes)))
        return (sparse.csr_array(entries, shape=(no_class + 1, len(codes))) @ weights)[:no_class]

    def scores(answers: np.ndarray) -> list[np.ndarray]:
        right = answers == cells[0]
        hits, sizes = totals(cells[0], right), totals(cells[0])
        with np.errstate(invalid="ignore"):  # Codes that do not occur.
            f1, by_group = 2 * hits / (sizes + totals(answers)), totals(cells[1], right) / totals(cells[1])
            return [np.nanmean(hits / sizes, 0), np.nanmean(f1, 0), np.nanmin(by_group, 0)]

    return np.array([scores(own) for own in cells[2:]])


def _limits(drawn: np.ndarray) -> dict[str, Interval]:
    limits = np.quantile(drawn, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=1).T.tolist()
    return dict(zip(_RESAMPLED, map(tuple, limits), strict=True))
