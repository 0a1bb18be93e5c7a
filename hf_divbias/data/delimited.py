"""Read CSV and TSV, detecting the separator and whether quotation marks enclose cells."""

import csv
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from io import StringIO
from itertools import islice
from pathlib import Path

from hf_divbias.data.grid import HEAD_ROWS, Header, filled, read_grid
from hf_divbias.data.table import Table
from hf_divbias.errors import UserError

logger = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_HEAD_LINES, _SAMPLED_ROWS = 5000, 2000


@dataclass(frozen=True)
class _Record:
    """One row, and the lines that it was read from."""

    cells: list[str]
    lines: list[str]


def read_delimited(path: Path, text: str, header: Header) -> Table:
    """Read the text of a file."""
    csv.field_size_limit(2**31 - 1)
    lines = list(StringIO(text, newline=""))
    if declared := re.match(r'"?sep=(.)"?[ ,;]*[\r\n]', text, re.IGNORECASE):
        separator, lines[0] = declared[1], "\n"
    else:
        separator = max(_SEPARATORS, key=lambda candidate: _fit(lines[:_HEAD_LINES], candidate, header))
    table = read_grid(path, enumerate(_rows(path, lines, separator), 1), header)
    table.dialect = replace(table.dialect, ragged=False, separator=separator if table.original.shape[1] > 1 else None)
    return table


def _fit(lines: Sequence[str], separator: str, header: Header) -> tuple[float, ...]:
    """Rank a separator by the header that it gives, and then by the share of rows that are as wide as that."""
    numbered = enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True), 1)
    rows = list(islice((row for row in numbered if filled(row[1])), HEAD_ROWS))
    if not rows:
        return ()
    names, *below = (cells for _, cells in rows[header.find(rows) :])
    if header.names and not header.stands_in(names):
        widths = [len(cells) for _, cells in rows]
        even = len({*widths}) == 1 and widths[0] > 1
        return 0, 2 * (widths.count(len(header.names)) > len(rows) / 2) + even, widths.count(len(header.names) - 1)
    return header.count(names), filled(names), sum(len(cells) == len(names) for cells in below) / (len(below) or 1)


def _rows(path: Path, lines: list[str], separator: str) -> list[list[str]]:
    """Parse the lines. A TSV file is read with quoting throughout or not at all; a CSV file always with quoting."""
    try:
        records = _records(path, lines, separator)
    except UserError:
        if separator != "\t":
            raise
        return _unquoted(lines, separator)
    merged = _merged_rows(records, separator)
    if separator == "\t" and not _quotes_cells(records, merged):
        return _unquoted(lines, separator)
    rows: list[list[str]] = []
    for index, record in enumerate(records):
        if index in merged:
            logger.info(f"{path}: the quotation mark that opens row {len(rows) + 1} is read as part of its text.")
        rows += _unquoted(record.lines, separator) if index in merged else [record.cells]
    return rows


def _records(path: Path, lines: list[str], separator: str) -> list[_Record]:
    """Allow a space between a separator and a quoted cell, but keep the spaces with which any other cell opens."""
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), 0
    records: list[_Record] = []
    try:
        for cells in reader:
            own, start = lines[start : reader.line_num], reader.line_num
            verbatim = next(csv.reader(own, delimiter=separator), [])
            same = [cell.lstrip(" ") for cell in verbatim] == [cell.lstrip(" ") for cell in cells]
            records.append(_Record(verbatim if same else cells, own))
    except csv.Error as error:
        raise UserError(
            f"{path}, row {len(records) + 1}: a quotation mark opens a cell and does not close it ({error}). Put the "
            'whole cell in quotes and double those inside it, as in "a ""good"" film", or save the table as xlsx.'
        ) from error
    return records


def _unquoted(lines: Iterable[str], separator: str) -> list[list[str]]:
    return list(csv.reader(lines, delimiter=separator, quoting=csv.QUOTE_NONE))


def _quotes_cells(records: Sequence[_Record], merged: set[int]) -> bool:
    """Say whether a TSV file uses quoting: a cell needs it, or no quotation mark occurs in an unquoted cell."""
    others = [record for index, record in enumerate(records) if index not in merged]
    if any(len(record.lines) > 1 or "\t" in "".join(record.cells) for record in others):
        return True
    cells = (cell for record in others for cell in record.lines[0].split("\t"))
    return not merged and not any('"' in cell and not cell.lstrip(" ").startswith('"') for cell in cells)


def _merged_rows(records: Sequence[_Record], separator: str) -> set[int]:
    """Return the indices of the records that are really several rows, between two stray quotation marks."""
    suspects = [
        index
        for index, record in enumerate(records)
        if len(record.lines) > 1 and any(separator in cell and re.search("[\r\n]", cell) for cell in record.cells)
    ]
    if not suspects:
        return set()
    plain = [record.cells for record in records if len(record.lines) == 1 and filled(record.cells)]
    tests, width = _column_tests(plain[1:_SAMPLED_ROWS]), max(map(len, plain), default=0)

    def holds_rows(record: _Record) -> bool:
        rows = list(filter(filled, _unquoted(record.lines, separator)))
        shaped = [cells for cells in rows if 1 < len(cells) <= width]
        verdicts = [[test(cells[n].strip(' "')) for n, test in tests.items() if n < len(cells)] for cells in shaped]
        fitting = sum(bool(found) and all(found) for found in verdicts)
        if separator == "\t" and (not tests or len(shaped) == len(record.lines) > 3):
            fitting = len(shaped)
        return fitting > max(1, len(rows) / 2)

    return {index for index in suspects if holds_rows(records[index])}


def _column_tests(rows: Sequence[list[str]]) -> dict[int, Callable[[str], bool]]:
    """Return, for each column of integers or of a few repeated values, a test of whether a cell fits it."""
    tests: dict[int, Callable[[str], bool]] = {}
    for index in range(max(map(len, rows), default=0)):
        values = [cells[index].strip() for cells in rows if index < len(cells)]
        if all(map(str.isdigit, values)):
            tests[index] = str.isdigit
        elif any(values) and len({*values}) <= len(values) / 2 and max(map(len, values)) < 30:
            tests[index] = {*values}.__contains__
    return tests
