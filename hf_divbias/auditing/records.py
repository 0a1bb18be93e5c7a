"""What an audit finds: the contents of `audit.json`."""

from typing import Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from hf_divbias.disk import Record

Status = Literal["shown", "suspected", "holds", "unused"]
Verdict = Literal["fails", "holds", "unknown"]


class Example(Record):
    """A row, or a changed copy of one.

    Attributes:
        row: Its index in the user's table, from 0.
        texts: An excerpt of each text, in pieces. Every second piece is the cue.
        picture: A small copy of the image, as a data URI.
    """

    split: str
    row: int
    label: str | None = None
    texts: list[list[str]] = Field(default_factory=list)
    picture: str | None = None


class Correlation(Record):
    """The correlation of a cue with a class in labelled rows. It is stored under the key `tie`.

    Attributes:
        strength: The correlation of the two, from -1 to 1.
        rows: How many have the cue.
        in_class: The share of the class's rows that have it.
        elsewhere: The share of the other rows that have it.
        p_value: In training, that of Fisher's exact test, times the number of cues tried.
    """

    strength: float
    rows: int
    in_class: float
    elsewhere: float
    p_value: float | None = None


class Contrast(Record):
    """One row without and with the cue, and the model's probability of the class for each."""

    without_cue: Example
    with_cue: Example
    probabilities: tuple[float, float]


class Effect(Record):
    """What the model does when the cue alone is changed.

    Attributes:
        change: The mean probability of the class with the cue, less that without it.
        interval: Its confidence interval.
        level: The confidence of that. Audits that do not store it used 95%.
        flipped: The share of the rows that get the class with the cue, and another one without it.
        p_value: That of Wilcoxon's signed-rank test, times the number of cues changed.
    """

    change: float
    interval: tuple[float, float]
    level: float = 0.95
    flipped: float
    rows: int
    p_value: float
    largest: Contrast


class InUse(Record):
    """Whether the correlation remains in the target or the test rows.

    Attributes:
        share: Of those rows, the share that has the cue.
        tie: Only where they have labels.
        p_value: Against the hypothesis that at least half of the correlation remains, times the number of such tests.
            None if these rows allow no test.
    """

    verdict: Verdict
    share: float
    tie: Correlation | None
    p_value: float | None


class Finding(Record, populate_by_name=True):
    """A cue that is correlated with a class in training, and its status.

    Attributes:
        cue: The words themselves, or else a description.
        column: Of a pair of texts, the one that holds the cue.
        class_name: Stored as `class`.
    """

    cue: str
    kind: str
    column: str | None
    class_name: str = Field(validation_alias="class")
    status: Status

    @model_serializer(mode="wrap")
    def _with_class(self, serialise: SerializerFunctionWrapHandler) -> dict[str, object]:
        return {"class" if key == "class_name" else key: value for key, value in serialise(self).items()}


class Shortcut(Finding):
    """A finding with its evidence.

    Attributes:
        strength: What findings are ranked by: the square of the correlation, times the effect's change.
        in_use: By split, `target` or `test`.
    """

    strength: float
    tie: Correlation
    effect: Effect
    in_use: dict[str, InUse]
    examples: list[Example]


class BriefFinding(Finding):
    """A finding with the two shares of its `Correlation` in training."""

    in_class: float | None = None
    elsewhere: float | None = None


class Summary(Record):
    """An audit without its tests and example rows. `shifted` is its `shift.detected`."""

    kinds: list[str]
    shortcuts: list[BriefFinding]
    shifted: bool = False


class Difference(Record):
    """How well a classifier tells some rows from the training rows. An `auc` of 0.5 is a guess."""

    detected: bool
    auc: float
    p_value: float
    examples: list[Example]


class Shift(Record):
    """Whether there is a distribution shift: a split differs from training, or a correlation fails in it.

    Attributes:
        tested: False if there were no such rows, or too few.
    """

    detected: bool
    tested: bool
    splits: dict[str, Difference]


class Audit(Record):
    """The findings on one model.

    Attributes:
        shortcuts: Those that are `shown`, then those that are `suspected`; each the strongest first.
        cleared: Cues whose correlation with a class `holds` in use, or that are `unused` by the model.
        kinds: The kinds of cue that were checked, in words.
        cues_tried: The number of pairs of a cue and a class.
        cues_unprobed: Cues that are correlated with a class, but too weakly to be among those changed.
        rows: How many were read of each split.
        model_rows: How many rows went through the model.
    """

    format_version: int
    shift: Shift
    shortcuts: list[Shortcut]
    cleared: list[Shortcut]
    kinds: list[str]
    cues_tried: int
    cues_unprobed: int
    rows: dict[str, int]
    model_rows: int
    seed: int

    @property
    def shown(self) -> list[Shortcut]:
        """The shortcuts whose correlation fails in use."""
        return [found for found in self.shortcuts if found.status == "shown"]

    @property
    def suspected(self) -> list[Shortcut]:
        """The cues that the model leans on, and that may as well be real evidence."""
        return [found for found in self.shortcuts if found.status == "suspected"]

    def summary(self) -> Summary:
        """Return what was checked and found, and no more."""
        brief = [
            BriefFinding(
                **{name: getattr(found, name) for name in Finding.model_fields},
                in_class=found.tie.in_class,
                elsewhere=found.tie.elsewhere,
            )
            for found in self.shortcuts
        ]
        return Summary(kinds=self.kinds, shortcuts=brief, shifted=self.shift.detected)
