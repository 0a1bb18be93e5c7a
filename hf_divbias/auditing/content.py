"""Simple features of texts and images that need no model, and a linear classifier on them."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.preprocessing import scale

from hf_divbias.auditing.sample import GRID, Sample

Matrix: TypeAlias = np.ndarray | csr_matrix

_FOLDS, _MOST_WORDS = 3, 20_000


def word_weights() -> TfidfVectorizer:
    """Return a vectoriser for lists of tokens."""
    return TfidfVectorizer(analyzer=list, sublinear_tf=True, max_features=_MOST_WORDS)


def word_matrix(rows: Sequence[Sequence[list[str]]]) -> Matrix:
    """Return the TF-IDF matrix, (rows, words), of rows that hold a list of tokens for each text."""
    bags = [["", *(f"{column}{token}" for column, tokens in enumerate(row) for token in tokens)] for row in rows]
    return word_weights().fit_transform(bags)


def standardised(values: np.ndarray) -> np.ndarray:
    """Standardise the columns, and scale the rows to a mean squared norm of about 1, like TF-IDF vectors."""
    return scale(values.astype(float)) / values.shape[1] ** 0.5


def image_features(sample: Sample, indices: np.ndarray) -> np.ndarray:
    """Return features of images that need no model: colours, layout, edges and size, (rows, features)."""
    found = []
    for grid, size in zip(sample.grids[indices], sample.sizes[indices], strict=True):
        colours = np.bincount((grid // 64 @ [16, 4, 1]).ravel(), minlength=64)
        layout = grid.reshape(4, GRID // 4, 4, GRID // 4, 3).mean((1, 3))
        steps = (np.abs(np.diff(grid.mean(2), axis=axis)).ravel() for axis in (0, 1))
        edges = [np.bincount(np.log2(1 + step).astype(int), minlength=9) for step in steps]
        found.append(np.concatenate([np.sqrt(colours), layout.ravel(), *np.sqrt(edges), size]))
    return np.array(found)


def class_scores(values: Matrix, in_class: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return cross-validated scores for one class: of the first rows, which `in_class` labels, and of the others."""
    count = len(in_class)
    folds, scores = rng.permutation(values.shape[0]) % _FOLDS, np.empty(values.shape[0])
    for fold in range(_FOLDS):
        fitted = np.flatnonzero(folds[:count] != fold)
        scores[folds == fold] = Ridge().fit(values[fitted], in_class[fitted]).predict(values[folds == fold])
    return [scores[:count], scores[count:]]
