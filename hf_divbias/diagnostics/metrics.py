"""Scores of predictions against the true class indices, as fractions, and their 95% confidence intervals."""

import math

import numpy as np
from scipy.stats import binomtest, norm
from sklearn.metrics import f1_score, recall_score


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


def accuracy_interval(accuracy: float, rows: int) -> tuple[float, float]:
    """Return Wilson's interval. It covers the sampling of rows, and not that of training seeds."""
    return binomtest(round(accuracy * rows), rows).proportion_ci(method="wilson")


def gain_interval(gained: int, lost: int, rows: int) -> tuple[float, float]:
    """Return Agresti and Min's interval for the difference of two accuracies on the same rows."""
    total, gain = rows + 2, gained - lost
    low, high = norm.interval(0.95, gain / total, math.sqrt(gained + lost + 1 - gain**2 / total) / total)
    return max(-1.0, low), min(1.0, high)
