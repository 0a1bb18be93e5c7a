"""How good the adapted head is on the target, judged from the labels that it was fitted with."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from scipy.special import softmax

from hf_divbias.adaptation.decision import expected_confusion, metric_bias, score
from hf_divbias.adaptation.hypotheses import Posterior
from hf_divbias.data.rows import sample_indices
from hf_divbias.features.affine import TINY

LEAST_LABELS = 16  # With fewer, an interval would only repeat the model's own confidence, which shortcuts fool.
_PRIOR_SAMPLES, _POSTERIOR_SAMPLES = 1000, (20, 100)  # The second is a range: many classes get fewer.
_MOST_WEIGHED, _MOST_SIMULATED = 2**13, 1000  # Labelled rows times classes, and target rows: they bound the memory.
_MOST_CELLS = 2**22  # Of all sampled confusion matrices together.
_SLOPE_DEVIATION, _BIAS_DEVIATION = 0.5, 0.4  # How far held-out logits may be from calibrated: log slope, and bias.
_NOISE = (0.5, 4.0)  # A beta prior on the share of rows about which the logits say nothing.
# Mistakes that the head is sure of are seldom asked about, so no number of asked labels closes the interval.
_SLACK_BELOW, _SLACK_ABOVE = 0.05, 0.02


@dataclass(frozen=True)
class Estimate:
    """An estimate of the metric on rows like the target's, with a 90% interval from `low` to `high`.

    Attributes:
        baseline: The score of always answering the commonest class.
        recalls: The estimated recall of each class, or None for one that the target seems to lack.
        control: The control's estimated score on the same rows.
    """

    value: float
    low: float
    high: float
    baseline: float
    recalls: list[float | None]
    control: float | None = None


@dataclass(frozen=True)
class Gain:
    """The estimated metric minus the control's, with a 90% interval from `low` to `high`."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class SourceScores:
    """The metric on rows like the training ones, before and after the repair.

    Attributes:
        unseen_by_control: Whether the control was not trained on these rows. If it may have been, its score is too high.
    """

    rows: int
    control: float
    model: float
    unseen_by_control: bool = True


class LabelProblem(StrEnum):
    """Why the labels look wrong."""

    ONE_CLASS = "one_class"  # All are of one class, although the control finds several in the target.
    SWAPPED = "swapped"  # They go against the control so regularly that the classes' names may be mixed up.
    NO_SIGNAL = "no_signal"  # No fit predicts them better than guessing does.


def estimate_metric(fitted: Posterior, metric: str) -> Estimate:
    """Sample calibration errors from a prior, and weight each by the labels' leave-one-out likelihood.

    Rows were queried by their features and by earlier answers only. That does not bias the likelihood, as it would a
    count of right answers.
    """
    rng, classes, shape = np.random.default_rng(0), len(fitted.to_uniform), (_PRIOR_SAMPLES, 1, 1)
    slopes = np.exp(rng.normal(0, _SLOPE_DEVIATION, shape))
    errors = slopes, rng.normal(0, _BIAS_DEVIATION, (*shape[:2], classes)), rng.beta(*_NOISE, shape)
    used = sample_indices(len(fitted.labels), max(1, _MOST_WEIGHED // classes))
    likelihoods = _true_probabilities(fitted.held_out[used], *errors)[:, np.arange(len(used)), fitted.labels[used]]
    weights = softmax(np.log(likelihoods + TINY).sum(1, dtype=float))
    count = int(np.clip(_MOST_CELLS // classes**2, *_POSTERIOR_SAMPLES))
    logits = fitted.logits[sample_indices(len(fitted.logits), _MOST_SIMULATED)]
    decided, values, mean = logits + metric_bias(fitted, metric), [], np.zeros((classes, classes))
    for index in np.searchsorted(weights.cumsum(), (np.arange(count) + 0.5) / count):
        confusion = expected_confusion(_true_probabilities(logits, *(part[index] for part in errors)), decided)
        values.append(score(rng.gamma(confusion + TINY), metric))  # The target is itself a sample.
        mean += confusion / count
    low, value, high = np.quantile(values, [0.05, 0.5, 0.95]).tolist()
    sizes = mean.sum(1) + TINY
    baseline, recalls = score(np.outer(sizes, np.arange(classes) == sizes.argmax()), metric), mean.diagonal() / sizes
    return Estimate(value, max(low - _SLACK_BELOW, 0.0), min(high + _SLACK_ABOVE, 1.0), baseline, recalls.tolist())


def _true_probabilities(logits: np.ndarray, slopes: np.ndarray, biases: np.ndarray, noises: np.ndarray) -> np.ndarray:
    """Return (1 - noise) · softmax(slope · logits + bias) + noise · class shares, as (..., rows, classes)."""
    logits, slopes, biases, noises = (values.astype(np.float32) for values in (logits, slopes, biases, noises))
    clean = softmax(slopes * logits + biases, -1)
    return (1 - noises) * clean + noises * clean.mean(-2, keepdims=True)
