"""The correlation of a cue with a class, and tests of whether it is lost in the target or test rows."""

import numpy as np
from scipy.stats import hypergeom, nchypergeom_fisher, norm

from hf_divbias.auditing.records import Correlation

SIGNIFICANCE = 0.05  # For all cues tried together.
LEAST_ROWS = 5

_REMAINING = 0.5  # A correlation has failed if less than this share of it remains.
_MOST_OF_A_CLASS = 0.5


def phi_coefficient(both: np.ndarray, cued: np.ndarray, in_class: np.ndarray, rows: int) -> np.ndarray:
    """Return the phi coefficient from counts: of rows with the cue and the class, with the cue, and with the class."""
    cue, share = cued / rows, in_class / rows
    return (both / rows - cue * share) / np.sqrt(np.maximum(cue * (1 - cue) * share * (1 - share), 1e-18))


def measure_correlation(present: np.ndarray, in_class: np.ndarray, tried: int | None = None) -> Correlation:
    """Measure the correlation of two masks, (rows,). Given the number of cues `tried`, test it too."""
    both, cued, size, rows = (present & in_class).sum(), present.sum(), in_class.sum(), len(present)
    return Correlation(
        strength=float(phi_coefficient(both, cued, size, rows)),
        rows=cued,
        in_class=both / max(size, 1),
        elsewhere=(cued - both) / max(rows - size, 1),
        p_value=None if tried is None else min(1.0, tried * hypergeom.sf(both - 1, rows, cued, size)),
    )


def contingency_table(present: np.ndarray, in_class: np.ndarray) -> np.ndarray:
    """Return the 2 × 2 counts. Rows: in the class, and not. Columns: with the cue, and without."""
    return np.array([[(side & present).sum(), (side & ~present).sum()] for side in (in_class, ~in_class)])


def loss_with_labels(train: np.ndarray, use: np.ndarray) -> float | None:
    """Test whether over half of the correlation is lost. Return the p-value, or None if there are too few rows.

    A word that is merely rarer in use has not failed. So the test is on the odds ratio, which neither the cue's
    frequency nor the classes' shares move. The gap between the class and the rest is tested too where the cue has
    become more common, or where it marked most of the class.
    """
    if use.sum(1).min() < LEAST_ROWS:
        return None
    tests = [_odds_test(train, use, "less")] if use.sum(0).min() >= LEAST_ROWS else []
    (before, noise), (after, more_noise) = _gap(train), _gap(use)
    if before >= _MOST_OF_A_CLASS or (use[1, 0] / use[1].sum() > train[0, 0] / train[0].sum() / 2):
        tests.append(_halving_test(before, noise, after, more_noise))
    return min(1.0, len(tests) * min(tests)) if tests else None


def kept_with_labels(train: np.ndarray, use: np.ndarray) -> float:
    """Test whether over half of the correlation remains, and return the p-value."""
    return _odds_test(train, use, "greater")


def loss_without_labels(present: list[np.ndarray], scores: list[np.ndarray], marks_most: bool) -> float | None:
    """Like `loss_with_labels`, with scores for the class in place of labels. Each list holds training, then use.

    Args:
        marks_most: Whether the cue stands in most of the class's training rows. Its absence then is a failure too.
    """
    if min(present[0].sum(), (~present[0]).sum()) < LEAST_ROWS:
        return None
    before, noise = _difference(scores[0], present[0])
    if before < 2 * noise**0.5:
        return None
    if min(present[1].sum(), (~present[1]).sum()) >= LEAST_ROWS:
        return _halving_test(before, noise, *_difference(scores[1], present[1]))
    if not marks_most:
        return None
    likely = [score > np.quantile(scores[0], 1 - present[0].mean()) for score in scores]
    tables = [contingency_table(*masks) for masks in zip(present, likely, strict=True)]
    return _halving_test(*_gap(tables[0]), *_gap(tables[1])) if tables[1].sum(1).min() >= LEAST_ROWS else None


def marks_most(tie: Correlation) -> bool:
    """Say whether the cue sets most of the class's rows apart."""
    return tie.in_class - tie.elsewhere >= _MOST_OF_A_CLASS


def _odds_test(train: np.ndarray, use: np.ndarray, alternative: str) -> float:
    """Fisher's exact test against the odds ratio that has half of training's coefficient of colligation (Yule's Y)."""
    (a, b), (c, d) = train + 0.5
    root = (a * d / (b * c)) ** 0.5
    half = _REMAINING * (root - 1) / (root + 1)
    counts = np.arange(use[0].sum() + 1)
    masses = nchypergeom_fisher.pmf(counts, use.sum(), use[0].sum(), use[:, 0].sum(), ((1 + half) / (1 - half)) ** 2)
    return float(masses[counts <= use[0, 0] if alternative == "less" else counts >= use[0, 0]].sum())


def _gap(table: np.ndarray) -> tuple[float, float]:
    """Return the cue's share in the class less that elsewhere, and its variance after Agresti and Caffo."""
    rows = table.sum(1) + 2
    shares = (table[:, 0] + 1) / rows
    return shares[0] - shares[1], (shares * (1 - shares) / rows).sum()


def _difference(scores: np.ndarray, present: np.ndarray) -> tuple[float, float]:
    """Return the mean score with the cue less that without it, and its variance if the cue told nothing."""
    return scores[present].mean() - scores[~present].mean(), scores.var() * (1 / present.sum() + 1 / (~present).sum())


def _halving_test(before: float, noise: float, after: float, more_noise: float) -> float:
    """Return the p-value of a z-test that `after` is less than half of `before`, given their variances."""
    return float(norm.cdf((after - _REMAINING * before) / max(more_noise + _REMAINING**2 * noise, 1e-18) ** 0.5))
