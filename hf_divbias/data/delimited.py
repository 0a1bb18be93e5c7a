"""CSV and TSV, whatever the separator."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from hf_divbias.data.table import HEAD_ROWS, NumberedRow, Table, filled, find_header, known_names
from hf_divbias.errors import UserError

_SEPARATORS = ",;\t|"
_HEAD_CHARACTERS = 2**20


def read_delimited(path: Path, text: str, known: Collection[str]) -> Table:
    """Read the text of a file. `known` holds the keys of the column names to expect."""
    csv.field_size_limit(2**31 - 1)
    declared = re.match(r'"?sep=(.)"?[ ,;]*\n', text, re.IGNORECASE)
    if declared:
        separator, text = declared[1], text[declared.end() - 1 :]
    else:
        separator = max(_SEPARATORS, key=lambda candidate: _fit(text[:_HEAD_CHARACTERS], candidate, known))
    quoted = separator != "\t" or _uses_quotes(text)
    return Table.from_grid(path, _rows(path, text, separator, quoted), known, ragged=False)


def _reader(text: str, separator: str, **options: object) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, **options)  # type: ignore[arg-type]


def _fit(text: str, separator: str, known: Collection[str]) -> tuple[int, int, float]:
    """Rank a separator by the header that it gives, and then by the share of rows that are as wide as that."""
    rows = list(islice(filter(filled, _reader(text, separator)), HEAD_ROWS))
    if not rows:
        return 0, 0, 0
    rows = rows[find_header(rows, known) :]
    return known_names(rows[0], known), filled(rows[0]), sum(len(row) == len(rows[0]) for row in rows) / len(rows)


def _uses_quotes(text: str) -> bool:
    """Tell a spreadsheet's TSV, which quotes cells, from the plain kind, in which a quote is a character like any."""
    try:
        cells = (cell for row in _reader(text, "\t", strict=True) for cell in row)
        swallowed = any("\t" in cell and "\n" in cell for cell in cells)
    except csv.Error:
        return False
    return not swallowed or len({line.count("\t") for line in text.split("\n") if line.strip()}) > 1


def _rows(path: Path, text: str, separator: str, quoted: bool) -> Iterator[NumberedRow]:
    number = 0
    try:
        options = {"strict": True} if quoted else {"quoting": csv.QUOTE_NONE}
        for number, cells in enumerate(_reader(text, separator, **options), 1):
            yield number, cells
    except csv.Error as error:
        raise UserError(
            f"{path}, row {number + 1}: a quotation mark opens a cell and does not close it ({error}). Put the whole "
            'cell in quotes and double those inside it, as in "a ""good"" film", or save the table as xlsx.'
        ) from error
