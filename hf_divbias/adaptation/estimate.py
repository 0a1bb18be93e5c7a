"""How good the adapted head is on the target, judged from the labels that it was fitted with."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from scipy.special import softmax

from hf_divbias.adaptation.decision import score_answers
from hf_divbias.adaptation.hypotheses import Posterior
from hf_divbias.data.rows import sample_indices
from hf_divbias.features.affine import TINY, centred

LEAST_LABELS = 16  # With fewer, an interval would only repeat the model's own confidence, which shortcuts fool.
_PRIOR_SAMPLES, _POSTERIOR_SAMPLES = 600, (100, 400)  # The second is a range: many classes get fewer.
_MOST_WEIGHED, _MOST_SIMULATED, _MOST_CELLS = 2**13, 1000, 2**24  # Rows × classes; rows; and all three together.
# How the truth may differ from the held-out logits: the deviations of the log slope, of the rival's share in it and of
# each class's bias, and a beta prior on the share of rows about which the logits say nothing.
_SLOPE_DEVIATION, _RIVAL_DEVIATION, _BIAS_DEVIATION, _NOISE = 0.5, 0.4, 0.4, (0.4, 10.0)
_TEMPERING = 0.5  # Leave-one-out fits share nearly all labels, so their errors tell about half as much as fresh ones.
# The slope's deviation, the noise and the tempering where no source tells how hard the task is. With those above, the
# estimate was 10 to 15 points too high on hard tasks.
_WITHOUT_SOURCE = 1.0, (0.5, 1.0), 1.0
# The prior on the score, around the control's on the source: a shift lowers its peak, and it falls steeply above that,
# down to a floor, and slowly below.
_SHIFT_COST, _ABOVE_DEVIATION, _ABOVE_FLOOR, _BELOW_DEVIATION = 0.03, 0.04, 0.01, 0.15
_LABELS_PER_CLASS, _SURE = 2, 0.8
_SAMPLING_VARIANCE = 1.4  # That of further rows, 1, and that of the target rows' own mix of easy and hard ones.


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
        unseen_by_control: False if the control may have been trained on these rows, which flatters it.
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


@dataclass(frozen=True)
class Rival:
    """The logits of a classifier to compare with.

    Attributes:
        sample: On the adapter's sample of the target, (sample, classes).
        labelled: On the labelled rows, made without their labels, (labelled, classes).
    """

    sample: np.ndarray
    labelled: np.ndarray


def estimate_metric(
    fitted: Posterior,
    logits: np.ndarray,
    answers: np.ndarray,
    rival: Rival,
    metric: str,
    ceiling: float | None,
    shifted: bool,
    with_rival: bool,
) -> tuple[Estimate, Gain]:
    """Sample calibration errors by the labels' leave-one-out likelihood, and score both classifiers on simulated rows.

    Rows were queried by their features and by earlier answers only. That does not bias the likelihood, as it would a
    count of right answers. Both classifiers meet the same simulated rows, so their difference is known more closely.

    Args:
        logits: The sample's, none of them fitted to its own row's label, (sample, classes).
        answers: Those of the classifier that is judged, (sample,).
        ceiling: The balanced accuracy that the control expects on any source. A target is seldom easier.
        with_rival: Whether the truth may hold a share of the rival's logits. When a third classifier is judged it must
            not: a negative share would favour any that merely contradicts the rival.
    """
    rng, classes, present = np.random.default_rng(0), logits.shape[1], _scored_classes(fitted)
    sample, labelled = _directions(centred(logits), centred(fitted.held_out), rival)
    deviation, noise, tempering = _WITHOUT_SOURCE if ceiling is None else (_SLOPE_DEVIATION, _NOISE, _TEMPERING)
    slopes = np.exp(rng.normal(0, deviation, _PRIOR_SAMPLES))
    errors = np.c_[
        slopes, slopes * rng.normal(0, _RIVAL_DEVIATION * with_rival, _PRIOR_SAMPLES), rng.beta(*noise, _PRIOR_SAMPLES)
    ]
    shares, most = softmax(logits, 1).mean(0), max(1, _MOST_WEIGHED // classes)
    used, some = sample_indices(len(fitted.labels), most), sample_indices(len(logits), min(most, 200))
    likelihoods = _probabilities(labelled[:, used], errors, shares)[:, np.arange(len(used)), fitted.labels[used]]
    balanced = _probabilities(sample[:, some], errors, shares) * (present / (shares + TINY)).astype(np.float32)
    scores = balanced[:, np.arange(len(some)), answers[some]].sum(1) / (balanced.sum((1, 2)) + TINY)
    prior = 1.0 if ceiling is None else _score_prior(scores - ceiling + _SHIFT_COST * shifted)
    weights = softmax(tempering * np.log(likelihoods + TINY).sum(1, dtype=float) + np.log(prior))

    known = softmax(fitted.held_out, 1)
    deviations = (_BIAS_DEVIATION**-2 + _TEMPERING * (known * (1 - known)).sum(0)) ** -0.5
    size = max(1, round(min(max(len(logits), len(known)), _MOST_SIMULATED) / _SAMPLING_VARIANCE))
    count = int(np.clip(_MOST_CELLS // (size * classes), *_POSTERIOR_SAMPLES))
    rivals, found, counts = rival.sample.argmax(1), [], np.zeros((2, classes))
    for index in np.searchsorted(weights.cumsum(), (np.arange(count) + 0.5) / count):
        rows = rng.integers(len(logits), size=size)
        truth = _probabilities(sample[:, rows], errors[[index]], shares, rng.normal(0, deviations))[0]
        totals = ((truth + TINY) * present).cumsum(1)
        labels = (totals > rng.random((size, 1)) * totals[:, -1:]).argmax(1)
        found.append([score_answers(own[rows], labels, metric) for own in (answers, rivals)])
        counts += [np.bincount(own, minlength=classes) for own in (labels[answers[rows] == labels], labels)]
    own, other = np.transpose(found)
    recalls = [float(right / total) if total else None for right, total in counts.T]
    every = np.repeat(np.arange(classes), counts[1].astype(int))
    baseline = score_answers(np.full_like(every, counts[1].argmax()), every, metric)
    return Estimate(*_interval(own), baseline, recalls, float(other.mean())), Gain(*_interval(own - other))


def _scored_classes(fitted: Posterior) -> np.ndarray:
    """Return a mask of the classes that the score is about, (classes,).

    Queries go to the hard classes first. So while there are few labels for each class, one that has none may just be
    easy, and counts if the head is sure of it on some row.
    """
    if len(fitted.labels) >= _LABELS_PER_CLASS * len(fitted.present):
        return fitted.present
    return fitted.present | (softmax(fitted.logits, 1).max(0) > _SURE)


def _directions(sample: np.ndarray, labelled: np.ndarray, rival: Rival) -> tuple[np.ndarray, np.ndarray]:
    """Return the logits, and the way from them to the rival's at the same mean and spread: (2, rows, classes) each."""
    theirs = centred(rival.sample), centred(rival.labelled)
    mean, other_mean = sample.mean(0), theirs[0].mean(0)
    factor = (sample - mean).std() / ((theirs[0] - other_mean).std() + TINY)
    first, second = (
        np.array([own, factor * (other - other_mean) - (own - mean)], np.float32)
        for own, other in zip((sample, labelled), theirs, strict=True)
    )
    return first, second


def _probabilities(
    directions: np.ndarray, errors: np.ndarray, shares: np.ndarray, bias: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return (1 - noise) · softmax(factors · directions + bias) + noise · shares, as (errors, rows, classes).

    Each row of `errors` holds two factors and a noise.
    """
    factors, noises = np.split(errors.astype(np.float32), [2], 1)
    clean = softmax(np.tensordot(factors, directions, 1) + np.float32(bias), -1)
    return (1 - noises[..., None]) * clean + noises[..., None] * shares.astype(np.float32)


def _score_prior(excess: np.ndarray) -> np.ndarray:
    above, below = np.maximum(excess, 0) / _ABOVE_DEVIATION, np.minimum(excess, 0) / _BELOW_DEVIATION
    return (np.exp(-(above**2) / 2) + _ABOVE_FLOOR) * np.exp(-(below**2) / 2)


def _interval(values: np.ndarray) -> tuple[float, float, float]:
    """Return the mean, and a 90% interval that holds it."""
    mean, (low, high) = float(values.mean()), np.quantile(values, [0.05, 0.95]).tolist()
    return mean, min(low, mean), max(high, mean)
