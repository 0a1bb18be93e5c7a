"""What an audit finds: the contents of `audit.json`."""

from typing import Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from hf_divbias.disk import Record

Status = Literal["shown", "suspected", "holds", "unused"]
Verdict = Literal["fails", "holds", "unknown"]
Sign = Literal["overall", "group", "within_classes", "confidence"]

TRAINING_ROWS = "the training rows"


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
        number: From 1, within its audit. `ignore_findings` takes it.
        cue: The words themselves, or else a description.
        column: Of a pair of texts, the one that holds the cue.
        class_name: Stored as `class`.
    """

    number: int = 0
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
        definition: What a repair rebuilds the cue from.
        matters: Whether it should, if the user has said so on the labelling page.
    """

    strength: float
    tie: Correlation
    effect: Effect
    in_use: dict[str, InUse]
    examples: list[Example]
    definition: dict[str, Any] = Field(default_factory=dict)
    matters: bool | None = None

    @property
    def words(self) -> list[str]:
        """What to strike from a text to remove the cue, if it is made of words."""
        return [self.cue] if self.kind == "words" else self.definition.get("words", [])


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
    """Whether some rows differ from the reference rows.

    Attributes:
        auc: How well a linear classifier tells the two apart. 0.5 is a guess.
        examples: The rows that are least like the reference.
        signs: What differs: the rows `overall`, a `group` of them, those `within_classes`, or a model's `confidence`.
        shared_rows: How many are reference rows themselves, if that is known.
        compared: If a run's features served, the number of distinct reference rows and of new rows in the test.
    """

    detected: bool
    auc: float
    p_value: float
    examples: list[Example]
    signs: list[Sign] = Field(default_factory=list)
    shared_rows: int = 0
    compared: tuple[int, int] | None = None


class Group(Record):
    """Target rows that are like each other, and unlike the rows of any class.

    Attributes:
        rows: The indices in the user's table, from 0, of those among the rows that were compared.
        share: Of the target rows.
        words: Those that set its texts apart from the other target rows.
        answer: The class that the model gives most of them.
        examples: The most typical.
    """

    rows: list[int]
    share: float
    words: list[str]
    answer: str
    examples: list[Example]


class NextStep(Record):
    """Something to do, with a shell command or, for rows from memory, a line of Python."""

    text: str
    line: str | None = None


class Shift(Record):
    """Whether there is a distribution shift: a split differs from the reference, or a correlation fails in it.

    Attributes:
        tested: False if there were no such rows, or too few.
        reference: The rows that the splits were compared with, in words. None if there were none.
    """

    detected: bool
    tested: bool
    splits: dict[str, Difference]
    reference: str | None = TRAINING_ROWS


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
        cues_from: The split in which cues were looked for, if any. Except in `train`, the model's answers stood in for
            the labels.
        groups: Of a run's new rows, the largest first.
        notes: What was not checked and why, and other limits of the result.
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
    cues_from: str | None = "train"
    groups: list[Group] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    next_steps: list[NextStep] = Field(default_factory=list)

    @model_validator(mode="after")
    def _number_findings(self) -> Self:
        for number, found in enumerate((*self.shortcuts, *self.cleared), 1):
            found.number = found.number or number
        return self

    @classmethod
    def without_cues(cls, rows: dict[str, int], seed: int, *notes: str) -> Self:
        """Return an audit that has looked for nothing."""
        return cls(
            format_version=1,
            shift=Shift(detected=False, tested=False, splits={}, reference=None),
            shortcuts=[],
            cleared=[],
            kinds=[],
            cues_tried=0,
            cues_unprobed=0,
            rows=rows,
            model_rows=0,
            seed=seed,
            cues_from=None,
            notes=list(notes),
        )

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
