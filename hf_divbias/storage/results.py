"""What results.json holds, with its one reader and its one writer."""

import json
from pathlib import Path
from typing import Any, Self

from hf_divbias.auditing.records import BriefFinding, Summary
from hf_divbias.auditing.survey import Survey
from hf_divbias.data.roles import Role
from hf_divbias.disk import Record, write_text
from hf_divbias.heads.kind import Provenance
from hf_divbias.heads.pool import KINDS, get_kind
from hf_divbias.metrics.scores import SplitScores
from hf_divbias.selection.choose import Selecting
from hf_divbias.selection.rules import Choice, main_selection
from hf_divbias.training.methods import get_method

FORMAT_VERSION = 4


class RunFacts(Record):
    """What every card of a run says. The fields are those of `CardFacts`."""

    settings: dict[str, Any]
    dataset: str | None
    sources: list[str]
    command: str
    pair: bool
    shows_groups: bool = False


class TargetScores(Record):
    """The unlabelled rows of the current target.

    Attributes:
        number: Its place among the run's targets, from 1.
        adapted_to: The number of the target that the model was last adapted to, if there is one.
    """

    rows: int
    agreement_with_control: dict[str, float]
    shifted: bool | None = None
    name: str | None = None
    number: int = 1
    adapted_to: int | None = None


class Results(Record):
    """A run's scores, and how it came to them. docs/runs.md describes each field."""

    format_version: int
    version: str
    method: str
    seed: int
    processes: int
    steps: int
    classes: list[str]
    new_classes: list[str] = []
    model_version: int | None = None
    unused_labels: int = 0
    data: Survey
    candidates: dict[str, Provenance]
    fitted_on: str | None = None
    selecting: Selecting | None = None
    selections: dict[str, str]
    choices: dict[str, Choice]
    splits: dict[str, SplitScores]
    unscored: dict[str, int] = {}
    rows_extracted: int
    seconds: dict[str, float]
    card: RunFacts
    history: list[dict[str, Any]]
    target: TargetScores | None = None
    audit: Summary | None = None
    inferred_environments: dict[str, list[int]] = {}
    inferred_cue: BriefFinding | None = None
    inference_problem: str | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Open the file that `write` wrote."""
        return cls(**json.loads(path.read_bytes()))

    def write(self, path: Path) -> None:
        """Write whole or not at all."""
        write_text(path, json.dumps(self.stored(), indent=1) + "\n")

    @property
    def pooled(self) -> bool:
        """Whether the run keeps a pool of heads, which labels can adapt or choose from."""
        return self.selecting is not None

    @property
    def controlled(self) -> bool:
        """Whether the scores stand beside those of a plain control."""
        return any(scores.control for scores in self.splits.values())

    @property
    def trained_classes(self) -> list[str]:
        """The classes of the training rows. The new ones follow them in `classes`."""
        return self.classes[: len(self.classes) - len(self.new_classes)]

    @property
    def has_later_target(self) -> bool:
        """Whether the current target is another than the one that the run began with."""
        return self.target is not None and self.target.number > 1

    @property
    def metric(self) -> str:
        """What the head is chosen for, and the verdict goes by."""
        return self.selecting.metric if self.selecting else "balanced_accuracy"

    @property
    def choice(self) -> Choice | None:
        """How the head in `model/` was chosen, if it was."""
        return self.choices.get(main_selection(self.selections) or "")

    @property
    def has_own_control(self) -> bool:
        """Whether the control is a classifier that the user gave."""
        return bool(next(iter(self.candidates.values())).details.get("own"))

    @property
    def start(self) -> str | None:
        """`model` or `names` if the run had no training rows. Target rows with the control's answers stand in."""
        return next(iter(self.candidates.values())).details.get("start")

    @property
    def head(self) -> str:
        """The id of the head in `model/`."""
        main = main_selection(self.selections)
        return self.selections[main] if main else next(iter(self.candidates))

    @property
    def tests(self) -> dict[str, SplitScores]:
        """The scores on the test splits."""
        return {name: scores for name, scores in self.splits.items() if Role.TEST.has(name)}

    @property
    def fair_splits(self) -> dict[str, SplitScores]:
        """The scores on all but the selection splits, which flatter the head that they chose."""
        return {name: scores for name, scores in self.splits.items() if not Role.SELECTION.has(name)}

    def describe(self, head: str) -> str:
        """Say how a head, or a method's one model, was made."""
        own = self.candidates[head]
        if "description" in own.details:
            return own.details["description"]
        return get_kind(own.kind).describe(own) if own.kind in KINDS else get_method(own.kind).summary
