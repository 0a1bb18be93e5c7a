"""Bayesian model averaging over hypotheses about the target rows.

The control may be right as it is, need a small or a large correction, or gain from self-training; or a candidate head
may be the better start. Labels of earlier targets may be of no use now, or tell more or less of the correction.

In shapes, `labelled` counts the current target's labelled rows, and `sample` the target rows in the graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import logsumexp, softmax

from hf_divbias.adaptation.graph import TargetGraph
from hf_divbias.adaptation.labels import Labels
from hf_divbias.adaptation.laplace import fit_laplace
from hf_divbias.adaptation.shares import log_shares, presence, supported, uniform_prior_bias
from hf_divbias.features.affine import (
    TINY,
    Affine,
    HiddenLayers,
    Scaling,
    centred,
    label_log_probabilities,
    weighted_sum,
)
from hf_divbias.heads.adapted import CORRECTED, SELF_TRAINED
from hf_divbias.models.multi_head import CONTROL

# Normal priors, each a mean and a deviation.
_TRUST, _TRUST_DEVIATION = 0.7, 0.4  # The factor by which a head's logits carry over to shifted rows.
_OFFSET, _OFFSET_DEVIATION = 0.35, 0.5  # The same for their mean, which may be real class shares or the shift's doing.
_SLOPE, _SLOPE_DEVIATION = 0.9, 0.1  # The first of these, where no shift is seen.
BIAS_VARIANCE = 3.0  # Lets a class be as rare as 1 in 20 without the weights having to explain it.
# The variance of the correction to a logit, and its prior. The large one learns fast under a real shift; without the
# small one, noisy labels of a rare class cost 7 points.
_VARIANCES = {5.0: 0.25, 80.0: 0.75}
# The same where labels are noisy, and the least prior of the unchanged control there. Without these, a shift that did
# the control no harm cost 8 points.
_NOISY_VARIANCES, _NOISY_KEPT = {1.0: 0.3, 5.0: 0.2, 80.0: 0.5}, 0.5
_CLEAN_AT = (0.75, 0.9)  # The control's accuracy on its own training rows, at which they count as noisy and as clean.
# If no shift is found, the prior that the control needs no repair, at these p-values. Labels can shift while features
# hardly do, so a hint of a shift is enough to lower it.
_KEPT_AT, _KEPT = (0.01, 0.2), (0.6, 0.9)
_MOST_CANDIDATES = 3  # So many candidates get a correction fitted, which bounds the time.
_CANDIDATE_SPREADS = np.array([0.4, 0.6, 0.9, 1.35, 2.0, 3.0, 4.5, 7.0])  # Of their logits, whose own scale is unknown.
_SHARE_ROUNDS = 30  # Of expectation maximisation. The control's answers do not depend on its convergence.
_SELF_SHARE = 0.5  # The self-trained head only ever gets a share: alone, it lets a large class swallow a small one.
_LEAST_UNLABELLED_CLASSES = 5  # With two classes, one of them rare, self-training with no label lost up to 10 points.
_LEAST_EVENNESS = 0.6  # Under that, the classes that the control errs towards may be absent, and it lost up to 37.
# The correlation between the corrections that successive targets need, and its prior. The rest is for none at all.
_CORRELATIONS = {0.6: 0.35, 0.97: 0.45}
_LEAST_WEIGHT = 0.05  # Beside the likeliest hypothesis. Dropping the rest keeps a clear winner exactly as it is.


@dataclass(frozen=True)
class Start:
    """A head that saw none of the labels. `prior` is its weight beside the corrected control's 1."""

    name: str
    head: Affine
    prior: float


@dataclass(frozen=True)
class Hypothesis:
    """One hypothesis, fitted to the labels.

    Attributes:
        head: Its logits include the target's class prior.
        to_uniform: The bias that replaces that prior by a uniform one, (classes,).
        held_out: Leave-one-out logits, (labelled, classes).
        log_weight: The log of its prior times the labels' marginal likelihood.
        correlation: That which it supposes between successive targets.
    """

    name: str
    head: Affine
    to_uniform: np.ndarray
    held_out: np.ndarray
    log_weight: float
    correlation: float = 0.0


