"""A head that learns from a few target labels without forgetting the training set.

Several accounts of the target rows compete: the control is right as it is; it needs a slight or a large correction; it
should follow the target's clusters; or another head of the pool is the better start. They are averaged by their
marginal likelihood. In shapes, `labelled` counts the labelled rows, and `sample` the target rows in the graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hf_divbias.features.affine import (
    TINY,
    Affine,
    blend,
    centred,
    doubt,
    label_log_probabilities,
    log_softmax,
    minimise,
    softmax,
)
from hf_divbias.heads.kind import Candidate, HeadKind, Provenance
from hf_divbias.heads.neighbours import LABEL_REACH, SELF_SHARE, TargetGraph, self_trained
from hf_divbias.heads.pool import Pool
from hf_divbias.models.bank import Head

CONTROL, CORRECTED, SELF_TRAINED = "control", "corrected", "self-trained"

_TRUST, _TRUST_DEVIATION = 0.7, 0.4  # The factor by which a head's logits carry over to shifted rows.
_OFFSET, _OFFSET_DEVIATION = 0.35, 0.5  # The same for their mean, which may be real class shares or the shift's doing.
_SLOPE, _SLOPE_DEVIATION = 0.9, 0.1  # The first of these, where no shift is seen.
BIAS_VARIANCE = 3.0  # Lets a class be as rare as 1 in 20 without the weights having to explain it.
# The variance of the correction to a logit, and its prior. The large one learns fast under a real shift; without the
# slight one, noisy labels of a rare class cost 7 points.
_VARIANCES = {5.0: 0.25, 80.0: 0.75}
# If no shift is found, the prior that the control needs no repair, at these p-values. Labels can shift while features
# hardly do, so a hint of a shift is enough to lower it.
_KEPT_AT, _KEPT = (0.01, 0.2), (0.6, 0.9)
_MOST_CANDIDATES = 3  # So many of the further heads get a correction fitted, which bounds the time.
_CANDIDATE_SPREADS = np.array([0.4, 0.6, 0.9, 1.35, 2.0, 3.0, 4.5, 7.0])  # Of their logits, whose own scale is unknown.
_SHARE_ROUNDS = 30  # Of expectation maximisation. The control's answers do not depend on its convergence.
_LEAST_UNAIDED_CLASSES = 5  # With two classes, one of them rare, self-training with no label lost up to 10 points.
_LEAST_WEIGHT = 0.05  # Beside the likeliest hypothesis. Dropping the rest keeps a clear winner exactly as it is.


@dataclass(frozen=True)
class Start:
    """A further head that saw none of the labels. `prior` is its weight beside the control's 1."""

    name: str
    head: Affine
    prior: float


@dataclass(frozen=True)
class Hypothesis:
    """One account of the target rows, after the labels.

    Attributes:
        head: Its logits hold the target's class shares.
        even: The bias that takes those shares out again, (classes,).
        held_out: Each labelled row's logits, had its label not been known, (labelled, classes).
        log_weight: The log of its prior times the labels' marginal likelihood.
    """

    name: str
    head: Affine
    even: np.ndarray
    held_out: np.ndarray
    log_weight: float


def evening_bias(logits: np.ndarray) -> np.ndarray:
    return -np.log(softmax(logits).mean(0) + 1 / len(logits) / logits.shape[1])


def _kept(one: Start, target: TargetGraph, labelled: np.ndarray, labels: np.ndarray) -> Hypothesis:
    """Suppose that a head for even classes is right as it is. Only the shares are estimated (Saerens et al. 2002)."""
    logits, log_shares = one.head(target.rows), np.zeros(len(one.head.bias))
    for _ in range(_SHARE_ROUNDS):
        log_shares = -evening_bias(logits + log_shares)
    head = one.head.plus(log_shares)
    held_out = head(labelled)
    return Hypothesis(
        one.name, head, -log_shares, held_out, np.log(one.prior) + label_log_probabilities(held_out, labels).sum()
    )


def _recalibrated(one: Start, target: TargetGraph, labelled: np.ndarray, labels: np.ndarray) -> Hypothesis:
    """Like `_kept`, with a slope and class shares that the labels may move. The answers for even classes stay.

    Where no shift is seen, a correction must then earn its place by its weights, and not by being better calibrated.
    """
    kept = _kept(one, target, labelled, labels)
    logits, ones = centred(kept.held_out), np.ones((len(labels), 1))
    steps, bias, held_out, evidence = _laplace(_SLOPE * logits, _SLOPE_DEVIATION * logits[None], ones, labels)
    slope = max(_SLOPE + _SLOPE_DEVIATION * steps[0], 0.1)
    head, even = kept.head.times(slope).plus(bias[0]), slope * kept.even - bias[0]
    return Hypothesis(one.name, head, even, held_out, np.log(one.prior) + evidence)


