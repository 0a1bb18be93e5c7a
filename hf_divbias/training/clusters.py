"""Find a loud cue, such as a style or a genre, as clusters that all classes share.

A row's features are modelled as its class's mean, plus the offset of a hidden cue, plus Gaussian noise. The cue has
one value for each class, that which the class usually has. Since the class is known, the true signal is explained
away, and does not blur the clusters as it does the answers of a classifier.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.special import logsumexp, softmax

from hf_divbias.training.xrm import main_components

_MAX_COMPONENTS = 64
_STEPS, _SHRINKAGE, _SMOOTHING = 15, 0.3, 0.02
_START_COMPONENTS, _START_SHARE = 4, 0.1
MAX_FAILING = 0.35  # On average over the classes. A cue that fails more often is no shortcut.
_MIN_SHIFT = 0.5


@dataclass(frozen=True)
class Clusters:
    """A fitted mixture.

    Attributes:
        weight: (features, cues). With its class's row of `bias`, (classes, cues), it gives the logits of a row's cue.
        likelihood: The mean log-likelihood of the rows, but for a constant.
    """

    weight: np.ndarray
    bias: np.ndarray
    likelihood: float

    @classmethod
    def find(cls, features: np.ndarray, labels: np.ndarray, guess: np.ndarray, min_rows: int) -> Self | None:
        """Return the likeliest mixture whose cue could be a shortcut, or None if no start leads to one.

        Args:
            features: (rows, features).
            labels: Class indices, (rows,).
            guess: Another method's guess of each row's cue, (rows,), as one of the starts.
            min_rows: The fewest rows of each class in which the cue must fail.
        """
        if not labels.any() or np.bincount(labels).min() < 2 * min_rows or guess.max() > labels.max():
            return None
        weights = 1 / np.bincount(labels)[labels] / (labels.max() + 1)
        centre = (weights @ features).astype(np.float32)
        axes = main_components(torch.tensor(features - centre), labels, _MAX_COMPONENTS).vectors.numpy()
        rows = ((features - centre) @ axes).astype(np.float64)
        if not (rows - _means(rows, labels)[labels]).any():
            return None
        fits = (cls._fit(rows, labels, start) for start in (guess, *_starts(rows, labels, weights)))
        usable = [fit for fit in fits if _is_loud_shortcut(rows, labels, fit.cues(rows, labels), min_rows)]
        if not usable:
            return None
        best = max(usable, key=lambda fit: fit.likelihood)
        return cls(axes @ best.weight, best.bias - centre @ axes @ best.weight, best.likelihood)

    @classmethod
    def _fit(cls, rows: np.ndarray, labels: np.ndarray, start: np.ndarray) -> Self:
        """Run EM from the cues `start`. The covariance is shrunk, or a few near-copies of a row would be a cluster."""
        classes, identity = labels.max() + 1, np.eye(rows.shape[1])
        known, cues = np.eye(classes)[labels], np.eye(classes)[start] * (1 - _SMOOTHING) + _SMOOTHING / classes
        floor = _SHRINKAGE * np.square(rows - _means(rows, labels)[labels]).mean() * identity
        scatter = rows.T @ rows / len(rows) + floor
        for _ in range(_STEPS):
            design, counts = np.hstack([known, cues]), known.T @ cues
            gram = np.block([[np.diag(known.sum(0)), counts], [counts.T, np.diag(cues.sum(0))]]) / len(rows)
            fitted = np.linalg.solve(gram + 1e-8 * np.eye(len(gram)), design.T @ rows / len(rows))
            means, offsets, covariance = *np.split(fitted, 2), scatter - fitted.T @ gram @ fitted
            weight, priors = np.linalg.solve(covariance, offsets.T), (counts + 1) / (counts + 1).sum(1, keepdims=True)
            bias = np.log(priors) - means @ weight - (offsets.T * weight).sum(0) / 2
            logits = rows @ weight + bias[labels]
            cues = softmax(logits, 1)
        residuals = rows - means[labels]
        distance = np.trace(np.linalg.solve(covariance, residuals.T @ residuals / len(rows) + floor))
        return cls(weight, bias, logsumexp(logits, 1).mean() - (distance + np.linalg.slogdet(covariance)[1]) / 2)

    def cues(self, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return each row's likeliest cue, (rows,)."""
        return (features @ self.weight + self.bias[labels]).argmax(1)

    def errors(self, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return a mask, (rows,), of the rows that have another class's cue."""
        return self.cues(features, labels) != labels


def _starts(rows: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the clusters of k-means from the class means, and for two classes the tails of the spread within them."""
    means, clusters = _means(rows, labels), labels
    for _ in range(_STEPS):
        members = np.eye(len(means))[clusters] * weights[:, None]
        centres = members.T @ rows / (members.sum(0)[:, None] + 1e-12)
        clusters = (rows @ centres.T - np.square(centres).sum(1) / 2).argmax(1)
    yield clusters
    if len(means) == 2:
        residuals = rows - means[labels]
        for axis in np.linalg.eigh((residuals.T * weights) @ residuals)[1].T[-_START_COMPONENTS:]:
            towards_other = residuals @ axis * np.sign((means[1 - labels] - means[labels]) @ axis)
            limits = np.array([np.quantile(towards_other[labels == label], 1 - _START_SHARE) for label in (0, 1)])
            yield labels ^ (towards_other > limits[labels])


def _is_loud_shortcut(rows: np.ndarray, labels: np.ndarray, cues: np.ndarray, min_rows: int) -> bool:
    """Say whether the cue goes with the class, and makes up most of the distance between the classes.

    For that, each class's failing rows must on average lie over halfway to the class whose cue they have.
    """
    failed, sizes = cues != labels, np.bincount(labels)
    failing = np.bincount(labels, failed)
    if min(failing.min(), (sizes - failing).min()) < min_rows or np.mean(failing / sizes) > MAX_FAILING:
        return False
    usual = _means(rows[~failed], labels[~failed])
    own, gaps = usual[labels[failed]], usual[cues[failed]] - usual[labels[failed]]
    shifts = ((rows[failed] - own) * gaps).sum(1) / (np.square(gaps).sum(1) + 1e-12)
    return bool((np.bincount(labels[failed], shifts) / failing).min() > _MIN_SHIFT)


def _means(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.stack([rows[labels == label].mean(0) for label in range(labels.max() + 1)])
