"""Write a table with the columns and values that it came with, and with no text turned into a formula."""

import base64
import csv
import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pandas import DataFrame

from hf_divbias.data.layout import ASKED
from hf_divbias.data.table import Cells, Dialect, cells_of, distinct_names, frame_of, is_embedded
from hf_divbias.disk import staged
from hf_divbias.errors import UserError

logger = logging.getLogger(__name__)

ENDINGS = (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".parquet")

Write = Callable[[DataFrame], None]

_FORMULA = re.compile(r"'*\s*[=+\-@]")
_HARMLESS = re.compile(
    r"\s*([+-]([.,]?\d+|\d+([.,'\xa0\u202f]\d+)+|\d{1,3}( \d{3})+[.,]\d+)([eE][+-]?\d+)? ?%?|-+|\+)\s*"
)
_UNSTORABLE = re.compile(r"[\0-\x08\x0b-\x1f]|_(?=x(00[01][0-9A-Fa-f]|005[Ff])_)")  # A workbook holds these as _xHHHH_.
_LONGEST_CELL, _MOST_ROWS, _LARGEST_NUMBER = 32_767, 1_048_575, 10**15  # Excel's limits.


def guarded(value: Any) -> Any:
    """Put a quote before text that a spreadsheet would run. A number or a dash is not such text."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) and not _HARMLESS.fullmatch(value) else value


def unguarded(text: str) -> str:
    """Undo `guarded`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def check_destination(path: Path, overwrite: bool, flag: str = "output_file") -> None:
    """Refuse, before the work is done, a file that cannot or should not be written."""
    if path.suffix.lower() not in ENDINGS or path.is_dir():
        raise UserError(f"{flag} is {path}, but must be a file that ends in one of: {', '.join(ENDINGS)}.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists already. Name another --{flag}, or replace it with --overwrite.")


def write_table(
    path: Path,
    columns: Mapping[str, Sequence[Any]] | DataFrame,
    choices: Sequence[str] = (),
    dialect: Dialect | None = None,
) -> None:
    """Write a table atomically, in the format that its ending names.

    Args:
        choices: In a workbook, they are offered in the cells of the column `label`.
        dialect: That of the table from which the rows came.
    """
    frame = columns if isinstance(columns, DataFrame) else frame_of(list(columns), columns.values())
    with table_writer(path, len(frame), choices, dialect) as write:
        write(frame)


@contextmanager
def table_writer(path: Path, rows: int, choices: Sequence[str] = (), dialect: Dialect | None = None) -> Iterator[Write]:
    """Like `write_table`, for so many rows that come in batches. Yield the function that takes each batch.

    The batches have the same columns and types. The file appears once the block succeeds.
    """
    ending, dialect = path.suffix.lower(), dialect or Dialect()
    if ending == ".xlsx" and rows > _MOST_ROWS:
        raise UserError(f"A workbook cannot hold {rows:,} rows. Name a .csv or .parquet file.")
    with staged(path) as draft:
        if ending == ".parquet":
            writer = _parquet_writer(draft, dialect)
        elif ending == ".xlsx":
            writer = _workbook_writer(draft, choices)
        elif ending in (".json", ".jsonl"):
            writer = _json_writer(draft, ending == ".jsonl")
        else:
            separator = "\t" if ending == ".tsv" else (dialect.separator or ",").replace("\t", ",")
            writer = _delimited_writer(draft, separator, dialect.mark, path)
        with writer as write:
            yield write


def _cells(frame: DataFrame) -> list[Cells]:
    return [cells_of(column) for _, column in frame.items()]


