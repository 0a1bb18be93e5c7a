"""The ledger: every question and answer of a run, in a file that is only ever appended to."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path

from pydantic import Field, ValidationError

from hf_divbias.disk import Record, lock
from hf_divbias.errors import UserError


class Event(StrEnum):
    """What an entry of the ledger records."""

    QUESTION = "question"  # `ask` put the row on a sheet.
    LABEL = "label"
    SKIP = "skip"  # The row is not to be asked again. A label that it has still counts.
    UNDO = "undo"  # Takes one earlier label or skip back.
    FORGET = "forget"  # No earlier label or skip counts.
    CLASS = "class"  # Adds the class `label`. The model has it from the next fit on.
    TARGET = "target"  # The rows of `source` are the current target from here on.


class Entry(Record):
    """One line of the ledger.

    Attributes:
        source: Who gave it: `page`, the path of a file, or a name such as `<answers>` for rows in memory.
        row: The row's id, which `data.rows.row_key` computes from its inputs.
        inputs: Its one or two texts, or the path of its image. Labels from before the ledger have none.
        label: The name of a class.
        group: The row's value in the group column.
        asked: Whether the run picked the row for labelling. Such rows are no random sample.
        target, asked_row: The target that it was picked from, and its number there.
        number: A question's number on its sheet.
        reason: Why a skipped row could not be used.
        undoes: The `time` of the entry that is taken back.
    """

    event: Event
    source: str
    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="microseconds"))
    row: int | None = None
    inputs: list[str] | None = None
    label: str | None = None
    group: str | None = None
    asked: bool | None = None
    target: str | None = None
    asked_row: int | None = None
    number: int | None = None
    reason: str | None = None
    undoes: str | None = None


@dataclass
class Answers:
    """What the ledger's entries add up to.

    Attributes:
        history: For each row id, its labels and skips that were neither undone nor forgotten, oldest first.
        questions: All rows that were put on sheets, oldest first.
        reasons: That of every row that was ever rejected.
        new_classes: Those that were added to the training rows' classes, oldest first.
        labelled_under: For each labelled row, the number of the target that was current at its first label.
        targets: The entries that made a target the current one, oldest first. The run's first target has none.
    """

    history: dict[int | None, list[Entry]] = field(default_factory=dict)
    questions: list[Entry] = field(default_factory=list)
    reasons: set[str | None] = field(default_factory=set)
    new_classes: list[str] = field(default_factory=list)
    labelled_under: dict[int | None, int] = field(default_factory=dict)
    targets: list[Entry] = field(default_factory=list)

    def apply(self, entries: Iterable[Entry]) -> "Answers":
        """Take in further entries, and return self."""
        for entry in entries:
            if entry.event == Event.QUESTION:
                self.questions.append(entry)
            elif entry.event == Event.CLASS:
                self.new_classes = list(dict.fromkeys([*self.new_classes, str(entry.label)]))
            elif entry.event == Event.TARGET:
                self.targets.append(entry)
            elif entry.event == Event.FORGET:
                self.history.clear()
            else:
                self.reasons.add(entry.reason)
                earlier = self.history.pop(entry.row, [])
                own = [e for e in earlier if e.time != entry.undoes] if entry.event == Event.UNDO else [*earlier, entry]
                if entry.event == Event.LABEL and not any(e.event == Event.LABEL for e in earlier):
                    self.labelled_under[entry.row] = self.target_number
                if own:
                    self.history[entry.row] = own
        return self

    @property
    def target_number(self) -> int:
        """That of the current target, counted from 1."""
        return len(self.targets) + 1

    @property
    def labels(self) -> dict[int, Entry]:
        """The latest label of each row that has one, by the row's id."""
        entries = (entry for own in self.history.values() for entry in own)
        return {entry.row: entry for entry in entries if entry.event == Event.LABEL and entry.row is not None}

    @property
    def answered(self) -> list[int]:
        """The ids of the rows that are labelled or skipped."""
        return [row for row in self.history if row is not None]

    @property
    def rejected(self) -> list[str]:
        """For each row that could not be used and was not answered since, where it stood and why."""
        unnamed = self.history.get(None, [])
        latest = [own[-1] for row, own in self.history.items() if row is not None]
        return list(dict.fromkeys(entry.reason for entry in (*latest, *unnamed) if entry.reason))


class Ledger:
    """A JSON Lines file of entries. Any number of processes may append to it, and any of them may be killed."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def entries(self) -> list[Entry]:
        """Return all entries, oldest first. A last line that a kill cut short is none."""
        lines = self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []
        return [self._parse(line, number) for number, line in enumerate(lines, 1) if line.strip()]

    def read(self) -> Answers:
        """Return the answers that count now."""
        return Answers().apply(self.entries())

    def append(self, entries: Iterable[Entry]) -> None:
        """Add entries, which are on disk when this returns."""
        text = "".join(entry.model_dump_json(exclude_none=True) + "\n" for entry in entries)
        with lock(self.path), self.path.open("a+b") as file:
            if file.tell() and (file.seek(-1, os.SEEK_END), file.read())[1] != b"\n":
                file.truncate(self.path.read_bytes().rfind(b"\n") + 1)
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())

    def take_in(self, other: "Ledger") -> None:
        """Append those entries of another ledger that this one lacks. After a kill, it can be called again."""
        known = {entry.model_dump_json() for entry in self.entries()}
        self.append(entry for entry in other.entries() if entry.model_dump_json() not in known)

    def _parse(self, line: bytes, number: int) -> Entry:
        try:
            return Entry.model_validate_json(line)
        except ValidationError as error:
            raise UserError(f"{self.path}, line {number}, is damaged. Mend or delete that line.") from error
