"""A test for distribution shift: can training rows be told from target rows?"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, stats

from hf_divbias.data.rows import sample_indices
from hf_divbias.features.affine import Scaling, solve_ridge

MOST_TESTED = 1000  # Rows from each side.
_LEAST_TESTED = 10  # With fewer, the normal approximation to the AUC fails.
_TEST_RIDGE = 0.003  # About the variance of one feature.
_SIGNIFICANCE = 0.01  # A false alarm costs the control, while a miss is made good by the labels.
_LEAST_AUC = 0.56  # With thousands of rows, differences too small to matter are significant.


@dataclass(frozen=True)
class Shift:
    """How well held-out training and target rows can be told apart, by more than their classes' shares."""

    auc: float
    p_value: float

    @property
    def found(self) -> bool:
        """Whether there is evidence of a shift. Labels can still show one that the features do not."""
        return self.p_value < _SIGNIFICANCE and self.auc > _LEAST_AUC


def measure_shift(train: np.ndarray, labels: np.ndarray, target: np.ndarray) -> Shift:
    """Cross-fit a linear discriminant between the two sets, blind to the directions in which the classes differ."""
    sides = [rows[np.random.default_rng(0).permutation(len(rows))[:MOST_TESTED]] for rows in (train, target)]
    if min(map(len, sides)) < _LEAST_TESTED:
        return Shift(0.5, 1.0)
    rows, is_target = np.vstack(sides), np.repeat([False, True], [len(side) for side in sides])
    space, indices = Scaling.of(rows), sample_indices(len(train), 4 * MOST_TESTED)
    means = np.array([space(train[indices[labels[indices] == c]]).mean(0) for c in np.unique(labels[indices])])
    rows, directions = space(rows), linalg.orth((means - means[0]).T)
    rows = rows - rows @ directions @ directions.T
    white = solve_ridge(rows, _TEST_RIDGE).T  # It does not know the sides, so all rows may shape it.
    aucs, variances = [], []
    for used in (np.arange(len(rows)) % 2 == half for half in (0, 1)):
        scores = rows @ (white[used & is_target].mean(0) - white[used & ~is_target].mean(0))
        ours, theirs = scores[~used & is_target], scores[~used & ~is_target]
        aucs.append(stats.mannwhitneyu(ours, theirs).statistic / len(ours) / len(theirs))
        variances.append((len(ours) + len(theirs) + 1) / 12 / len(ours) / len(theirs))
    # The two halves' results are strongly correlated, so their mean is given the variance of one.
    auc = float(np.mean(aucs))
    return Shift(auc, float(stats.norm.sf((auc - 0.5) / np.sqrt(np.mean(variances)))))
