"""95% confidence intervals. They cover the sampling of rows, and not that of training seeds."""

import math

_Z = 1.959964


def accuracy_interval(accuracy: float, rows: int) -> tuple[float, float]:
    """Return Wilson's interval."""
    centre = (accuracy * rows + _Z**2 / 2) / (rows + _Z**2)
    reach = _Z * math.sqrt(rows * accuracy * (1 - accuracy) + _Z**2 / 4) / (rows + _Z**2)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def gain_interval(gained: int, lost: int, rows: int) -> tuple[float, float]:
    """Return Agresti and Min's interval for the difference of two accuracies on the same rows."""
    total, gain = rows + 2, gained - lost
    reach = _Z * math.sqrt(gained + lost + 1 - gain**2 / total) / total
    return max(-1.0, gain / total - reach), min(1.0, gain / total + reach)
