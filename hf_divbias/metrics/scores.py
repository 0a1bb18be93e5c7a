"""Every head's scores on one split, in the form that results.json holds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.metrics import confusion_matrix, precision_recall_curve, precision_recall_fscore_support, roc_auc_score
from torch import Tensor

from hf_divbias.data.columns import Categories
from hf_divbias.data.rows import sample_indices
from hf_divbias.disk import Record
from hf_divbias.errors import UserError
from hf_divbias.metrics import functions as metrics

METRICS = {
    "balanced_accuracy": "balanced accuracy",
    "accuracy": "accuracy",
    "macro_f1": "macro-F1",
    "worst_group": "worst-group accuracy",
}

_MOST_CONFUSED, _MOST_RANKED_ROWS = 200, 20_000  # Classes in a confusion matrix; rows that AUC is taken on.
_CONFIDENCES = (*(tenths / 10 for tenths in range(10)), 0.95, 0.99, 0.999)

DECIMALS = 4  # Of the probabilities that `predict` writes.


class GroupScore(Record):
    """One group's size and accuracy."""

    rows: int
    accuracy: float


class ClassScore(Record):
    """One class against the rest."""

    rows: int
    precision: float
    recall: float


class Coverage(Record):
    """The rows that are answered with at least this confidence: their number, their share, and the accuracy on them."""

    abstain_below: float
    rows: int
    coverage: float
    accuracy: float


class Scores(Record):
    """One classifier on one split, in fractions.

    Attributes:
        confusion: Counts, (true classes, predicted classes).
        auc: The mean over the classes that occur, each against the rest.
        intervals: For each of `METRICS`, its 90% interval.
        guessing: For each, the score of always answering the commonest class.
        coverage: Accuracy against coverage, from all rows down to the surest.
    """

    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    worst_group_accuracy: float
    groups: dict[str, GroupScore]
    classes: dict[str, ClassScore] = {}
    confusion: list[list[int]] | None = None
    auc: float | None = None
    calibration_error: float | None = None
    intervals: dict[str, tuple[float, float]] = {}
    guessing: dict[str, float] = {}
    coverage: list[Coverage] = []

    def value(self, metric: str) -> float:
        """Return one of `METRICS`."""
        return getattr(self, metric if metric in type(self).model_fields else f"{metric}_accuracy")

    def majority_baseline(self, metric: str) -> float:
        """Return the score of always answering the commonest class."""
        counts = [own.rows for own in self.classes.values() if own.rows]
        share, size = max(counts) / sum(counts), len(counts)
        scores = {"accuracy": share, "balanced_accuracy": 1 / size, "macro_f1": 2 * share / (1 + share) / size}
        return scores.get(metric, float(size == 1))

    def only_answer(self) -> str | None:
        """Return the class that every row was given although their labels differ, if there is one."""
        rows = [own.rows for own in self.classes.values()]
        if np.count_nonzero(rows) < 2:
            return None
        for index, (name, own) in enumerate(self.classes.items()):
            given = own.precision and round(own.recall * own.rows / own.precision)
            if (sum(line[index] for line in self.confusion) if self.confusion else given) == sum(rows):
                return name
        return None


class Threshold(Record):
    """The least probability at which to answer `positive_class`, and what that gives."""

    positive_class: str
    probability: float
    precision: float
    recall: float


class HeadScores(Record):
    """Accuracies in a pool. The mean, the ensemble and the oracle cover the diverse heads alone, if there are any."""

    each: dict[str, float]
    control: float
    mean: float | None = None
    ensemble: float | None = None
    oracle: float | None = None
    selected_head: str
    selected_on: str | None


class Comparison(Record):
    """The rows that only the selected head has right, and those that only the control has.

    Attributes:
        gains: For each of `METRICS`, the selected head's score minus the control's.
        gain_intervals: Their intervals.
        level: The confidence of those. Runs that do not store it used 95%.
    """

    gained: int
    lost: int
    gains: dict[str, float] = {}
    gain_intervals: dict[str, tuple[float, float]] = {}
    level: float = 0.95


class ClassGain(Record):
    """One class's recall under the old model and the new, and the interval of the gain."""

    rows: int
    old: float
    new: float
    interval: tuple[float, float]


