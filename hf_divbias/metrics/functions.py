"""Scores of predictions against the true class indices, as fractions, and their 95% confidence intervals."""

import math

import numpy as np
from scipy import sparse
from scipy.stats import binomtest, norm
from sklearn.metrics import f1_score, recall_score

_DRAWS, _MOST_NUMBERS = 400, 2**22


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


def accuracy_interval(accuracy: float, rows: int) -> tuple[float, float]:
    """Return Wilson's interval. It covers the sampling of rows, and not that of training seeds."""
    return binomtest(round(accuracy * rows), rows).proportion_ci(method="wilson")


def gain_interval(gained: int, lost: int, rows: int) -> tuple[float, float]:
    """Return Agresti and Min's interval for the difference of two accuracies on the same rows."""
    total, gain = rows + 2, gained - lost
    low, high = norm.interval(0.95, gain / total, math.sqrt(gained + lost + 1 - gain**2 / total) / total)
    return max(-1.0, low), min(1.0, high)


def gain_intervals(
    own: np.ndarray, other: np.ndarray, references: np.ndarray, groups: np.ndarray
) -> dict[str, tuple[float, float]]:
    """Return intervals for the gains of `own` over `other`, by a Bayesian bootstrap. Like rows draw together."""
    cells, counts = np.unique(np.stack([own, other, references, groups]), axis=1, return_counts=True)
    draws = int(np.clip(_MOST_NUMBERS // len(counts), 40, _DRAWS))
    weights, truth, size = (
        np.random.default_rng(0).gamma(counts[:, None], size=(len(counts), draws)),
        cells[2],
        cells.max(),
    )

    def totals(codes: np.ndarray, mask: np.ndarray | float = 1.0) -> np.ndarray:
        entries = mask * np.ones(len(codes)), (codes, np.arange(len(codes)))
        return sparse.csr_array(entries, shape=(size + 1, len(codes))) @ weights

    def scores(predictions: np.ndarray) -> np.ndarray:
        hits, sizes, right = totals(truth, predictions == truth), totals(truth), predictions == truth
        with np.errstate(invalid="ignore"):  # Codes that do not occur.
            f1, by_group = 2 * hits / (sizes + totals(predictions)), totals(cells[3], right) / totals(cells[3])
            return np.array([np.nanmean(hits / sizes, 0), np.nanmean(f1, 0), np.nanmin(by_group, 0)])

    limits = np.quantile(scores(cells[0]) - scores(cells[1]), [0.025, 0.975], axis=1).T.tolist()
    return dict(zip(("balanced_accuracy", "macro_f1", "worst_group"), map(tuple, limits), strict=True))
