"""JSON in the shapes that pandas and people write."""

import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from hf_divbias.data.grid import Header, filled, read_grid
from hf_divbias.data.spelling import column_key
from hf_divbias.data.table import Table
from hf_divbias.errors import UserError

Record = dict[str, Any]


def read_json(path: Path, text: str, header: Header) -> Table:
    """Read a list of records or of rows, one of them on each line, or a mapping of rows or of columns."""
    values = _values(path, text)
    numbered = list(enumerate(_records(values[0][1], header.known), 1)) if len(values) == 1 else values
    if numbered and all(isinstance(row, list) for _, row in numbered):
        return read_grid(path, numbered, header)
    return _from_records(path, numbered, header.known)


def _values(path: Path, text: str) -> list[tuple[int, Any]]:
    """Return each value of the text, with the line in which it starts."""
    decoder, values, position, line = json.JSONDecoder(), [], 0, 1
    while (start := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}, is not valid JSON: {_cause(error)}.") from error
        except RecursionError as error:
            raise UserError(f"{path}, line {line}, is nested too deeply to be a table.") from error
        values.append((line + text.count("\n", position, start), value))
        line, position = line + text.count("\n", position, end), end
    return values


def _cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :][:2]
    if after.startswith(("//", "/*", "#")):
        return "it holds a comment, which must be removed"
    if before.endswith(",") and after.startswith(("]", "}")):
        return "a comma follows the last item, and must be removed"
    return error.msg


def _records(whole: Any, known: Collection[str]) -> list[Any]:
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else [whole]
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        names = list(map(str, whole["columns"]))
        rows = [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in whole["data"]]
        keys = whole.get("index")
        return _with_keys(keys, rows) if isinstance(keys, list) and len(keys) == len(rows) else rows
    lists = {
        name: rows for name, rows in whole.items() if isinstance(rows, list) and rows and isinstance(rows[0], dict)
    }
    if len(lists) == 1 and not isinstance(whole.get("data"), dict):
        return next(iter(lists.values()))
    if len(lists) > 1 and len(lists) == len(whole):  # Such as a list for each split.
        return [{"split": name, **row} if isinstance(row, dict) else row for name in lists for row in lists[name]]
    if not whole or not all(isinstance(value, list | dict) for value in whole.values()):
        return [whole]
    if _maps_rows(whole, known):
        return _with_keys(list(whole), list(whole.values()))
    columns = {name: dict(enumerate(cells)) if isinstance(cells, list) else cells for name, cells in whole.items()}
    keys = list(dict.fromkeys(key for cells in columns.values() for key in cells))
    return _with_keys(keys, [{name: cells.get(key) for name, cells in columns.items()} for key in keys])


def _maps_rows(whole: Record, known: Collection[str]) -> bool:
    """Tell pandas' orient `index` from `columns`. Column names are usual ones, or not numbers, or fewer."""
    if not all(isinstance(value, dict) for value in whole.values()):
        return False
    inner = {key for value in whole.values() for key in value}

    def likeness_to_names(keys: Collection[str]) -> tuple[int, bool, int]:
        return sum(column_key(key) in known for key in keys), not all(map(str.isdigit, keys)), -len(keys)

    return likeness_to_names(inner) > likeness_to_names(whole)


def _with_keys(keys: Sequence[object], rows: list[Any]) -> list[Any]:
    """Keep the rows' keys as the column `index`, unless they are just 0, 1, 2 and so on."""
    if list(map(str, keys)) == list(map(str, range(len(keys)))):
        return rows
    return [{"index": key, **row} if isinstance(row, dict) else row for key, row in zip(keys, rows, strict=True)]


def _from_records(path: Path, numbered: Iterable[tuple[int, Any]], known: Collection[str]) -> Table:
    names: dict[str, str] = {}
    numbers, records = [], []
    for number, record in numbered:
        if not isinstance(record, dict | None):
            raise UserError(f'{path}, row {number}, is not a record such as {{"text": "...", "label": "..."}}.')
        if record and filled(list(record.values())):
            cells = {names.setdefault(_key(name, known), name): value for name, value in record.items()}
            if len(cells) < len(record):
                raise UserError(f"{path}, row {number}, spells one key in two ways: {', '.join(record)}. Rename one.")
            numbers.append(number)
            records.append(cells)
    columns = [[cells.get(name) for cells in records] for name in names.values()]
    table = Table.from_cells(path, list(names.values()), columns, known)
    table.numbers = numbers
    return table


def _key(name: str, known: Collection[str]) -> str:
    """Merge the spellings of an expected column name, and keep any other name as it is."""
    return key if (key := column_key(name)) in known else name
