"""From a user's labelled tables, and from rows of the target, to entries of the ledger."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from datasets import Dataset
from PIL import Image

from hf_divbias.data.columns import named, read_categories
from hf_divbias.data.files import Data, FileReader
from hf_divbias.data.formats import EncodingError
from hf_divbias.data.images import Stored, encoded, image_file
from hf_divbias.data.label_tables import input_names, row_name, row_names
from hf_divbias.data.labels import match_labels
from hf_divbias.data.layout import ASKED, LABELLED, ROLES, Layout
from hf_divbias.data.new_classes import offering_new_classes, with_classes
from hf_divbias.data.rows import row_key, stored_rows
from hf_divbias.data.selection_files import Origin, origins_of
from hf_divbias.data.sheets import Inputs, Question, SheetMatcher
from hf_divbias.data.spelling import cell_text, column_key, value_key
from hf_divbias.data.table import Table, cells_of
from hf_divbias.errors import UserError, first_line
from hf_divbias.labelling.classes import classes_in_use
from hf_divbias.labelling.conflicts import Answer, list_corrections, refuse_conflicts, without_conflicts
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.ledger import Entry, Event
from hf_divbias.storage.target import Target

logger = logging.getLogger(__name__)


def entry_for(folder: RunFolder, inputs: Sequence[str | Stored], **fields: Any) -> Entry:
    """Return an entry with a row's inputs. An image that lies in no file is given one in the run's folder."""
    paths = (value if isinstance(value, str) else image_file(value, folder.images) for value in inputs)
    return Entry(inputs=[path if isinstance(path, str) else folder.relative(path) for path in paths], **fields)


def target_entry(folder: RunFolder, target: Target, index: int, **fields: Any) -> Entry:
    """Return an entry about a row that was picked from a target."""
    known = {"row": target.index.ids[index], "group": target.index.groups[index]}
    origin = {"asked": True, "target": target.index.name, "asked_row": target.index.numbers[index]}
    return entry_for(folder, target.inputs([index])[0], **known, **origin, **fields)


def inputs_of(folder: RunFolder, inputs: Sequence[str], modality: str) -> list[str | Stored]:
    """Return the inputs of an entry or a question as a data set holds them."""
    paths = ({"bytes": None, "path": str(folder.path.absolute() / one)} for one in inputs)
    return [*(paths if modality == "image" else inputs)]


def answers_among(rows: Dataset, layout: Layout, origins: Sequence[Origin], ignore_case: bool) -> list[Answer]:
    """Return an answer for each of some checked rows, whose labels are a `ClassLabel`."""
    label, column = layout.columns["label"], layout.columns.get("group")
    groups = read_categories(rows, column) if column and column in rows.column_names else None
    names, answers = rows.features[label].int2str(list(rows[label])), []
    for index, inputs in enumerate(stored_rows(rows, layout.inputs, range(len(rows)))):
        group = groups.names[groups.codes[index]] if groups and groups.codes[index] >= 0 else None
        entry = _entry(Event.LABEL, origins[index], row=row_key(inputs, ignore_case), label=names[index], group=group)
        answers.append(Answer(entry, inputs, origins[index].where))
    return answers


def entries_of(folder: RunFolder, answers: Iterable[Answer]) -> list[Entry]:
    """Return answers as the ledger holds them."""
    return [
        entry_for(folder, one.inputs, **one.entry.model_dump(exclude={"inputs"})) if one.inputs else one.entry
        for one in answers
    ]


@dataclass
class AnswerReader:
    """Reads labelled tables for one run. Sheets that `ask` wrote are matched to their questions by `asked_row`.

    Attributes:
        reader: It knows the run's columns and classes.
        target: Returns the run's own target, or raises a `UserError` if it has none.
        ignore_case: Whether the run's row ids ignore letter case.
        new_classes: Names that labels may have beside the run's classes.
        added: Those of them that neither the model nor the ledger has, each once.
    """

    folder: RunFolder
    reader: FileReader
    layout: Layout
    target: Callable[[], Target]
    ignore_case: bool
    new_classes: Sequence[str] = ()
    added: list[str] = field(init=False)

    def __post_init__(self) -> None:
        answers, rules = self.folder.ledger.read(), self.reader.label_rules
        known = with_classes(classes_in_use(self.reader.classes or (), answers), answers.new_classes, rules)
        self.reader = replace(self.reader, classes=(classes := with_classes(known, self.new_classes, rules)))
        self.added = classes[len(known) :]

    def read(self, *tables: Data, forget: bool = False) -> tuple[list[Entry], int]:
        """Return entries for the labelled rows and the rejected ones, and the number of rows that give no label.

        Tables that give a row different labels are refused. A label that replaces one in the ledger is listed.

        Args:
            forget: Whether the ledger's labels are about to be dropped.
        """
        stored = self.folder.ledger.read().labels
        read = [self._read(table, stored) for table in tables]
        answers = [answer for own, _ in read for answer in own]
        if not self.reader.skip_bad_rows:
            refuse_conflicts(answers)
        answers, stored = without_conflicts(answers), {} if forget else stored
        list_corrections(answers, stored)
        new = (answer for answer in answers if not (answer.returned and _is_stored(answer.entry, stored)))
        return entries_of(self.folder, new), sum(count for _, count in read)

    def refuse_to_overwrite(self, path: Path) -> None:
        """Refuse to write over a file, unless it can be shown to hold no answers that the ledger lacks."""
        if self._own and path.resolve() == Path(self._own.index.name).resolve():
            raise UserError(f"{path} is the run's target file, so it is not replaced. Name another --output_file.")
        if len(path.read_bytes().strip().splitlines()) < 2 and path.suffix.lower() in (".csv", ".tsv"):
            return  # A header at most.
        try:
            count = self._untaken_answers(path)
        except UserError as error:
            problem = f"may hold answers, but cannot be checked ({first_line(error)})"
        else:
            if not count:
                return
            problem = f"holds {count:,} labels that the run has not taken in"
        raise UserError(
            f"{path} {problem}, so it is not replaced. Give it to select first, name another --output_file, or delete "
            "it yourself."
        )

    def _read(self, data: Data, stored: Mapping[int, Entry]) -> tuple[list[Answer], int]:
        table = self._open(data)
        table, questions = self._matcher.restore(table) if ASKED in table.columns else (table, [])
        table, returned = self._returned(table, stored) if LABELLED in table.columns and not questions else (table, {})
        try:
            with offering_new_classes(self.reader, table, self.added):
                read = self.reader.read(table, "some", split="selection")
        except UserError as error:
            if not questions and {"number", "label"} <= table.columns.keys():
                error.add_note(f"If ask wrote this file, it needs its column {ASKED}, or else its texts unchanged.")
            raise
        origins, layout = origins_of(read.table, bool(questions)), self.reader.layout or self.layout
        labels = answers_among(read.rows, layout, [origins[index] for index in read.kept], self.ignore_case)
        answers = dict(zip(read.kept, labels, strict=True))
        for index, (reason, inputs) in read.rejected.items():
            row = row_key(inputs, self.ignore_case) if inputs else None
            entry = _entry(Event.SKIP, origins[index], row=row, reason=reason)
            answers[index] = Answer(entry, [one for one in inputs if isinstance(one, str)], origins[index].where)
        for index, answer in answers.items():
            if questions and (question := questions[index]):
                answer.entry.target, answer.entry.asked_row = question.target, question.asked_row
            elif earlier := returned.get(read.table.numbers[index]):
                answers[index] = self._about(earlier, answer)
        if repeats := len(labels) - len({answers[index].entry.row for index in read.kept}):
            logger.warning(
                f"{table.path}: {repeats:,} of {len(labels):,} labelled rows repeat another, and count once."
            )
        marked = [replace(answer, returned=LABELLED in table.columns) for answer in answers.values()]
        return marked, len(read.table) - len(read.kept)

    def _returned(self, table: Table, stored: Mapping[int, Entry]) -> tuple[Table, dict[int, Entry]]:
        """Find, by their numbers, the rows of a table of labels that the run has, whatever became of their inputs.

        Those inputs may be cut, gone, or never have been stored, so the table is returned with stand-ins for them.
        """
        by_name = {row_name(row): entry for row, entry in stored.items()}
        entries = [by_name.get(name) for name in row_names(table)]
        cells = {row: self._cells(entry) for row, entry in stored.items()}
        names = [named(name, list(table.columns)) or name for name in input_names(self.layout)]
        layout = Layout(dict(zip(ROLES[2:] if self.layout.modality == "image" else ROLES, names, strict=False)))
        matcher = SheetMatcher([Question(0, own) for own in cells.values()], layout)
        fits = matcher.is_about(table, [cells[entry.row or 0] if entry else None for entry in entries])
        found = {
            number: entry for number, entry, fit in zip(table.numbers, entries, fits, strict=True) if entry and fit
        }
        stand_in = encoded(Image.new("L", (1, 1))) if self.layout.modality == "image" else "stored"
        columns = dict(table.columns)
        for name in names if found else ():
            own = table.columns.get(name, [None] * len(table))
            columns[name] = [stand_in if fit else cell for cell, fit in zip(own, fits, strict=True)]
        return replace(table, columns=columns), found

    def _about(self, earlier: Entry, answer: Answer) -> Answer:
        """Return an answer as one for the row of an earlier entry."""
        kept = earlier.model_dump(include={"row", "asked", "target", "asked_row"})
        entry = answer.entry.model_copy(update=kept | {"group": answer.entry.group or earlier.group})
        return Answer(entry, inputs_of(self.folder, earlier.inputs or (), self.layout.modality), answer.where)

    def _cells(self, entry: Entry) -> Inputs:
        inputs = inputs_of(self.folder, entry.inputs or (), self.layout.modality)
        return tuple(value if isinstance(value, str) else value["path"] for value in inputs)

    def _open(self, data: Data) -> Table:
        """A sheet's texts are not needed, so its encoding is not either, as long as its labels can be read."""
        try:
            return self.reader.open(data, name="answers")
        except EncodingError:
            table = replace(self.reader, decoding_errors="replace").open(data)
            if ASKED not in table.columns or "\ufffd" in "".join(_labels(table)):
                raise
            return table

    def _untaken_answers(self, path: Path) -> int:
        """Count the filled label cells that the ledger lacks, and the names of classes in columns that were added."""
        table, classes = self._open(path), self.reader.classes or ()
        labels = _labels(table)
        if ASKED not in table.columns:
            return sum(map(bool, labels)) + _class_names_in(table, classes, {"label"})
        if not labels or not self._matcher.is_intact(table):
            raise UserError("its columns or texts are not those that ask wrote")
        answers = self.folder.ledger.read()
        stored = {(row, entry.label) for row, entry in answers.labels.items()}
        listed = "\n".join(answers.rejected)
        labels = ["" if f"{table.where(n)}: the label {text!r}" in listed else text for n, text in enumerate(labels)]
        names = {text: classes[index] for text, index in match_labels(labels, classes).items() if index >= 0}
        inputs = (inputs_of(self.folder, q.inputs, self.layout.modality) for q in self._matcher.match(table) if q)
        rows = (row_key(own, self.ignore_case) for own in inputs)
        untaken = [
            text for row, text in zip(rows, labels, strict=True) if text and (row, names.get(text)) not in stored
        ]
        written = [
            "label",
            "number",
            "asked_number",
            ASKED,
            *self.layout.inputs,
            *(self._own.frame if self._own else ()),
        ]
        return len(untaken) + _class_names_in(table, classes, set(map(column_key, written)))

    @cached_property
    def _own(self) -> Target | None:
        with suppress(UserError):
            return self.target()
        return None

    @cached_property
    def _matcher(self) -> SheetMatcher:
        questions = self._own.questions() if self._own else []
        for entry in self.folder.ledger.read().questions:
            questions.append(Question(entry.asked_row or 0, self._cells(entry), entry.target, entry.number))
        return SheetMatcher(questions, self.layout)


def _entry(event: Event, origin: Origin, **fields: Any) -> Entry:
    return Entry(event=event, source=origin.source, asked=origin.asked or None, **fields)


def _is_stored(entry: Entry, stored: Mapping[int, Entry]) -> bool:
    earlier = stored.get(entry.row or 0)
    return earlier is not None and (earlier.label, earlier.group) == (entry.label, entry.group)


def _labels(table: Table) -> list[str]:
    return list(map(cell_text, table.columns.get(named("label", list(table.columns)) or "", ())))


def _class_names_in(table: Table, classes: Sequence[str], passed_over: set[str]) -> int:
    names = set(map(value_key, classes))
    columns = (cells_of(cells) for name, cells in table.original.items() if column_key(name) not in passed_over)
    return sum(value_key(cell_text(cell)) in names for cells in columns for cell in cells)