class Difference(Comparison):
    """A model against an older one, on the same rows. `gained` and `lost` count what the new one fixed and broke.

    Attributes:
        model: The old model's name.
        old: Its scores.
        metric: The one of `METRICS` that `worse` goes by.
        worse: Whether the gain's interval lies below 0, or a point or more is lost.
        changed: How many rows get another class.
        fitted_rows: How many were left out, since one of the models was fitted on them.
        classes: Those that have rows.
        shared_classes: The comparison on the classes that both models know, if some rows have another.
    """

    model: str
    old: Scores
    metric: str
    worse: bool
    changed: int
    fitted_rows: int
    classes: dict[str, ClassGain]
    shared_classes: Comparison | None = None


class SplitScores(Scores):
    """The scores of the head that is selected for a split. `heads` needs a pool, and `against` another model."""

    rows: int
    environments: dict[str, GroupScore] = {}
    control: Scores | None = None
    control_environments: dict[str, GroupScore] = {}
    against_control: Comparison | None = None
    heads: HeadScores | None = None
    left_out: int = 0
    sampled_from: int | None = None
    disputed: bool = False
    rows_seen_in_selection: int = 0
    rows_seen_in_training: int = 0
    seen_rows_left_out: bool = False
    threshold: Threshold | None = None
    against: Difference | None = None

    def chosen_by(self, selection: str | None) -> bool:
        """Say whether these are the scores of the head that this selection split chose."""
        return self.heads is not None and self.heads.selected_on == selection


class Ranking(Record):
    """How well a model's probability for a class tells its rows from the others."""

    rows: int
    auc: float


class Transfer(Ranking):
    """The mean over the classes that a file shares with the model."""

    shared_classes: dict[str, Ranking]
    other_classes: list[str]


@dataclass(frozen=True)
class Predictions:
    """Predicted class indices.

    Attributes:
        heads: (heads, rows). Where there are several, the first is the control.
        ensemble: (rows,), from the summed logits of the diverse heads.
        diverse: The indices of those.
    """

    heads: np.ndarray
    ensemble: np.ndarray
    diverse: slice

    @classmethod
    def from_logits(cls, blocks: Iterable[Tensor], num_diverse: int) -> "Predictions":
        """Reduce logits, in blocks of the shape (rows, heads, classes), without keeping them."""
        heads, ensemble, diverse = [], [], slice(1, 1 + num_diverse)
        for logits in blocks:
            small = np.min_scalar_type(logits.shape[-1])
            heads.append(logits.max(-1).indices.T.numpy().astype(small))
            ensemble.append(logits[:, diverse].sum(1).argmax(-1).numpy().astype(small))
        return cls(np.concatenate(heads, axis=1), np.concatenate(ensemble), diverse)


def score_model(predictions: np.ndarray, labels: np.ndarray, groups: Categories) -> Scores:
    """Return one classifier's scores."""
    by_group, sizes = metrics.group_accuracies(predictions, labels, groups.codes), np.bincount(groups.codes)
    return Scores(
        accuracy=metrics.accuracy(predictions, labels),
        balanced_accuracy=metrics.balanced_accuracy(predictions, labels),
        macro_f1=metrics.macro_f1(predictions, labels),
        worst_group_accuracy=min(by_group.values()),
        groups={groups.names[int(n)]: GroupScore(rows=sizes[int(n)], accuracy=by_group[n]) for n in by_group},
    )


def score_logits(blocks: Iterable[Tensor], labels: np.ndarray, groups: Categories, classes: Sequence[str]) -> Scores:
    """Like `score_model`, with the scores by class and of the probabilities, given blocks of (rows, classes)."""
    few, tops, kept = len(classes) <= _MOST_CONFUSED, [], []
    for logits in blocks:
        tops.append(logits.softmax(-1).max(-1))
        kept += [log_odds(logits)] if few else []
    confidences, predictions = (torch.cat(parts).numpy() for parts in zip(*tops, strict=True))
    scores, every = score_model(predictions, labels, groups), range(len(classes))
    precisions, recalls, _, sizes = precision_recall_fscore_support(labels, predictions, labels=every, zero_division=0)
    scores.classes = {classes[n]: ClassScore(rows=sizes[n], precision=precisions[n], recall=recalls[n]) for n in every}
    scores.calibration_error = metrics.calibration_error(confidences, predictions == labels)
    scores.coverage = coverage_curve(confidences, predictions == labels)
    scores.intervals = _around(_values(scores), metrics.score_intervals(predictions, labels, groups.codes))
    scores.guessing = {metric: scores.majority_baseline(metric) for metric in METRICS}
    if few:
        scores.confusion = confusion_matrix(labels, predictions, labels=every).tolist()
        indices = sample_indices(len(labels), _MOST_RANKED_ROWS)
        odds, truth = torch.cat(kept).numpy()[indices], labels[indices]
        if np.ptp(truth) and np.isfinite(odds).all():
            scores.auc = float(np.mean([roc_auc_score(truth == n, odds[:, n]) for n in np.unique(truth)]))
    return scores


