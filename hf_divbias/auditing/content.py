"""Rows as numbers, and what simple classifiers make of those: whether two splits differ, and which class a row has."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from scipy.sparse import csr_matrix
from scipy.stats import mannwhitneyu
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.preprocessing import scale

from hf_divbias.auditing.sample import GRID, Sample

Matrix: TypeAlias = np.ndarray | csr_matrix

FEWEST_COMPARED = 10

_FOLDS, _MOST_WORDS = 3, 20_000
_SHIFT_LEVEL, _LEAST_AUC = 0.005, 0.55  # The level is for each of the target and the test rows.


def word_weights() -> TfidfVectorizer:
    """Return a vectoriser for lists of tokens."""
    return TfidfVectorizer(analyzer=list, sublinear_tf=True, max_features=_MOST_WORDS)


def word_matrix(rows: Sequence[Sequence[list[str]]]) -> Matrix:
    """Return the weights of the words of rows that have a list of tokens for each text."""
    bags = [["", *(f"{column}{token}" for column, tokens in enumerate(row) for token in tokens)] for row in rows]
    return word_weights().fit_transform(bags)


def standardised(values: np.ndarray) -> np.ndarray:
    """Give the columns one scale, and the rows a mean squared norm of about 1, as weights of words have."""
    return scale(values.astype(float)) / values.shape[1] ** 0.5


def look_of(sample: Sample, indices: np.ndarray) -> np.ndarray:
    """Describe images without a model: their colours, their layout, their edges and their size."""
    found = []
    for grid, size in zip(sample.grids[indices], sample.sizes[indices], strict=True):
        colours = np.bincount((grid // 64 @ [16, 4, 1]).ravel(), minlength=64)
        layout = grid.reshape(4, GRID // 4, 4, GRID // 4, 3).mean((1, 3))
        steps = (np.abs(np.diff(grid.mean(2), axis=axis)).ravel() for axis in (0, 1))
        edges = [np.bincount(np.log2(1 + step).astype(int), minlength=9) for step in steps]
        found.append(np.concatenate([np.sqrt(colours), layout.ravel(), *np.sqrt(edges), size]))
    return np.array(found)


def tell_apart(values: Matrix, in_use: np.ndarray, rng: np.random.Generator) -> tuple[bool, float, float, np.ndarray]:
    """Return whether two sets of rows differ, the AUC, the p-value, and each row's cross-validated score.

    Each half of the rows is ranked by a fit to the other half. That makes each half's rank test exact, which a test of
    the pooled folds is not.
    """
    half, scores, tests = np.zeros(len(in_use), dtype=bool), np.empty(len(in_use)), []
    for side in (in_use, ~in_use):
        half[rng.permutation(np.flatnonzero(side))[::2]] = True
    for held in (half, ~half):
        scores[held] = Ridge().fit(values[~held], in_use[~held]).predict(values[held])
        theirs, ours = scores[held & in_use], scores[held & ~in_use]
        test = mannwhitneyu(theirs, ours, alternative="greater")
        tests.append((test.statistic / len(theirs) / len(ours), test.pvalue))
    auc, p_value = float(np.mean(tests, 0)[0]), min(1.0, 2 * float(np.min(tests, 0)[1]))
    return p_value <= _SHIFT_LEVEL and auc >= _LEAST_AUC, auc, p_value, scores


def class_scores(values: Matrix, in_class: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Score the first rows, which `in_class` labels, and then the others. No fit scores a row that it saw."""
    count = len(in_class)
    folds, scores = rng.permutation(values.shape[0]) % _FOLDS, np.empty(values.shape[0])
    for fold in range(_FOLDS):
        fitted = np.flatnonzero(folds[:count] != fold)
        scores[folds == fold] = Ridge().fit(values[fitted], in_class[fitted]).predict(values[folds == fold])
    return [scores[:count], scores[count:]]