def _corrected(
    one: Start, variance: float, target: TargetGraph, labelled: np.ndarray, labels: np.ndarray
) -> Hypothesis:
    """Fit logits = a · (head - its mean) + c · its mean + b + w · smoothed features, with normal priors on all four."""
    mean = one.head(target.rows).mean(0)
    parts = [one.head.plus(-mean), Affine(np.zeros_like(one.head.weight), mean)]
    centres, deviations = np.array([_TRUST, _OFFSET]), np.array([_TRUST_DEVIATION, _OFFSET_DEVIATION])
    logits = centred(np.array([part(labelled) for part in parts]))
    design = np.pad(variance**0.5 * target.smoothed(labelled), ((0, 0), (0, 1)), constant_values=BIAS_VARIANCE**0.5)
    start, moves = np.tensordot(centres, logits, 1), deviations[:, None, None] * logits
    steps, weight, held_out, evidence = _laplace(start, moves, design, labels)
    correction = target.space.head(variance**0.5 * target.smoothing @ weight[:-1], BIAS_VARIANCE**0.5 * weight[-1])
    head = blend([*parts, correction], [*(centres + deviations * steps), 1.0])
    return Hypothesis(one.name, head, evening_bias(head(target.rows)), held_out, np.log(one.prior) + evidence)


