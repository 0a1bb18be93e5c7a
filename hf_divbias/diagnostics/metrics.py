"""Scores of predictions against the true class indices. All are fractions."""

from typing import Any

import numpy as np


def accuracy(predictions: np.ndarray, references: np.ndarray) -> float:
    """Return the share of rows that are right."""
    return float((predictions == references).mean())


def group_accuracies(predictions: np.ndarray, references: np.ndarray, groups: np.ndarray) -> dict[Any, float]:
    """Return the accuracy within each group that occurs."""
    names, codes = np.unique(groups, return_inverse=True)
    shares = np.bincount(codes, predictions == references) / np.bincount(codes)
    return dict(zip(names.tolist(), shares.tolist(), strict=True))


def worst_group_accuracy(predictions: np.ndarray, references: np.ndarray, groups: np.ndarray) -> float:
    """Return the lowest accuracy of any group."""
    return min(group_accuracies(predictions, references, groups).values())


def balanced_accuracy(predictions: np.ndarray, references: np.ndarray) -> float:
    """Return the mean recall of the classes that occur among the references."""
    return float(np.mean(list(group_accuracies(predictions, references, references).values())))


def macro_f1(predictions: np.ndarray, references: np.ndarray) -> float:
    """Return the mean F1 of the classes that occur among the references or the predictions."""
    _, codes = np.unique(np.concatenate([references, predictions]), return_inverse=True)
    hits = np.tile(predictions == references, 2)
    return float((np.bincount(codes, hits) / np.bincount(codes)).mean())


def auc(scores: np.ndarray, positive: np.ndarray) -> float:
    """Return the probability that a positive row scores above a negative one, with ties counted as half."""
    others = np.sort(scores[~positive])
    below, up_to = (np.searchsorted(others, scores[positive], side).mean() for side in ("left", "right"))
    return float((below + up_to) / 2 / len(others))
