"""Logistic regression, and the control: a class-balanced one whose L2 strength is chosen by cross-validation."""

from collections.abc import Callable, Iterable

import numpy as np

from hf_divbias.data.rows import sample_indices
from hf_divbias.features.affine import Affine, Scaling, cross_entropy, label_log_probabilities, minimise

_STRENGTHS = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01)  # Tried from strong to weak, each fit starting from the last.
_LEAST_GAIN = 0.003  # In held-out log loss. Weaker regularisation must earn this, since it carries over worse.
_FOLDS = 3
_FACTORS = 2 ** np.arange(-2, 4, 0.25)  # For the logits, so that a strongly regularised fit is not judged as too shy.
MOST_VALIDATED, _NUMBERS_AT_ONCE = 6000, 2**23
_Block = tuple[np.ndarray, np.ndarray, np.ndarray]  # Rows, labels and weights.
_BIAS_UNIT = 0.2  # Gives the bias about the curvature of a weight, which saves L-BFGS steps.


def fit_logistic(
    features: np.ndarray, labels: np.ndarray, classes: int, strength: float, balanced: bool = False
) -> Affine:
    """Minimise the summed cross-entropy plus `strength` / 2 times the squared weights on the scaled features."""
    scaling = Scaling.of(features)
    rows = [(scaling(features), labels, _balancing(labels, None) if balanced else np.ones(len(labels)))]
    fit = _fit(rows.copy, strength, np.zeros((features.shape[1] + 1, classes)))
    return scaling.head(fit[:-1], fit[-1])


def fit_control(
    features: np.ndarray,
    labels: np.ndarray,
    classes: int,
    marks: np.ndarray | None = None,
    cue: np.ndarray | None = None,
) -> tuple[Affine, float]:
    """Return the head and its strength of regularisation. Its logits are calibrated for a uniform class prior.

    The features, (rows, features), are read in blocks, so they may be mapped from disk. With `marks`, a code
    for each row, all codes count alike within each class. With `cue`, (features, features), weights `w` cost a
    further `w·cue·w / 2` for each row. Cross-validation does not see that cost, or it would undo it.
    """
    counts = np.bincount(labels, minlength=classes)
    indices = rare_classes_first(labels)[:MOST_VALIDATED]
    scaling, weights = Scaling.of(features[sample_indices(len(labels), MOST_VALIDATED)]), _balancing(labels, marks)
    strength, factor, start = _cross_validate(
        scaling(features[indices]), labels[indices], classes, None if marks is None else marks[indices]
    )
    step = max(1, _NUMBERS_AT_ONCE // max(features.shape[1], len(counts)))
    parts = [slice(first, first + step) for first in range(0, len(labels), step)]
    shrink = None if cue is None else _shrinking(cue * len(labels) / strength / scaling.length**2)

    def block(part: slice) -> _Block:
        rows = scaling(features[part])
        return rows if shrink is None else rows @ shrink, labels[part], weights[part]

    whole = [block(parts[0])] if len(parts) == 1 else None
    fit = _fit(lambda: whole or map(block, parts), strength, start)
    return scaling.head(fit[:-1] if shrink is None else shrink @ fit[:-1], fit[-1]).times(factor), strength


def _shrinking(cost: np.ndarray) -> np.ndarray:
    """Return the map of the features after which a plain penalty on the weights is `w·(1 + cost)·w`."""
    values, vectors = np.linalg.eigh(cost)
    return ((vectors * (1 + values.clip(0)) ** -0.5) @ vectors.T).astype(np.float32)


def rare_classes_first(labels: np.ndarray) -> np.ndarray:
    """Return indices that cycle through the classes, so that `indices[:n]` is a class-balanced sample."""
    order = np.random.default_rng(0).permutation(len(labels))
    by_class = order[np.argsort(labels[order], kind="stable")]
    return by_class[np.argsort(ranks_in_class(labels[by_class]), kind="stable")]


def ranks_in_class(labels: np.ndarray) -> np.ndarray:
    """Return for each row, (rows,), how many earlier rows have its class."""
    by_class, ranks = np.argsort(labels, kind="stable"), np.empty(len(labels), int)
    ranks[by_class] = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return ranks


def _balancing(labels: np.ndarray, marks: np.ndarray | None) -> np.ndarray:
    """Return weights with a mean of 1, under which all classes weigh the same."""
    cells = np.unique(np.stack([labels, labels if marks is None else marks]), axis=1, return_inverse=True)[1].ravel()
    weights = 1 / np.bincount(cells)[cells]
    weights /= np.bincount(labels, weights)[labels]
    return weights / weights.mean()


def _cross_validate(
    rows: np.ndarray, labels: np.ndarray, classes: int, marks: np.ndarray | None
) -> tuple[float, float, np.ndarray]:
    """Return the strength, a factor for the logits, and a fit to start from."""
    weights, judged = (
        _balancing(labels, marks),
        np.bincount(labels)[labels] > 1,
    )  # A class's only row cannot be predicted.
    folds = np.argsort(np.argsort(labels, kind="stable")) % _FOLDS
    fits = [np.zeros((rows.shape[1] + 1, classes))] * _FOLDS
    best_loss, best_strength, best_factor = np.inf, _STRENGTHS[0], 1.0
    for strength in _STRENGTHS if judged.any() else ():
        held_out = np.zeros((len(labels), classes))
        for fold in np.unique(folds):
            used = folds != fold
            fits[fold] = _fit([(rows[used], labels[used], weights[used])].copy, strength, fits[fold])
            held_out[~used] = rows[~used] @ fits[fold][:-1] + fits[fold][-1]
        losses = [
            -np.average(label_log_probabilities(f * held_out, labels), weights=weights * judged) for f in _FACTORS
        ]
        if min(losses) > best_loss - _LEAST_GAIN:
            break
        best_loss, best_strength, best_factor = min(losses), strength, float(_FACTORS[np.argmin(losses)])
    return best_strength, best_factor, fits[0]


def _fit(blocks: Callable[[], Iterable[_Block]], strength: float, start: np.ndarray) -> np.ndarray:
    """Minimise the weighted cross-entropies plus `strength` / 2 times the squared weights.

    `start` and the answer are (features + 1, classes), with the bias last.
    """
    units = np.append(np.ones(len(start) - 1), _BIAS_UNIT)[:, None]

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        fit = (flat.reshape(start.shape) * units).astype(np.float32)
        value, total = strength / 2 * float(np.square(fit[:-1]).sum()), 0.0
        slope = np.vstack([strength * fit[:-1], np.zeros_like(fit[-1])])
        for rows, labels, weights in blocks():
            losses, errors = cross_entropy(rows @ fit[:-1] + fit[-1], labels)
            errors *= weights[:, None]
            value, total = value + losses @ weights, total + weights.sum()
            slope += np.vstack([rows.T @ errors, errors.sum(0)])
        return value / total, (slope * units).ravel() / total

    return minimise(loss, (start / units).ravel())[0].reshape(start.shape) * units
