"""Read the labelled rows that `train` adapts to, from one table or several."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import ClassLabel, Dataset, concatenate_datasets

from hf_divbias.data.columns import arrow_column
from hf_divbias.data.files import FileReader, FileRows
from hf_divbias.data.label_tables import were_asked
from hf_divbias.data.layout import ASKED
from hf_divbias.data.new_classes import offering_new_classes, with_classes
from hf_divbias.data.rows import stored_rows, subset
from hf_divbias.data.sheets import SheetMatcher, questions_among
from hf_divbias.data.table import Table


@dataclass(frozen=True)
class Origin:
    """Where a labelled row came from.

    Attributes:
        source: Its file, or a name such as `<selection>` for rows in memory.
        where: That, with the row's number.
        asked: Whether a run picked the row for labelling.
    """

    source: str
    where: str
    asked: bool = False


@dataclass(frozen=True)
class Selection:
    """The usable rows of all tables, one below the other.

    Attributes:
        rows: Their labels are a `ClassLabel` of the training classes, followed by any new ones.
        known: Those of them that have a training class. The others reach the model through the ledger alone.
        origins: One for each row.
        left_out: The number of rows that had no label or were skipped.
    """

    rows: Dataset
    known: Dataset
    origins: list[Origin]
    left_out: int


def origins_of(table: Table, from_sheet: bool) -> list[Origin]:
    """Return the origin of each row of a table, which may be a sheet of questions."""
    asked = were_asked(table)
    return [Origin(str(table.path), table.where(index), from_sheet or asked[index]) for index in range(len(table))]


def several(source: object) -> list[Any]:
    """Return the tables that the user gave for one split."""
    return list(source) if isinstance(source, list | tuple) else [source]


def read_selection(
    reader: FileReader, tables: Sequence[Table], target: FileRows | None, new_classes: Sequence[str] = ()
) -> Selection:
    """Read each table by its own columns. A sheet of questions is matched to the target's rows."""
    assert reader.layout is not None
    classes, label = list(reader.classes or ()), reader.layout.columns["label"]
    reader.classes = with_classes(classes, new_classes, reader.label_rules)
    parts, origins, left_out = [], [], 0
    for table in tables:
        if ASKED in table.columns and target:
            numbers = [target.table.numbers[index] for index in target.kept]
            questions = questions_among(numbers, stored_rows(target.rows, reader.layout.inputs, range(len(numbers))))
            table, _ = SheetMatcher(questions, reader.layout).restore(table)
        with offering_new_classes(reader, table, reader.classes[len(classes) :]):
            read = reader.read(table, "all")
        own = origins_of(read.table, ASKED in table.columns)
        parts.append(read.rows)
        origins += [own[index] for index in read.kept]
        left_out += len(read.table) - len(read.kept)
    rows, reader.classes = concatenate_datasets(parts), classes
    ids = arrow_column(rows, label).to_numpy()
    known = subset(rows.remove_columns(label), np.flatnonzero(ids < len(classes)))
    known = known.add_column(label, ids[ids < len(classes)], feature=ClassLabel(names=classes)) if len(known) else known
    return Selection(rows, known, origins, left_out)