def is_answered(confidences: np.ndarray, abstain_below: float) -> np.ndarray:
    """Say of each confidence whether it is high enough. It is rounded first, so that a written file agrees."""
    return confidences.astype(float).round(DECIMALS) >= abstain_below


def coverage_curve(confidences: np.ndarray, right: np.ndarray) -> list[Coverage]:
    """Return the accuracy at some round levels of confidence, but for those that answer no rows or the same ones."""
    points: dict[int, Coverage] = {}
    for least in _CONFIDENCES:
        if len(own := right[is_answered(confidences, least)]):
            point = Coverage(abstain_below=least, rows=len(own), coverage=len(own) / len(right), accuracy=own.mean())
            points.setdefault(len(own), point)
    return list(points.values())


def log_odds(logits: Tensor) -> Tensor:
    """Return each class's odds against the rest. They rank rows as probabilities do, but never round to a tie at 1."""
    top = logits.argmax(1, keepdim=True)
    whole = logits.logsumexp(1, keepdim=True)
    rest = whole + (-(logits - whole).exp()).log1p()
    return logits - rest.scatter(1, top, logits.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True))


def find_threshold(probabilities: np.ndarray, positive: np.ndarray, name: str, kind: str, wanted: float) -> Threshold:
    """Return the threshold that reaches the `wanted` recall or precision, and gives the most of the other."""
    precisions, recalls, thresholds = precision_recall_curve(positive, probabilities)
    reached, other = (recalls, precisions) if kind == "recall" else (precisions, recalls)
    usable = np.flatnonzero(reached[:-1] >= wanted)
    if not len(usable) or not positive.any():
        raise UserError(f"No threshold gives {name!r} a {kind} of {wanted} on these rows.")
    best = max(usable, key=lambda index: (other[index], reached[index]))
    below = thresholds[best - 1] if best else 0.0  # Halfway, so that rounding moves no row across it.
    middle = (thresholds[best] + below) / 2
    return Threshold(positive_class=name, probability=middle, precision=precisions[best], recall=recalls[best])


def score_heads(
    predictions: Predictions, labels: np.ndarray, ids: Sequence[str], head: str, on: str | None
) -> HeadScores:
    """Score every head, given the one that is selected and the split that chose it."""
    each = [metrics.accuracy(own, labels) for own in predictions.heads]
    scores = HeadScores(each=dict(zip(ids, each, strict=True)), control=each[0], selected_head=head, selected_on=on)
    if diverse := each[predictions.diverse]:
        scores.mean, scores.oracle = float(np.mean(diverse)), max(diverse)
        scores.ensemble = metrics.accuracy(predictions.ensemble, labels)
    return scores


def against_control(predictions: np.ndarray, control: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Comparison:
    """Compare a head with the control, row by row."""
    own, other = predictions == labels, control == labels
    gained, lost = int((own & ~other).sum()), int((other & ~own).sum())
    named = Categories(groups, tuple(map(str, range(groups.max() + 1))))
    after, before = (_values(score_model(answers, labels, named)) for answers in (predictions, control))
    gains = {metric: after[metric] - before[metric] for metric in METRICS}
    intervals = _around(gains, metrics.gain_intervals(predictions, control, labels, groups))
    return Comparison(gained=gained, lost=lost, gains=gains, gain_intervals=intervals, level=metrics.LEVEL)


def _values(scores: Scores) -> dict[str, float]:
    return {metric: scores.value(metric) for metric in METRICS}


def _around(values: Mapping[str, float], intervals: Mapping[str, metrics.Interval]) -> dict[str, metrics.Interval]:
    """Stretch each interval to its value. Near 0 and 1, an interval's prior pulls it inwards."""
    return {name: (min(low, values[name]), max(high, values[name])) for name, (low, high) in intervals.items()}


def agreement_with_control(predictions: Predictions, ids: Sequence[str]) -> dict[str, float]:
    """Return the share of rows on which each head says what the control says. It needs no labels."""
    return {
        name: metrics.accuracy(head, predictions.heads[0]) for name, head in zip(ids, predictions.heads, strict=True)
    }


def only_class(predictions: np.ndarray, labels: np.ndarray) -> int | None:
    """Return the class that is predicted for every row although the labels differ, if there is one."""
    return int(predictions[0]) if np.ptp(predictions) == 0 and np.ptp(labels) > 0 else None
