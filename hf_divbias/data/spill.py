"""Handle cells in unnamed columns: the overflow of a text that held the separator, or notes in the margin."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from hf_divbias.data.grid import filled
from hf_divbias.data.layout import ASKED, Layout
from hf_divbias.data.spelling import cell_text, value_key
from hf_divbias.data.table import Cells, Table, cells_of, is_unnamed
from hf_divbias.errors import UserError

logger = logging.getLogger(__name__)

UNNAMED_COLUMNS = ("join", "ignore")


def mend_overflow(table: Table, layout: Layout, choice: str | None) -> Table:
    """Rejoin texts that overflowed into unnamed columns, and give a fault to rows whose cells were shifted.

    Args:
        choice: One of `UNNAMED_COLUMNS`, for cells that follow a text and do not show what they are.
    """
    names = list(map(cell_text, table.original))
    if choice == "ignore" or not any(map(is_unnamed, names[1:])):
        return table
    table = replace(table, columns=dict(table.columns), faults=dict(table.faults))
    inputs = layout.inputs if layout.modality == "text" and ASKED not in names else ()
    texts = [names.index(name) for name in inputs if name in names]
    last = max(index for index, name in enumerate(names) if not is_unnamed(name) or name in table.columns or not index)
    if last in texts:
        _join(table, names[last], _unnamed_after(table, last), choice == "join")
    else:
        _mark_shifted(table, layout, last, texts)
    return table


def _unnamed_after(table: Table, index: int) -> dict[int, Cells]:
    """Return, for each row that has any, the cells that follow the last column with a name."""
    following = range(index + 1, table.original.shape[1])
    rows = zip(*(cells_of(table.original.iloc[:, later]) for later in following), strict=True)
    return {row: list(cells) for row, cells in enumerate(rows) if filled(cells)}


def _join(table: Table, column: str, rests: dict[int, Cells], told: bool) -> None:
    """Append the overflow to the texts. Unless `told` to, do so only where it starts with a space, as words do."""
    spaced = any(str(name).startswith(" ") for name in table.original)
    running = [row for row, cells in rests.items() if not spaced and str(cells[0]).startswith(" ")]
    headed = table.dialect.ragged or table.dialect.width == table.original.shape[1]
    if not rests or (not told and not running and headed and len(rests) > 0.9 * len(table)):
        return
    rows = _listed([table.numbers[row] for row in rests])
    if not told and len(running) < len(rests):
        raise UserError(
            f"{table.path}: in {rows}, cells with no column name follow {column!r}, so its text may run on into "
            "them. If it does, give --unnamed_columns join. If they are something else, give --unnamed_columns ignore."
        )
    texts = table.columns[column] = list(table.columns[column])
    for row, cells in rests.items():
        pieces = ["" if cell is None else str(cell) for cell in (texts[row], *cells)]
        while not pieces[-1].strip():
            pieces.pop()
        texts[row] = (table.dialect.separator or ",").join(pieces)
    logger.info(f"{table.path}: in {rows}, {column!r} runs on into columns with no name. The text is read whole.")


def _mark_shifted(table: Table, layout: Layout, last: int, texts: Sequence[int]) -> None:
    """Give a fault to rows that are longer than the header, or whose text overflows into a named column."""
    rests, width = _unnamed_after(table, last), None if table.dialect.ragged else table.dialect.width
    labels = [value_key(cell_text(cell)) for cell in table.columns.get(layout.columns.get("label", ""), [])]
    usual = {label for row, label in enumerate(labels) if row not in rests} - {""}
    following = [cells_of(table.original.iloc[:, index + 1]) for index in texts]
    spaced = any(str(name).startswith(" ") for name in table.original)
    for row, cells in rests.items():
        count = last + 1 + max(index for index, cell in enumerate(cells, 1) if filled([cell]))
        runs_on = not spaced and any(str(column[row]).startswith(" ") for column in following)
        displaced = bool(labels) and labels[row] not in usual and any(value_key(cell_text(c)) in usual for c in cells)
        if (width and count > width) or runs_on or displaced:
            fault = f"it has {count} cells and the header {last + 1}; put quotes around text with a separator"
            table.faults.setdefault(row, fault)


def _listed(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - 10:,} more" if len(numbers) > 10 else ""
    return f"row{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:10]))}{more}"
