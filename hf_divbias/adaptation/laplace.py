"""Bayesian logistic regression around given logits, by Laplace's approximation."""

import numpy as np
from scipy.special import softmax

from hf_divbias.features.affine import cross_entropy, gini_impurity, minimise


def fit_laplace(
    start: np.ndarray, directions: np.ndarray, design: np.ndarray, labels: np.ndarray, charged: float = 1.0
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Fit logits = start + steps · directions + design @ weight, with standard normal priors on steps and weight.

    The Hessian is approximated with one curvature for each row, its Gini impurity. The marginal likelihood charges a
    row for `charged` directions. One is right where its uncertainty is between two classes. Charging for all of them
    made corrections far too small.

    Args:
        start: (rows, classes).
        directions: (steps, rows, classes).
        design: (rows, width).
        labels: (rows,).

    Returns:
        The most probable steps, (steps,), and weight, (width, classes); the leave-one-out logits, (rows, classes); and
        the log marginal likelihood.
    """
    basis = np.linalg.qr(design.T)[0].astype(float)  # The answer lies in the rows' span.
    rows, count, classes = design @ basis, len(directions), start.shape[1]
    flat_directions = directions.reshape(count, -1)

    def logits_at(flat: np.ndarray) -> np.ndarray:
        return start + (flat[:count] @ flat_directions).reshape(start.shape) + rows @ flat[count:].reshape(-1, classes)

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        losses, errors = cross_entropy(logits_at(flat), labels)
        return flat @ flat / 2 + losses.sum(), flat + np.append(flat_directions @ errors.ravel(), rows.T @ errors)

    flat, value = minimise(loss, np.zeros(count + rows.shape[1] * classes))
    logits = logits_at(flat)
    probabilities, errors = softmax(logits, 1), cross_entropy(logits, labels)[1]
    curvatures, eye = gini_impurity(probabilities), np.eye(rows.shape[1])
    information = (rows.T * curvatures) @ rows
    variances = (rows @ np.linalg.inv(eye + information / (classes - 1)) * rows).sum(1)
    held_out = logits + errors * (variances / (1 - variances * curvatures / (classes - 1)))[:, None]
    deviations = directions - (directions * probabilities).sum(2, keepdims=True)
    volume = charged * np.linalg.slogdet(eye + information / charged)[1]
    volume += np.log1p((probabilities * deviations**2).sum((1, 2))).sum()
    return flat[:count], basis @ flat[count:].reshape(-1, classes), held_out, -value - volume / 2