@dataclass(frozen=True)
class Posterior:
    """The average of the hypotheses. `head`, `to_uniform` and `held_out` are as in `Hypothesis`.

    Attributes:
        weights: Each hypothesis's share, by name.
        logits: Of the target sample, (sample, classes).
        labels: (labelled,).
        carried: How far the earlier targets' labels count, from 0 to 1: the mean of the hypotheses' correlations.
    """

    head: Affine
    to_uniform: np.ndarray
    weights: dict[str, float]
    logits: np.ndarray
    held_out: np.ndarray
    labels: np.ndarray
    carried: float

    @cached_property
    def present(self) -> np.ndarray:
        """A mask of the classes that the target seems to have, (classes,): those with a label, or likely to get one."""
        classes = len(self.to_uniform)
        likely = (presence(self.labels, classes) > 0.5) & supported(self.logits + self.to_uniform)
        return likely | np.isin(np.arange(classes), self.labels)


def noisiness(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return how noisy the labels are, from 0 to 1, judged by the control's errors on its own training rows.

    With two classes that is 0: the marginal likelihood then counts all directions, and guards against noise itself.
    """
    return float(np.interp(np.mean(logits.argmax(1) == labels), _CLEAN_AT, (1, 0))) * (logits.shape[1] > 2)


def fit_posterior(
    control: Affine, candidates: Sequence[Start], target: TargetGraph, labels: Labels, noise: float
) -> Posterior:
    """Average the hypotheses by the marginal likelihood of the current target's labels, given the earlier ones."""
    current = labels.current
    found = [_prior(control, target)]
    if len(current):
        found = _hypotheses(control, _starts(control, candidates, target, current), target, current, noise)
    if len(labels.earlier):
        starts = _starts(control, candidates, target, labels)
        total = logsumexp(np.log([one.prior for one in _priors(control, starts, target, noise)])) if len(current) else 0
        found = _reweighted(found, np.log(1 - sum(_CORRELATIONS.values())) - total)
        found += _with_earlier(control, starts, target, labels, noise)
    weights = softmax([one.log_weight for one in found])
    weights *= weights >= _LEAST_WEIGHT * weights.max()
    weights /= weights.sum()
    head = weighted_sum([one.head for one in found], weights)
    to_uniform = weights @ np.array([one.to_uniform for one in found])
    held_out = np.tensordot(weights, [one.held_out for one in found], 1)
    named: dict[str, float] = {}
    for index in np.flatnonzero(weights):
        named[found[index].name] = named.get(found[index].name, 0.0) + float(weights[index])
    share = _SELF_SHARE * (named.get(CORRECTED, 0) + named.get(SELF_TRAINED, 0))  # Other winners are left as they are.
    carried = float(weights @ [one.correlation for one in found])
    if len(labels) and target.self_trains and share:
        classes = supported(head(target.rows)) | np.isin(np.arange(len(to_uniform)), current.classes)
        head = target.towards_clusters(head, classes, share, labelled=True)  # `held_out` must not see this head.
        to_uniform = uniform_prior_bias(
            head(target.rows), (labels if carried > 0.5 or not len(current) else current).classes
        )
    return Posterior(head, to_uniform, named, head(target.rows), held_out, current.classes, carried)


def _with_earlier(
    control: Affine, starts: Sequence[Start], target: TargetGraph, labels: Labels, noise: float
) -> list[Hypothesis]:
    """Fit all targets' labels together. Dividing by the likelihood of the earlier ones leaves that of the current."""
    found = []
    for correlation, prior in _CORRELATIONS.items():
        joint = _hypotheses(control, starts, target, labels, noise, correlation)
        earlier = (
            _hypotheses(control, starts, target, labels.earlier, noise, correlation) if len(labels.current) else joint
        )
        joint = [replace(one, correlation=correlation) for one in joint]
        found += _reweighted(joint, np.log(prior) - logsumexp([one.log_weight for one in earlier]))
    return [replace(one, held_out=one.held_out[labels.ages == 0]) for one in found]


def _reweighted(found: Sequence[Hypothesis], log_factor: float) -> list[Hypothesis]:
    return [replace(one, log_weight=one.log_weight + log_factor) for one in found]


def _starts(control: Affine, candidates: Sequence[Start], target: TargetGraph, labels: Labels) -> list[Start]:
    """Return the heads that get a correction."""
    starts = [Start(CORRECTED, control, 1.0), *_shortlist(candidates, labels.rows, labels.classes)]
    if target.self_trains:
        starts.append(Start(SELF_TRAINED, _with_self_training(control, target, labels.classes), 1.0))
    return starts


def _priors(control: Affine, starts: Sequence[Start], target: TargetGraph, noise: float) -> list[Start]:
    return [*_uncorrected(control, starts, target, noise), *starts]


def _uncorrected(control: Affine, starts: Sequence[Start], target: TargetGraph, noise: float) -> list[Start]:
    """Return the heads that may be right as they are: first the control, and then the candidates."""
    shift = target.shift
    kept = (
        max(1 - shift.auc, noise * _NOISY_KEPT, TINY)
        if shift.found
        else float(np.interp(shift.p_value, _KEPT_AT, _KEPT))
    )
    candidates = (one for one in starts if one.name not in (CORRECTED, SELF_TRAINED))
    return [Start(CONTROL, control, kept / (1 - kept)), *candidates]


def _hypotheses(
    control: Affine,
    starts: Sequence[Start],
    target: TargetGraph,
    labels: Labels,
    noise: float,
    correlation: float = 0.0,
) -> list[Hypothesis]:
    """Take the control and the candidates as they are, and each start with a small and a large correction."""
    (first, *others), data = _uncorrected(control, starts, target, noise), (target, labels.rows, labels.classes)
    own = (_unchanged if target.shift.found else _recalibrated)(first, *data)
    priors = {size: (1 - noise) * _VARIANCES.get(size, 0) + noise * prior for size, prior in _NOISY_VARIANCES.items()}
    return [own, *(_unchanged(one, *data) for one in others)] + [
        _corrected(replace(one, prior=one.prior * share), variance, 1 + noise, target, labels, correlation)
        for one in starts
        for variance, share in priors.items()
        if share
    ]


def _prior(control: Affine, target: TargetGraph) -> Hypothesis:
    """Return the hypothesis to use with no label. Under a shift it is less sure, and estimates no class prior."""
    no_rows, classes = target.rows[:0], len(control.bias)
    if not target.shift.found:
        return _unchanged(Start(CONTROL, control, 1.0), target, no_rows, np.zeros(0, int))
    if not target.self_trains or classes < _LEAST_UNLABELLED_CLASSES or target.evenness(control) < _LEAST_EVENNESS:
        return Hypothesis(CONTROL, control.times(_TRUST), np.zeros(classes), control(no_rows), 0.0)
    head = _with_self_training(control, target, np.zeros(0, int))
    return Hypothesis(SELF_TRAINED, head.times(_TRUST), np.zeros(classes), head(no_rows), 0.0)


def _unchanged(one: Start, target: TargetGraph, labelled: np.ndarray, labels: np.ndarray) -> Hypothesis:
    """Suppose that a head is right as it is, and estimate only the target's class prior (Saerens et al., 2002)."""
    logits, shares = one.head(target.rows), np.zeros(len(one.head.bias))
    for _ in range(_SHARE_ROUNDS):
        shares = log_shares(logits + shares)
    head = one.head.plus(shares)
    held_out = head(labelled)
    evidence = label_log_probabilities(held_out, labels).sum()
    return Hypothesis(one.name, head, -shares, held_out, np.log(one.prior) + evidence)


def _recalibrated(one: Start, target: TargetGraph, labelled: np.ndarray, labels: np.ndarray) -> Hypothesis:
    """Like `_unchanged`, with a temperature and class prior fitted to the labels.

    Where no shift is seen, a correction must then win by its weights, and not by being better calibrated.
    """
    kept = _unchanged(one, target, labelled, labels)
    logits, ones = centred(kept.held_out), np.ones((len(labels), 1))
    steps, bias, held_out, evidence = fit_laplace(_SLOPE * logits, _SLOPE_DEVIATION * logits[None], ones, labels)
    slope = max(_SLOPE + _SLOPE_DEVIATION * steps[0], 0.1)
    head, to_uniform = kept.head.times(slope).plus(bias[0]), slope * kept.to_uniform - bias[0]
    return Hypothesis(one.name, head, to_uniform, held_out, np.log(one.prior) + evidence)


def _corrected(
    one: Start, variance: float, charged: float, target: TargetGraph, labels: Labels, correlation: float
) -> Hypothesis:
    """Fit logits = a · (head - its mean) + c · its mean + b + w · inputs, with normal priors on all four.

    The inputs are the smoothed features for a linear head, and the last hidden layer for an MLP. Each target has its
    own b and w, and the head gets the current one's.
    """
    mean = one.head(target.rows).mean(0)
    parts = [one.head.plus(-mean), Affine(np.zeros_like(one.head.weight), mean)]
    centres, deviations = np.array([_TRUST, _OFFSET]), np.array([_TRUST_DEVIATION, _OFFSET_DEVIATION])
    logits = centred(np.array([part(labels.rows) for part in parts]))
    mlp = next(iter(one.head.hidden), None)
    space = _HiddenSpace(mlp, Scaling.of(mlp(target.rows)), len(one.head.weight)) if mlp else target
    design = np.pad(variance**0.5 * space.transform(labels.rows), ((0, 0), (0, 1)), constant_values=BIAS_VARIANCE**0.5)
    start, directions = np.tensordot(centres, logits, 1), deviations[:, None, None] * logits
    steps, weight, held_out, evidence = fit_laplace(
        start, directions, labels.drifting(design, correlation), labels.classes, charged
    )
    weight = weight[: design.shape[1]]
    correction = space.head(variance**0.5 * weight[:-1], BIAS_VARIANCE**0.5 * weight[-1])
    head = weighted_sum([*parts, correction], [*(centres + deviations * steps), 1.0])
    to_uniform = uniform_prior_bias(head(target.rows), labels.classes)
    return Hypothesis(one.name, head, to_uniform, held_out, np.log(one.prior) + evidence)


@dataclass(frozen=True)
class _HiddenSpace:
    """An MLP's last hidden layer, scaled. It has the same two maps as a `TargetGraph`."""

    mlp: HiddenLayers
    scaling: Scaling
    features: int

    def transform(self, rows: np.ndarray) -> np.ndarray:
        return self.scaling(self.mlp(rows))

    def head(self, weight: np.ndarray, bias: np.ndarray) -> Affine:
        last = self.scaling.head(weight, bias)
        return Affine(np.zeros((self.features, len(bias))), last.bias, {self.mlp: last.weight})


def _shortlist(candidates: Sequence[Start], labelled: np.ndarray, labels: np.ndarray) -> list[Start]:
    """Return the likeliest candidates, each at the scale that fits the labels, its prior charged for that choice."""
    found = []
    for one in candidates:
        logits = one.head(labelled)
        factors = _CANDIDATE_SPREADS / (centred(logits).std() + TINY)
        fits = label_log_probabilities(factors[:, None, None] * logits, labels).sum(1)
        prior = one.prior * np.exp(fits - fits.max()).mean()
        found.append((np.log(prior) + fits.max(), one, factors[fits.argmax()], prior))
    best = sorted(found, key=lambda entry: -entry[0])[:_MOST_CANDIDATES]
    return [Start(one.name, one.head.times(factor), prior) for _, one, factor, prior in best]


def _with_self_training(control: Affine, target: TargetGraph, labels: np.ndarray) -> Affine:
    """Self-train the classes for which the target's clusters or the labels give evidence."""
    classes = target.supported_classes(control)
    if len(labels):
        classes |= presence(labels, len(classes)) > 0.5
    return target.towards_clusters(control, classes, _SELF_SHARE, labelled=False)
