"""The test for distribution shift: can a linear classifier tell training rows from target rows?"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, stats
from scipy.sparse import csr_matrix
from sklearn.linear_model import Ridge

from hf_divbias.data.rows import sample_indices

MOST_TESTED = 1000  # Rows from each side.
LEAST_TESTED = 10  # With fewer, the normal approximation to the AUC fails.
LEAST_TELLING = 50  # With fewer, the test misses most shifts, so that finding none says little.
_TEST_RIDGE = 0.003  # About the variance of one feature.
_SIGNIFICANCE = 0.01  # A false alarm costs the control, while a miss is made good by the labels.
_LEAST_AUC = 0.56  # With thousands of rows, differences too small to matter are significant.


@dataclass(frozen=True)
class Shift:
    """How well held-out training and target rows can be told apart. An `auc` of 0.5 is chance."""

    auc: float
    p_value: float

    @property
    def found(self) -> bool:
        """Whether there is evidence of a shift. Labels can still show one that the features do not."""
        return self.p_value < _SIGNIFICANCE and self.auc > _LEAST_AUC


def two_sample_test(rows: np.ndarray | csr_matrix, is_target: np.ndarray) -> tuple[Shift, np.ndarray]:
    """Fit a linear discriminant on each half of the rows, and test its AUC on the other half.

    Args:
        rows: (rows, features), with a mean squared norm of about 1. Each side is contiguous, and in random order.
        is_target: (rows,). Each side needs `LEAST_TESTED` rows.

    Returns:
        The result, and each row's held-out score, which is highest for the rows least like training.
    """
    scores, aucs, variances = np.empty(len(is_target)), [], []
    halves = [np.arange(len(is_target)) % 2 == half for half in (0, 1)]
    # Held-out rows get the value 0: they help to estimate the covariance, but their side is not revealed.
    sides = [(used & is_target, used & ~is_target) for used in halves]
    contrasts = np.transpose([target / target.sum() - train / train.sum() for target, train in sides])
    predicted = Ridge(_TEST_RIDGE * len(is_target)).fit(rows, contrasts).predict(rows)
    for used, own in zip(halves, predicted.T, strict=True):
        scores[~used] = own[~used]
        target, train = own[~used & is_target], own[~used & ~is_target]
        aucs.append(stats.mannwhitneyu(target, train).statistic / len(target) / len(train))
        variances.append((len(target) + len(train) + 1) / 12 / len(target) / len(train))
    # The two halves' results are strongly correlated, so their mean is given the variance of one.
    auc = float(np.mean(aucs))
    return Shift(auc, float(stats.norm.sf((auc - 0.5) / np.sqrt(np.mean(variances))))), scores


def measure_shift(train: np.ndarray, labels: np.ndarray, target: np.ndarray) -> Shift:
    """Test two sets of features, (rows, features), for a shift other than a change in the classes' shares.

    The directions in which the class means differ are projected out first.
    """
    sides = [rows[np.random.default_rng(0).permutation(len(rows))[:MOST_TESTED]] for rows in (train, target)]
    if min(map(len, sides)) < LEAST_TESTED:
        return Shift(0.5, 1.0)
    rows, is_target = np.vstack(sides), np.repeat([False, True], [len(side) for side in sides])
    centre, length = rows.mean(0), float(np.sqrt(rows.var(0).sum())) or 1.0

    def scaled(features: np.ndarray) -> np.ndarray:
        return ((features - centre) / length).astype(np.float32, copy=False)

    indices = sample_indices(len(train), 4 * MOST_TESTED)
    means = np.array([scaled(train[indices[labels[indices] == c]]).mean(0) for c in np.unique(labels[indices])])
    rows, directions = scaled(rows), linalg.orth((means - means[0]).T)
    return two_sample_test(rows - rows @ directions @ directions.T, is_target)[0]