def _json_value(value: object) -> object:
    """Return what JSON can hold. An image that lies within the table is given by its path."""
    if isinstance(value, dict):
        return value["path"] if is_embedded(value) else {str(key): _json_value(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_json_value, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def _flat_value(value: object) -> object:
    """Return one text or number."""
    value = str(value) if isinstance(value, datetime) else _json_value(value)
    value = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


@contextmanager
def _json_writer(path: Path, lines: bool) -> Iterator[Write]:
    openings = chain(["[\n"], repeat(",\n"))

    def write(frame: DataFrame) -> None:
        names = distinct_names(frame, blank=True)
        records = [dict(zip(names, map(_json_value, row), strict=True)) for row in zip(*_cells(frame), strict=True)]
        if lines:
            file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        elif records:
            file.write(next(openings) + json.dumps(records, ensure_ascii=False, indent=1)[2:-2])

    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        yield write
        if not lines:
            file.write("\n]\n" if file.tell() else "[]\n")


@contextmanager
def _delimited_writer(path: Path, separator: str, mark: bool, shown: Path) -> Iterator[Write]:
    """Write CSV or TSV, and count the guarded cells. A leading quote is guarded only in questions, to be read back."""
    counts: list[int] = []

    def put(lines: Iterable[Sequence[object]], quoting: Any, reversible: bool) -> None:
        rows = [list(map(_flat_value, row)) for row in lines]
        safe = [[one if not reversible and str(one).startswith("'") else guarded(one) for one in row] for row in rows]
        csv.writer(file, delimiter=separator, quoting=quoting).writerows(safe)
        counts.append(sum(a is not b for pair in zip(rows, safe, strict=True) for a, b in zip(*pair, strict=True)))

    def write(frame: DataFrame) -> None:
        names = list(frame)
        if not counts:  # Quotes keep a cell whole where a spreadsheet expects another separator.
            plain = not any(re.search("[,;\t]", str(name)) for name in names)
            put([names], csv.QUOTE_MINIMAL if plain else csv.QUOTE_ALL, ASKED in names)
        put(zip(*_cells(frame), strict=True), csv.QUOTE_NONNUMERIC, ASKED in names)

    with path.open("w", encoding="utf-8-sig" if mark else "utf-8", newline="") as file:
        yield write
    if count := sum(counts):
        logger.info(
            f"{shown}: {count:,} cells open with =, +, - or @, and have a ' before them so that no spreadsheet "
            "runs them. An .xlsx, .jsonl or .parquet file holds them unchanged."
        )


@contextmanager
def _parquet_writer(path: Path, dialect: Dialect) -> Iterator[Write]:
    from pyarrow import parquet

    file = None

    def write(frame: DataFrame) -> None:
        nonlocal file
        arrays = [_arrow_array(column) for _, column in frame.items()]
        rows = pa.table(arrays, distinct_names(frame), metadata=dialect.metadata)
        file = file or held.enter_context(parquet.ParquetWriter(path, rows.schema))
        file.write_table(rows)

    with ExitStack() as held:
        yield write


@contextmanager
def _workbook_writer(path: Path, choices: Sequence[str]) -> Iterator[Write]:
    """A workbook is made in memory, so its batches are kept until the last has come."""
    frames: list[DataFrame] = []
    yield frames.append
    cells = [list(chain(*parts)) for parts in zip(*map(_cells, frames), strict=True)]
    _write_workbook(path, list(frames[0]), cells, choices)


def _arrow_array(column: pd.Series) -> pa.Array:
    """Keep a column's type. One that mixes types, as JSON and sheets may, becomes text."""
    try:
        array = pa.array(cells_of(column) if column.dtype == object else column)
        if "struct<>" not in str(array.type):  # Parquet has no empty record.
            return array
    except (pa.ArrowException, OverflowError, UnicodeError):
        pass
    return pa.array([None if cell is None else str(_flat_value(cell)) for cell in cells_of(column)], pa.string())


def _sheet_value(value: object) -> object:
    """Return what a cell can hold. A long number, such as an id, would lose its last digits, so it becomes text."""
    if isinstance(value, date | time | timedelta | Decimal) and getattr(value, "tzinfo", None) is None:
        return value
    value = _flat_value(value)
    if isinstance(value, int) and abs(value) >= _LARGEST_NUMBER:
        return str(value)
    return _UNSTORABLE.sub(lambda found: f"_x{ord(found[0]):04X}_", value) if isinstance(value, str) else value


def _is_id(value: object) -> bool:
    """Say whether a value is written as one word of text, as ids are."""
    stored = _sheet_value(value)
    return isinstance(stored, str) and len(stored.split()) == 1


def _write_workbook(path: Path, names: Sequence[object], cells: Sequence[Cells], choices: Sequence[str]) -> None:
    from openpyxl import Workbook
    from openpyxl.styles import Alignment
    from openpyxl.worksheet.datavalidation import DataValidation

    def put(page: Any, row: int, column: int, value: object, as_text: bool = False) -> None:
        value = _sheet_value(value)
        if isinstance(value, str) and len(value) > _LONGEST_CELL:
            logger.warning(f"Row {row} has a text that a workbook cannot hold, so it is cut to {_LONGEST_CELL:,}.")
        cell = page.cell(row, column, value)
        cell.alignment = wrapped
        if as_text:  # In any other format, a spreadsheet turns a typed 1-2 into a date, and 007 into 7.
            cell.number_format = "@"
        if isinstance(value, str):
            cell.data_type, cell.quotePrefix = "s", bool(_FORMULA.match(value))

    book, wrapped = Workbook(), Alignment(wrap_text=True, vertical="top")
    page = book.active
    page.freeze_panes = "A2"
    for column, (name, values) in enumerate(zip(names, cells, strict=True), 1):
        for row, value in enumerate([name, *values], 1):
            put(page, row, column, value, ASKED in names and (name in ("label", ASKED) or _is_id(value)))
        letter = page.cell(1, column).column_letter
        page.column_dimensions[letter].width = min(90, 6 + max(len(str(value)) for value in [name, *values[:100]]))
        if name == "label" and choices:
            listed = book.create_sheet("classes")
            listed.sheet_state = "hidden"
            for row, choice in enumerate(choices, 1):
                put(listed, row, 1, choice, as_text=True)
            menu = DataValidation("list", formula1=f"classes!$A$1:$A${len(choices)}", allow_blank=True)
            menu.add(f"{letter}2:{letter}{len(values) + 1}")
            page.add_data_validation(menu)
    book.save(path)
