"""An adapted head under the metric in use: its biases, how good it is now, and whether more labels would help."""

from dataclasses import dataclass

import numpy as np

from hf_divbias.data.rows import sample_indices
from hf_divbias.features.affine import TINY, Affine, label_log_probabilities, softmax
from hf_divbias.heads.adapted import Adaptation

_CAUTION = 0.4  # The prior deviation of the log temperature, which is fitted to the held-out logits.
# Logits for each unit by which a class's expected recall falls short. Equalising those in full trusted them too much,
# and lost 10 points of the worst class.
_EVENING, _EVENING_STEPS = 3.0, 30


def score(confusion: np.ndarray, metric: str) -> np.ndarray:
    """Return a metric of confusion matrices, (..., true classes, predicted classes). Groups are the classes."""
    right, true, predicted = np.diagonal(confusion, 0, -2, -1), confusion.sum(-1) + TINY, confusion.sum(-2)
    if metric == "accuracy":
        return right.sum(-1) / true.sum(-1)
    if metric == "macro_f1":
        return (2 * right / (true + predicted)).mean(-1)
    return (right / true).min(-1) if metric == "worst_group" else (right / true).mean(-1)


def metric_bias(fitted: Adaptation, metric: str, groups: np.ndarray | None = None) -> np.ndarray:
    """Return what to add to the calibrated logits so that the top class is the best answer under this metric.

    Args:
        groups: For `worst_group`, a code for each row of the target sample. A group is then a class within one code.
    """
    if metric == "balanced_accuracy":
        return fitted.even
    if metric == "accuracy":
        return np.zeros_like(fitted.even)
    probabilities, eye = softmax(fitted.logits), np.eye(len(fitted.even))
    if metric == "macro_f1":
        tried = [share * fitted.even for share in np.linspace(0, 1, 11)]
        return max(
            tried, key=lambda bias: float(score(probabilities.T @ eye[(fitted.logits + bias).argmax(1)], metric))
        )
    members = (
        np.ones((1, len(probabilities))) if groups is None else (np.unique(groups)[:, None] == groups).astype(float)
    )
    bias, sizes = fitted.even, members @ probabilities
    for step in range(_EVENING_STEPS):
        right = members @ (probabilities * eye[(fitted.logits + bias).argmax(1)])
        recalls = ((right + 1) / (sizes + 1)).min(0)
        bias = bias + (fitted.even + _EVENING * (recalls.mean() - recalls) - bias) / (step + 2)
    return bias


def final_head(fitted: Adaptation, metric: str, groups: np.ndarray | None = None) -> Affine:
    """Return the head to export: its top class is the answer, and its temperature fits the held-out logits."""
    logs = np.linspace(-1.5, 0.5, 21)
    fits = label_log_probabilities(np.exp(logs)[:, None, None] * fitted.held_out, fitted.labels).sum(1)
    factor = float(np.exp(softmax(fits - (logs / _CAUTION) ** 2 / 2) @ logs)) if len(fitted.labels) else 1.0
    return fitted.head.plus(metric_bias(fitted, metric, groups)).times(factor)


LEAST_JUDGED = 16  # With fewer labels an interval would only repeat the model's own confidence, which shortcuts fool.
_PROPOSED, _WORLDS = 1000, 100  # Drawn from the prior, and kept after weighing.
_MOST_WEIGHED, _MOST_SIMULATED = 2**13, 1000  # Labelled rows times classes, and target rows: they bound the memory.
_SLOPE_DEVIATION, _BIAS_DEVIATION = 0.5, 0.4  # How far held-out logits may be from calibrated: log slope, and bias.
_NOISE = (0.5, 4.0)  # A beta prior on the share of rows about which the logits say nothing.
# Mistakes that the head is sure of are seldom asked about, so no number of asked labels closes the interval.
_SLACK_BELOW, _SLACK_ABOVE = 0.05, 0.02
_SETTLED = 0.05  # The share of answers that the latest labels may change in a head that has stopped learning.
_LEAST_LABELS, _LEAST_LABELS_BY_CLASS = 32, 2


@dataclass(frozen=True)
class Estimate:
    """An estimate of the metric on rows like the target's, with a 90% interval.

    Attributes:
        baseline: The score of always answering the commonest class.
    """

    value: float
    low: float
    high: float
    baseline: float
    recalls: list[float]


def estimate(fitted: Adaptation, metric: str) -> Estimate | None:
    """Score the head in worlds that differ in how its logits err, weighed by the labels under held-out logits.

    Rows were asked for by their features and by earlier answers only, so the asking does not bias that likelihood, as
    it would a count of right answers.
    """
    if len(fitted.labels) < LEAST_JUDGED:
        return None
    rng, classes = np.random.default_rng(0), len(fitted.even)
    slopes = np.exp(rng.normal(0, _SLOPE_DEVIATION, (_PROPOSED, 1, 1)))
    worlds = slopes, rng.normal(0, _BIAS_DEVIATION, (_PROPOSED, 1, classes)), rng.beta(*_NOISE, (_PROPOSED, 1, 1))
    indices = sample_indices(len(fitted.labels), _MOST_WEIGHED // classes)
    probabilities = _true_probabilities(fitted.held_out[indices], *worlds)[
        :, np.arange(len(indices)), fitted.labels[indices]
    ]
    weights = softmax(np.log(probabilities + TINY).sum(1, dtype=float))
    drawn = np.searchsorted(weights.cumsum(), (np.arange(_WORLDS) + 0.5) / _WORLDS)
    logits = fitted.logits[sample_indices(len(fitted.logits), _MOST_SIMULATED)]
    predicted = np.eye(classes, dtype=np.float32)[(logits + metric_bias(fitted, metric)).argmax(1)]
    confusions = _true_probabilities(logits, *(part[drawn] for part in worlds)).transpose(0, 2, 1) @ predicted
    values = score(rng.gamma(confusions + TINY), metric)  # The target is itself a sample.
    low, value, high = np.quantile(values, [0.05, 0.5, 0.95]).tolist()
    sizes = (usual := confusions.mean(0)).sum(1) + TINY
    baseline, recalls = float(score(np.outer(sizes, np.eye(classes)[sizes.argmax()]), metric)), usual.diagonal() / sizes
    return Estimate(value, max(low - _SLACK_BELOW, 0.0), min(high + _SLACK_ABOVE, 1.0), baseline, recalls.tolist())


def _true_probabilities(logits: np.ndarray, slopes: np.ndarray, biases: np.ndarray, noises: np.ndarray) -> np.ndarray:
    """Return (1 - noise) · softmax(slope · logits + bias) + noise · shares, as (worlds, rows, classes)."""
    logits, slopes, biases, noises = (values.astype(np.float32) for values in (logits, slopes, biases, noises))
    clean = softmax(slopes * logits + biases)
    return (1 - noises) * clean + noises * clean.mean(1, keepdims=True)


def changed_share(earlier: Adaptation, fitted: Adaptation) -> float:
    """Return the share of the target sample whose answer differs between two fits."""
    return float(np.mean((earlier.logits + earlier.even).argmax(1) != (fitted.logits + fitted.even).argmax(1)))


def enough_labels(classes: int) -> int:
    """Return the number of labels under which more are always advised."""
    return max(_LEAST_LABELS, _LEAST_LABELS_BY_CLASS * classes)


def should_label_more(earlier: Adaptation, fitted: Adaptation) -> bool:
    """Say whether the head is still learning. `earlier` is the fit to the first half of the labels."""
    return len(fitted.labels) < enough_labels(len(fitted.even)) or changed_share(earlier, fitted) > _SETTLED
