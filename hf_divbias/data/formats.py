"""Open a table file by its ending."""

import json
import warnings
import zipfile
from collections.abc import Collection, Iterable
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset

from hf_divbias.data.delimited import read_delimited
from hf_divbias.data.paths import WORKBOOKS, existing_path
from hf_divbias.data.spelling import cell_text, column_key
from hf_divbias.data.table import HEAD_ROWS, Table, filled, known_names
from hf_divbias.errors import UserError, first_line

MOST_TABLE_BYTES = 2 * 2**30

_DELIMITED, _JSON = (".csv", ".tsv", ".tab", ".txt"), (".json", ".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")


def read_table(name: str | Path, known: Collection[str], encoding: str) -> Table:
    """Read a table into memory. `known` holds the keys of the column names to expect."""
    path, sheet = existing_path(name)
    _refuse_oversize(path, path.stat().st_size)
    ending = path.suffix.lower()
    if ending in _DELIMITED:
        return read_delimited(path, _text(path, encoding), known)
    if ending in _JSON:
        return _read_json(path, _text(path, encoding))
    if ending in WORKBOOKS:
        return _read_workbook(path, sheet, known)
    if ending in _PARQUET:
        return _read_parquet(path)
    raise UserError(f"{path} is of no kind that can be read. Save it as .csv, .tsv, .xlsx, .json, .jsonl or .parquet.")


def _refuse_oversize(path: Path, size: int) -> None:
    if size > MOST_TABLE_BYTES:
        raise UserError(
            f"{path} holds {size / 2**30:.1f} GiB, and a table may hold {MOST_TABLE_BYTES // 2**30}. Put larger data "
            "in a folder of Parquet files, and give that to --dataset."
        )


def _text(path: Path, encoding: str) -> str:
    advice = "Name its encoding with --encoding, such as cp1252 or utf-16, or save it as UTF-8 or xlsx."
    try:
        text = path.read_text(encoding=encoding)
    except LookupError as error:
        raise UserError(f"--encoding is {encoding!r}, which is no encoding. Try utf-8, cp1252 or utf-16.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding} text ({error}). {advice}") from error
    if "\0" in text:
        raise UserError(f"{path} is not {encoding} text (it holds zero bytes). {advice}")
    return text.removeprefix("\ufeff").removesuffix("\x1a")


def _read_json(path: Path, text: str) -> Table:
    """Read a list of records, one record on each line, or a mapping of columns."""
    decoder, values, position, line = json.JSONDecoder(), [], 0, 1
    while (start := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from error
        values.append((line + text.count("\n", position, start), value))
        line, position = line + text.count("\n", position, end), end
    return _from_records(path, enumerate(_records(values[0][1]), 1) if len(values) == 1 else values)


def _records(whole: Any) -> list[Any]:
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else [whole]
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        return [
            dict(zip(whole["columns"], row, strict=False)) if isinstance(row, list) else row for row in whole["data"]
        ]
    lists = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) == 1:
        return lists[0]
    if whole and all(isinstance(value, list | dict) for value in whole.values()):
        columns = {name: dict(enumerate(cells)) if isinstance(cells, list) else cells for name, cells in whole.items()}
        rows = dict.fromkeys(row for cells in columns.values() for row in cells)
        return [{name: cells.get(row) for name, cells in columns.items()} for row in rows]
    return [whole]


def _from_records(path: Path, numbered: Iterable[tuple[int, Any]]) -> Table:
    names: dict[str, str] = {}
    records = {}
    for index, (number, record) in enumerate(numbered):
        if not isinstance(record, dict | None):
            raise UserError(f'{path}, row {number}, is not a record such as {{"text": "...", "label": "..."}}.')
        if record and filled(list(record.values())):
            cells = {names.setdefault(column_key(name), cell_text(name)): value for name, value in record.items()}
            if len(cells) < len(record):
                raise UserError(f"{path}, row {number}, spells one key in two ways: {', '.join(record)}. Rename one.")
            records[index] = number, cells
    columns = {name: [cells.get(name) for _, cells in records.values()] for name in names.values()}
    return Table(path, columns, [number for number, _ in records.values()])


def _read_workbook(path: Path, sheet: str | None, known: Collection[str]) -> Table:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            _refuse_oversize(path, sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about styles.
            with closing(load_workbook(path, read_only=True, data_only=True)) as book:
                chosen = _choose_sheet(path, {page.title: page for page in book.worksheets}, sheet, known)
                return Table.from_grid(path, enumerate(chosen.iter_rows(values_only=True), 1), known, ragged=True)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise UserError(
            f"{path} cannot be read as a workbook ({first_line(error)}). Save it again as .xlsx, with no password."
        ) from error


def _choose_sheet(path: Path, pages: dict[str, Any], sheet: str | None, known: Collection[str]) -> Any:
    fits = {}
    for title, page in pages.items():
        page.reset_dimensions()  # Some programs state a size that is too small.
        head = list(islice(filter(filled, page.iter_rows(values_only=True)), HEAD_ROWS))
        if head and page.sheet_state == "visible":
            fits[title] = max(known_names(row, known) for row in head)
    best = [title for title in fits if fits[title] == max(fits.values())] or list(pages)[:1]
    if sheet in pages or (sheet is None and len(best) == 1):
        return pages[sheet or best[0]]
    raise UserError(f"{path} has the sheets {', '.join(pages)}. Name the one to read, as in '{path}#{best[0]}'.")


def _read_parquet(path: Path) -> Table:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            _refuse_oversize(path, sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)))
            return Table.from_dataset(path, Dataset(file.read(), fingerprint="file"))
    except (pa.ArrowException, OSError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(f"{path} cannot be read as Parquet: {first_line(error)}") from error
