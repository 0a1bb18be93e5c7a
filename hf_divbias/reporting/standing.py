"""A model's score beside the control's: the figures of a verdict, all taken from results.json."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from hf_divbias.data.roles import Role
from hf_divbias.metrics.functions import LEVEL, gain_interval
from hf_divbias.metrics.scores import METRICS, Scores, SplitScores
from hf_divbias.selection.rules import Choice


class Outcome(StrEnum):
    """How a model compares with the control."""

    BETTER = "better"  # The gain's interval lies above 0.
    WORSE = "worse"  # It lies below 0.
    UNCLEAR = "unclear"
    UNCHANGED = "unchanged"
    UNKNOWN = "unknown"  # There is no control, or there are no rows to tell by.


@dataclass(frozen=True)
class Figure:
    """A score or a gain as a fraction, with its interval if that is known.

    Attributes:
        is_gain: Whether it is written with a sign, in points.
        decimals: Those that it is written with.
    """

    value: float
    low: float | None = None
    high: float | None = None
    level: float = LEVEL
    is_gain: bool = False
    decimals: int = 1

    @property
    def number(self) -> str:
        """Such as `61.5` or `+9.0`."""
        return self._written(self.value)

    @property
    def text(self) -> str:
        """Such as `61.5%` or `+9.0 points`."""
        return self.number + (" points" if self.is_gain else "%")

    @property
    def limits(self) -> str:
        """Such as `55.0 to 68.2`, or nothing."""
        known = self.low is not None and self.high is not None and self.low < self.high
        return f"{self._written(self.low or 0)} to {self._written(self.high or 0)}" if known else ""

    @property
    def interval(self) -> str:
        """Such as `90% interval 55.0 to 68.2`, or nothing."""
        return self.limits and f"{self.level:.0%} interval {self.limits}"

    def __str__(self) -> str:
        return self.text + (self.interval and f" ({self.interval})")

    def _written(self, fraction: float) -> str:
        if not self.is_gain:
            return f"{100 * fraction:.{self.decimals}f}"
        # Which side of 0 a gain lies on decides the headline, so rounding must not hide it.
        decimals = next((n for n in range(self.decimals, 4) if round(100 * fraction, n)), self.decimals)
        return f"{100 * fraction:+.{decimals}f}" if fraction else "0"


@dataclass(frozen=True)
class Standing:
    """One metric before and after a repair, on one set of rows.

    Attributes:
        metric: Its name, as it stands in a sentence.
        split: The labelled split that it was measured on, or None if it is estimated from the labels.
        rows: That split's rows, or the labels.
        before: The control's score.
        guessing: The score of always answering the commonest class, if the rows have several.
        recalls: By class. Those that the rows lack are left out.
    """

    metric: str
    split: str | None
    rows: int
    before: Figure | None
    after: Figure
    gain: Figure | None
    guessing: Figure | None
    recalls: dict[str, Figure]

    @classmethod
    def measured(cls, split: str, scores: SplitScores, metric: str) -> Self:
        """Take the scores of a labelled split."""
        recalls = {name: Figure(own.recall) for name, own in scores.classes.items() if own.rows}
        guessing = Figure(scores.majority_baseline(metric)) if len(recalls) > 1 else None
        before = _score(scores.control, metric) if scores.control else None
        after, gain = _score(scores, metric), _gain(scores, metric)
        return cls(METRICS[metric], split, scores.rows, before, after, gain, guessing, recalls)

    @classmethod
    def estimated(cls, choice: Choice | None, metric: str, classes: list[str]) -> Self | None:
        """Take the estimate of a choice, if it has one."""
        if choice is None or (found := choice.estimate) is None:
            return None
        before = None if found.control is None else Figure(found.control, decimals=0)
        after, own = Figure(found.value, found.low, found.high, decimals=0), choice.gain
        gain = Figure(own.value, own.low, own.high, is_gain=True, decimals=0) if own else None
        known = {name: recall for name, recall in zip(classes, found.recalls, strict=True) if recall is not None}
        recalls = {name: Figure(recall, decimals=0) for name, recall in known.items()}
        return cls(
            METRICS[metric], None, choice.current, before, after, gain, Figure(found.baseline, decimals=0), recalls
        )

    @property
    def outcome(self) -> Outcome:
        """What the gain's interval says."""
        if self.gain is None or self.gain.low is None or self.gain.high is None:
            return Outcome.UNKNOWN
        if self.gain.low == self.gain.high == 0:
            return Outcome.UNCHANGED
        return Outcome.BETTER if self.gain.low > 0 else Outcome.WORSE if self.gain.high < 0 else Outcome.UNCLEAR

    @property
    def beats_guessing(self) -> bool:
        """Whether the whole interval of the model's score lies above `guessing`."""
        least = self.after.value if self.after.low is None else self.after.low
        return self.guessing is None or least > self.guessing.value + 1e-9

    @property
    def where(self) -> str:
        """The rows, as they stand after "on"."""
        if self.split is None:
            return "the target rows"
        usual = {Role.TEST: "test", Role.VALIDATION: "validation", Role.TRAIN: "training"}
        return next((f"the {name} rows" for role, name in usual.items() if role == self.split), self.split)

    @property
    def title(self) -> str:
        """The rows, as a table names them."""
        return self.split or "target, estimated"

    @property
    def basis(self) -> str:
        """A line that says what the figures are and where they come from."""
        where = f"{self.rows:,} test rows" if self.split == Role.TEST else f"{self.rows:,} rows of {self.split}"
        where = f"the target rows, estimated from {self.rows:,} labels" if self.split is None else where
        return f"{self.metric[0].upper()}{self.metric[1:]} on {where}"

    def __str__(self) -> str:
        if self.before is None or self.outcome == Outcome.UNCHANGED:
            return f"{self.basis}: {self.after}."
        gain = f" The difference is {self.gain}." if self.gain else ""
        return f"{self.basis}: {self.before.text} before, and {self.after} after.{gain}"


def _score(scores: Scores, metric: str) -> Figure:
    return Figure(scores.value(metric), *scores.intervals.get(metric, (None, None)))


def _gain(scores: SplitScores, metric: str) -> Figure | None:
    if scores.control is None or (found := scores.against_control) is None:
        return None
    value = found.gains.get(metric, scores.value(metric) - scores.control.value(metric))
    if metric in found.gain_intervals:
        return Figure(value, *found.gain_intervals[metric], found.level, is_gain=True)
    low, high = gain_interval(found.gained, found.lost, scores.rows) if metric == "accuracy" else (None, None)
    return Figure(value, low, high, is_gain=True)
