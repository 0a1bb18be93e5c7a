"""Compare the features of new rows with those of the rows that a model knows. Arrays in, arrays out."""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax
from sklearn.linear_model import Ridge

from hf_divbias.auditing.drift import Directions, permutation_test
from hf_divbias.auditing.groups import find_groups
from hf_divbias.auditing.records import Sign
from hf_divbias.auditing.shift import LEAST_TESTED, Shift, measure_shift

MOST_COMPARED = 2000  # Rows from each side.

_FOLDS, _RIDGE, _FACTORS = 5, 3.0, 2 ** np.arange(0, 8, 0.25)


@dataclass(frozen=True)
class Comparison:
    """How new rows differ from the reference.

    Attributes:
        signs: The evidence of a shift. It is empty if there is none.
        linear: The result of `measure_shift`, which the sign `overall` needs too. Alone, it takes a large change in
            the classes' shares for a shift.
        groups: Each holds indices of new rows that are unlike any class, the most typical first.
        strangest: The indices of all new rows, the least like the reference first.
    """

    signs: list[Sign]
    linear: Shift
    p_value: float
    strangest: np.ndarray
    groups: list[np.ndarray]


def compare_features(
    reference: np.ndarray,
    classes: np.ndarray,
    new: np.ndarray,
    labelled: tuple[np.ndarray, np.ndarray],
    seed: int = 0,
) -> Comparison | None:
    """Test for a shift other than a change in the classes' shares. Return None if either side has too few rows.

    Args:
        reference: The features of distinct rows, (rows, features).
        classes: Their labels, or else the model's answers.
        new: The features of other distinct rows.
        labelled: The features and the classes of rows that the model was fitted to.
    """
    if min(len(reference), len(new)) < LEAST_TESTED:
        return None
    rows, is_new = np.vstack([reference, new]), np.repeat([False, True], [len(reference), len(new)])
    directions = Directions.of(rows)
    vectors = directions(rows)
    linear = measure_shift(reference, classes, new)
    drift = permutation_test(vectors, _cross_fitted(vectors, classes, seed), is_new, seed)
    signs = [sign for sign in drift.signs if sign != "overall" or linear.found]
    groups = find_groups(vectors, is_new, drift.strangeness, directions(labelled[0]), labelled[1]) if signs else []
    strangest = np.argsort(-drift.strangeness[is_new])
    return Comparison(signs, linear, drift.p_value, strangest, [group - len(reference) for group in groups])


def _cross_fitted(vectors: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """Return calibrated, held-out logits of a ridge classifier for all rows, of which `labels` cover the first.

    The model's own would not do: it is surer of the rows that it was fitted or adapted to than of any others.
    """
    labels, count = np.unique(labels, return_inverse=True)[1], len(labels)
    wanted, folds = np.eye(labels.max() + 1)[labels], np.random.default_rng(seed).permutation(len(vectors)) % _FOLDS
    scores = np.empty((len(vectors), wanted.shape[1]))
    for fold in range(_FOLDS):
        fitted, held = np.flatnonzero(folds[:count] != fold), folds == fold
        scores[held] = Ridge(_RIDGE).fit(vectors[fitted], wanted[fitted]).predict(vectors[held]).reshape(held.sum(), -1)
    return scores * max(_FACTORS, key=lambda factor: (log_softmax(factor * scores[:count], 1) * wanted).sum())
