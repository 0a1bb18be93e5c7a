"""The table that `labels` writes, and how any command reads it back."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from hf_divbias.data.columns import find_texts, named
from hf_divbias.data.layout import LABELLED, ROLES, WAS_ASKED, Layout
from hf_divbias.data.rows import row_key
from hf_divbias.data.spelling import cell_text, column_key, value_key
from hf_divbias.data.table import Table
from hf_divbias.data.writing import unguarded
from hf_divbias.errors import UserError

NOTES = ("target", "source", "time")  # For people. They are not read, since a user's own columns may have these names.


def input_names(layout: Layout) -> tuple[str, ...]:
    """Return the run's names for its inputs if they are found with no flag, and else the usual ones."""
    if layout.modality == "image":
        return ("image",)
    with suppress(UserError):
        if find_texts(layout.inputs, None, None) == layout.inputs:
            return layout.inputs
    return ROLES[: len(layout.inputs)]


def row_name(row: int) -> str:
    """Return a row's id as a word, since a spreadsheet would round the number."""
    return f"row-{row % 2**64:016x}"


def row_names(table: Table) -> list[str]:
    """Return each row's `row_name`. It is empty in other tables, and in rows that were added by hand."""
    return [cell_text(cell).lower() for cell in table.columns.get(LABELLED, [None] * len(table))]


def were_asked(table: Table) -> list[bool]:
    """Say for each row whether the table records that a run picked it for labelling."""
    cells = table.columns.get(WAS_ASKED) if LABELLED in table.columns else None
    return [value_key(cell_text(cell)) in ("yes", "true", "1") for cell in cells or [None] * len(table)]


def as_written(table: Table) -> Table:
    """Return a table that `labels` wrote without its notes, and without the quotes before texts like formulas."""
    if not named(LABELLED, list(table.columns)):
        return table
    usual = {name: column_key(name) for name in table.columns if column_key(name) in (LABELLED, WAS_ASKED)}
    table = replace(table, columns={usual.get(name, name): cells for name, cells in table.columns.items()})
    names = row_names(table)
    notes = NOTES if 2 * sum(map(bool, names)) > len(table) else ()  # Or its rows were appended to the user's table.
    columns = {name: list(cells) for name, cells in table.columns.items() if column_key(name) not in notes}
    inputs: Sequence[str] = ()
    with suppress(UserError):
        inputs = find_texts(list(columns), None, None)
    for index, own in enumerate(names):
        row = {name: cells[index] for name, cells in columns.items() if own and isinstance(cells[index], str)}
        quoted = [name for name, text in row.items() if text.startswith("'")]
        texts = [cell_text(columns[name][index]) for name in inputs] if quoted else []
        intact = texts and own in (row_name(row_key(texts, ignore_case)) for ignore_case in (False, True))
        for name in (name for name in quoted if not (intact and name in inputs)):
            columns[name][index] = unguarded(row[name])
    return replace(table, columns=columns)
