"""The difference between a new model and an old one on the same rows, and when the new one counts as worse."""

from collections.abc import Sequence

import numpy as np

from hf_divbias.metrics.functions import gain_interval
from hf_divbias.metrics.scores import ClassGain, Comparison

TOLERATED_LOSS = 0.01


def is_worse(comparison: Comparison, metric: str) -> bool:
    """Say whether the loss is beyond chance or, since few rows can prove no loss, is a point or more."""
    return comparison.gain_intervals[metric][1] < 0 or round(comparison.gains[metric], 9) <= -TOLERATED_LOSS


def class_gains(new: np.ndarray, old: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> dict[str, ClassGain]:
    """Compare the recall of each class that has rows, given both models' class indices."""
    found = {}
    for index in np.unique(labels):
        after, before = (answers[labels == index] == index for answers in (new, old))
        gained, lost, rows = int((after & ~before).sum()), int((before & ~after).sum()), len(after)
        (low, high), gain = gain_interval(gained, lost, rows), (gained - lost) / rows
        interval = (0.0, 0.0) if np.array_equal(new, old) else (min(low, gain), max(high, gain))
        found[classes[index]] = ClassGain(rows=rows, old=before.mean(), new=after.mean(), interval=interval)
    return found