def _laplace(
    start: np.ndarray, moves: np.ndarray, design: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Fit logits = start + steps · moves + design @ weight, where steps and weight are standard normal.

    Args:
        start: (labelled, classes).
        moves: (steps, labelled, classes).
        design: (labelled, width).

    Returns:
        The likeliest steps and weight, the leave-one-out logits, and the log marginal likelihood. The last two are
        Laplace's approximations, with one curvature for each row. The likelihood charges a row for one direction only,
        since its doubt is mostly between two classes; charging for all of them made the correction far too shy.
    """
    basis = np.linalg.qr(design.T)[0].astype(float)  # The answer lies in the labelled rows' span.
    rows, count, classes = design @ basis, len(moves), start.shape[1]
    wanted, flat_moves = np.eye(classes)[labels], moves.reshape(count, -1)

    def logits_at(flat: np.ndarray) -> np.ndarray:
        return start + (flat[:count] @ flat_moves).reshape(start.shape) + rows @ flat[count:].reshape(-1, classes)

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(logits_at(flat))
        errors = np.exp(logs) - wanted
        return flat @ flat / 2 - (logs * wanted).sum(), flat + np.append(flat_moves @ errors.ravel(), rows.T @ errors)

    flat, value = minimise(loss, np.zeros(count + rows.shape[1] * classes))
    logits = logits_at(flat)
    probabilities = softmax(logits)
    doubts, eye = doubt(probabilities), np.eye(rows.shape[1])
    information = (rows.T * doubts) @ rows
    variances = (rows @ np.linalg.inv(eye + information / (classes - 1)) * rows).sum(1)
    held_out = logits - (wanted - probabilities) * (variances / (1 - variances * doubts / (classes - 1)))[:, None]
    deviations = moves - (moves * probabilities).sum(2, keepdims=True)
    volume = np.linalg.slogdet(eye + information)[1] + np.log1p((probabilities * deviations**2).sum((1, 2))).sum()
    return flat[:count], basis @ flat[count:].reshape(-1, classes), held_out, -value - volume / 2


def _shortlist(candidates: Sequence[Start], labelled: np.ndarray, labels: np.ndarray) -> list[Start]:
    """Return the likeliest further heads, each at the scale that fits the labels, its prior charged for that choice."""
    found = []
    for one in candidates:
        logits = one.head(labelled)
        factors = _CANDIDATE_SPREADS / (centred(logits).std() + TINY)
        fits = label_log_probabilities(factors[:, None, None] * logits, labels).sum(1)
        prior = one.prior * np.exp(fits - fits.max()).mean()
        found.append((np.log(prior) + fits.max(), Start(one.name, one.head.times(factors[fits.argmax()]), prior)))
    return [one for _, one in sorted(found, key=lambda pair: -pair[0])[:_MOST_CANDIDATES]]


def _with_self_training(control: Affine, target: TargetGraph) -> Affine:
    mean = control(target.rows).mean(0)
    trained = self_trained(control.plus(-mean), target, LABEL_REACH)
    return blend([control.plus(-mean / 2), trained], [1 - SELF_SHARE, SELF_SHARE])


def _unaided(control: Affine, target: TargetGraph) -> Hypothesis:
    """Return the account to go by when there is no label. Under a shift it is less sure, and knows no class shares."""
    no_rows, classes = target.rows[:0], len(control.bias)
    if not target.shift.found:
        return _kept(Start(CONTROL, control, 1.0), target, no_rows, np.zeros(0, int))
    if not target.self_trains or classes < _LEAST_UNAIDED_CLASSES:
        return Hypothesis(CONTROL, control.times(_TRUST), np.zeros(classes), control(no_rows), 0.0)
    head = _with_self_training(control, target)
    return Hypothesis(SELF_TRAINED, head.times(_TRUST), _TRUST * evening_bias(head(target.rows)), head(no_rows), 0.0)


def _hypotheses(
    control: Affine, target: TargetGraph, labelled: np.ndarray, labels: np.ndarray, candidates: Sequence[Start]
) -> list[Hypothesis]:
    """Take the control and the likeliest further heads as they are, and each with a slight and a large correction."""
    shift = target.shift
    kept = max(1 - shift.auc, TINY) if shift.found else float(np.interp(shift.p_value, _KEPT_AT, _KEPT))
    further = _shortlist(candidates, labelled, labels)
    starts = [Start(CORRECTED, control, 1.0), *further]
    if target.self_trains:
        starts.append(Start(SELF_TRAINED, _with_self_training(control, target), 1.0))
    as_they_are = [_kept(one, target, labelled, labels) for one in further]
    own = (_kept if shift.found else _recalibrated)(
        Start(CONTROL, control, kept / (1 - kept)), target, labelled, labels
    )
    return [own, *as_they_are] + [
        _corrected(replace(one, prior=one.prior * share), variance, target, labelled, labels)
        for one in starts
        for variance, share in _VARIANCES.items()
    ]


@dataclass(frozen=True)
class Adaptation:
    """The classifier after the labels.

    Attributes:
        head: Its logits hold the target's class shares. `final_head` makes from it what to export.
        even: The bias for even classes, (classes,).
        weights: Each hypothesis's part in the head, by name.
        logits: Of the target sample, (sample, classes).
        held_out: Leave-one-out logits of the labelled rows, (labelled, classes), with their `labels`.
    """

    head: Affine
    even: np.ndarray
    weights: dict[str, float]
    logits: np.ndarray
    held_out: np.ndarray
    labels: np.ndarray


def adapt(
    control: Affine, target: TargetGraph, labelled: np.ndarray, labels: np.ndarray, candidates: Sequence[Start] = ()
) -> Adaptation:
    """Average the hypotheses by how well they foresaw the labels of these rows, (labelled, features)."""
    found = _hypotheses(control, target, labelled, labels, candidates) if len(labels) else [_unaided(control, target)]
    weights = softmax(np.array([one.log_weight for one in found]))
    weights *= weights >= _LEAST_WEIGHT * weights.max()
    weights /= weights.sum()
    head, even = blend([one.head for one in found], weights), weights @ np.array([one.even for one in found])
    held_out = np.tensordot(weights, [one.held_out for one in found], 1)
    named: dict[str, float] = {}
    for index in np.flatnonzero(weights):
        named[found[index].name] = named.get(found[index].name, 0.0) + float(weights[index])
    share = SELF_SHARE * (named.get(CORRECTED, 0) + named.get(SELF_TRAINED, 0))  # Other winners are left as they are.
    if len(labels) and target.self_trains and share:
        trained = self_trained(head, target, 0.0)
        head, held_out = blend([head, trained], [1 - share, share]), (1 - share) * held_out + share * trained(labelled)
        even = evening_bias(head(target.rows))
    return Adaptation(head, even, named, head(target.rows), held_out, labels)


class Adapted(HeadKind):
    """Selection makes it, under the rule `adapt`."""

    family = "labels"

    def describe(self, provenance: Provenance) -> str:
        base = f"the head {name}" if (name := provenance.details.get("base")) else "the control"
        accounts = {
            CONTROL: base,
            CORRECTED: f"{base}, corrected by the labels",
            SELF_TRAINED: f"{base}, moved towards the target's clusters",
        }
        parts = [
            f"{accounts.get(name, f'the head {name}')} ({share:.0%})"
            for name, share in provenance.details["of"].items()
        ]
        return f"adapted to the target rows, from {'; '.join(parts)}"

    @staticmethod
    def add_to(pool: Pool, name: str, head: Head, shares: dict[str, float], split: str, base: str = CONTROL) -> None:
        """Add a head, given each account's part in it and the head that stands in the control's place."""
        parts = {account: round(shares[account], 4) for account in sorted(shares, key=shares.__getitem__, reverse=True)}
        pool.add("adapted", {name: Candidate(head, {"of": parts} | ({} if base == CONTROL else {"base": base}))}, split)
