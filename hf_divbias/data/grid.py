"""Find the header and the rows in a grid of cells, as a sheet or a CSV file holds them."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_divbias.data.columns import find_column
from hf_divbias.data.spelling import cell_text, column_key, is_number
from hf_divbias.data.table import Dialect, Table
from hf_divbias.errors import UserError

logger = logging.getLogger(__name__)

HEAD_ROWS = 60  # The header is looked for among this many rows that are not empty.

_MOST_TITLE_ROWS = 8
_COMMENT = re.compile(r"# ")
_UNIT = re.compile(r"[-$€£%]|\(.{1,12}\)|\[.{1,12}\]|[A-Za-z]{1,3}")
_TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)

Row = Sequence[Any]
NumberedRow = tuple[int, Row]


@dataclass(frozen=True)
class Header:
    """What is known of a header before the file is read.

    Attributes:
        known: The keys of the column names to expect.
        names: The user's names for the columns of files that have no header.
    """

    known: Collection[str]
    names: Sequence[str] = ()

    def count(self, cells: Row) -> int:
        """Count the expected column names in a row."""
        return len({column_key(cell) for cell in cells if len(str(cell)) < 200}.intersection(self.known))

    def find(self, rows: Sequence[NumberedRow]) -> int:
        """Return the index of the row that names the columns: by the names in it, or else the first of full width."""
        counts, widths = [self.count(cells) for _, cells in rows], [filled(cells) for _, cells in rows]
        for index in sorted(range(len(rows)), key=lambda index: -counts[index]):
            if counts[index] and _below_titles(rows, index, counts, widths):
                return index
        usual = Counter(reversed(widths)).most_common(1)[0][0]
        index = next(index for index, width in enumerate(widths) if width >= usual)
        return index if index <= _MOST_TITLE_ROWS else 0

    def stands_in(self, cells: Row) -> bool:
        """Say whether a row is a header even though `names` are given, as in one of several files."""
        return self.count(cells) > 1 or {*map(column_key, cells)} <= {"", *map(column_key, self.names)}


def read_grid(path: Path, grid: Iterable[NumberedRow], header: Header) -> Table:
    """Find the header and take the rows below it. Cells beyond the header are kept in `Table.original`."""
    rows = [row for row in grid if filled(row[1])]
    if not rows:
        raise UserError(f"{path} is empty. Its first row must name the columns, as in: text,label")
    start = header.find(rows[:HEAD_ROWS])
    if header.names and not header.stands_in(rows[start][1]):
        names = _given_names(path, rows, header.names)
    else:
        if start:
            logger.info(f"{path}: the header is in row {rows[start][0]}. What stands above it is passed over.")
        names = list(rows[start][1])
        rows = _without_repeats(path, rows[start + 1 :], names)
    width = max([len(names), *(_extent(cells) for _, cells in rows if len(cells) > len(names))])
    columns = [[cells[index] if index < len(cells) else None for _, cells in rows] for index in range(width)]
    table = Table.from_cells(path, names + [""] * (width - len(names)), columns, header.known)
    table.numbers, table.dialect = [number for number, _ in rows], Dialect(width=len(names))
    if len(rows) > 2 and _holds_units(rows[0][1], rows[1][1]):
        table.faults[0] = "it looks like a row of units"
    if rows and width > 1 and _TOTAL.fullmatch(cell_text(rows[-1][1][0])):
        table.faults[len(rows) - 1] = "it looks like a row of totals"
    return table


def filled(cells: Row) -> int:
    """Count the cells that are not blank."""
    return sum(cell is not None and bool(str(cell).strip()) for cell in cells)


def _below_titles(rows: Sequence[NumberedRow], index: int, counts: Sequence[int], widths: Sequence[int]) -> bool:
    """Say whether the rows above this one are titles: comments, narrower rows, or set off by an empty row."""
    if not index:
        return True
    if index <= _MOST_TITLE_ROWS and all(_COMMENT.match(str(cells[0])) for _, cells in rows[:index]):
        return True
    above, below = max(widths[:index]), widths[index + 1 :]
    if above < widths[index] and (counts[index] > 1 or 2 * sum(width > above for width in below) > len(below)):
        return True
    if any(count and width >= widths[index] for count, width in zip(counts[:index], widths, strict=False)):
        return False
    gaps = [later for later in range(1, len(rows)) if rows[later][0] > rows[later - 1][0] + 1]
    if counts[index] > 1:
        return index == 1 or (index in gaps and index <= _MOST_TITLE_ROWS)
    return index in gaps and index <= min(_MOST_TITLE_ROWS, len(below)) and index + 1 not in gaps


def _holds_units(cells: Row, below: Row) -> bool:
    """Say whether a row holds only units, such as `kg`, above numbers."""
    pairs = [(cell_text(cell), cell_text(next_one)) for cell, next_one in zip(cells, below, strict=False)]
    marks = [bool(_UNIT.fullmatch(text)) and is_number(next_one) for text, next_one in pairs if text]
    return 0 < len(marks) < filled(below) and all(marks)


def _given_names(path: Path, rows: Sequence[NumberedRow], names: Sequence[str]) -> list[str]:
    """Return the names, without the label's for a file that is one column short."""
    head = [cells for _, cells in rows[:HEAD_ROWS]]
    width, extent = (Counter(map(measure, head)).most_common(1)[0][0] for measure in (len, _extent))
    if extent <= len(names) <= width:
        return list(names)
    if width == len(names) - 1 and (label := find_column("label", names)):
        return [name for name in names if name != label]
    raise UserError(f"{path} has {width} columns, but --column_names gives {len(names)}: {' '.join(names)}.")


def _without_repeats(path: Path, rows: Sequence[NumberedRow], names: Row) -> list[NumberedRow]:
    keys = _keys(names)
    repeats = {n for n, cells in rows if len(keys) > 1 and column_key(cells[0]) == keys[0] and _keys(cells) == keys}
    for number in sorted(repeats):
        logger.info(f"{path}: row {number} repeats the header, and is passed over.")
    return [row for row in rows if row[0] not in repeats]


def _extent(cells: Row) -> int:
    return max((index for index, cell in enumerate(cells, 1) if filled([cell])), default=0)


def _keys(cells: Row) -> list[str]:
    return list(map(column_key, cells[: _extent(cells)]))
