"""Every head's scores on one split, in the form that results.json holds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from hf_divbias.data.columns import Categories
from hf_divbias.diagnostics import metrics
from hf_divbias.storage import Record


class GroupScore(Record):
    """One group's size and accuracy."""

    rows: int
    accuracy: float


class Scores(Record):
    """One classifier on one split, in fractions."""

    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    worst_group_accuracy: float
    groups: dict[str, GroupScore]


class HeadScores(Record):
    """Accuracies in a pool. The mean, the ensemble and the oracle cover the diverse heads alone."""

    each: dict[str, float]
    control: float
    mean: float
    ensemble: float
    oracle: float
    selected_head: str
    selected_on: str | None


class Comparison(Record):
    """The rows that only the selected head has right, and those that only the control has."""

    gained: int
    lost: int


class SplitScores(Scores):
    """The scores of the head that is selected for a split. Those that compare it with others need a pool."""

    rows: int
    environments: dict[str, GroupScore] = {}
    control: Scores | None = None
    against_control: Comparison | None = None
    heads: HeadScores | None = None
    left_out: int = 0
    sampled_from: int | None = None
    disputed: bool = False
    rows_seen_in_selection: int = 0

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


def score_heads(
    predictions: Predictions, labels: np.ndarray, ids: Sequence[str], head: str, on: str | None
) -> HeadScores:
    """Score every head, given the one that is selected and the split that chose it."""
    each = [metrics.accuracy(own, labels) for own in predictions.heads]
    return HeadScores(
        each=dict(zip(ids, each, strict=True)),
        control=each[0],
        mean=float(np.mean(each[predictions.diverse])),
        ensemble=metrics.accuracy(predictions.ensemble, labels),
        oracle=max(each[predictions.diverse]),
        selected_head=head,
        selected_on=on,
    )


def against_control(predictions: np.ndarray, control: np.ndarray, labels: np.ndarray) -> Comparison:
    """Compare a head with the control, row by row."""
    own, other = predictions == labels, control == labels
    return Comparison(gained=(own & ~other).sum(), lost=(other & ~own).sum())


def agreement_with_control(predictions: Predictions, ids: Sequence[str]) -> dict[str, float]:
    """Return the share of rows on which each head says what the control says. It needs no labels."""
    return {
        name: metrics.accuracy(head, predictions.heads[0]) for name, head in zip(ids, predictions.heads, strict=True)
    }


def only_class(predictions: np.ndarray, labels: np.ndarray) -> int | None:
    """Return the class that is predicted for every row although the labels differ, if there is one."""
    return int(predictions[0]) if np.ptp(predictions) == 0 and np.ptp(labels) > 0 else None
