"""Columns within columns, and the exports of Label Studio, as plain columns."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from hf_divbias.data.columns import find_column
from hf_divbias.data.spelling import column_key
from hf_divbias.data.table import Cells, Table, is_categorical, is_embedded

_MOST_FIELDS = 100  # A column with more keys holds a mapping, such as counts of words, and not a record.
_BOOKKEEPING = {"annotation_id", "annotator", "lead_time"}  # The columns by which a flat export is known.


def flattened(table: Table, known: Collection[str]) -> Table:
    """Return the table with a column `a.b` for each field of a column of records, and with a tool's answers found."""
    tasks, names = table.columns.get("data", [None]), list(table.columns)
    plain = "annotations" not in names and any(column_key(name) in known for name in names)
    if not plain and all(isinstance(task, dict) for task in tasks):
        return _from_tasks(table, known)
    columns: dict[str, Cells] = {}
    for name, cells in table.columns.items():
        columns |= {f"{name}.{key}": own for key, own in _fields(cells).items()} or {name: cells}
    return replace(table, columns=columns, label=_answers(columns) if {*names} >= _BOOKKEEPING else None)


def _fields(cells: Cells) -> dict[str, Cells]:
    if not all(cell is None or (isinstance(cell, dict) and not is_embedded(cell)) for cell in cells):
        return {}
    keys = dict.fromkeys(key for cell in cells for key in cell or ())
    if len(keys) > _MOST_FIELDS or {*keys} == {"choices"}:
        return {}
    return {key: [cell.get(key) if cell else None for cell in cells] for key in keys}


def _answers(columns: Mapping[str, Cells]) -> str | None:
    """Return the column of a flat export that holds the answers, if only one can."""
    own = [name for name in columns if name not in (*_BOOKKEEPING, "id", "created_at", "updated_at")]
    found = [name for name in own if is_categorical(columns[name]) and not find_column("group", [name])]
    return "choice" if "choice" in own else found[0] if len(found) == 1 else find_column("label", own)


def _from_tasks(table: Table, known: Collection[str]) -> Table:
    """Take the columns from each task's data, and one for each question that the annotations answer."""
    tasks, answers = table.columns["data"], list(map(_choices, table.columns.get("annotations", [])))
    columns = {name: [task.get(name) for task in tasks] for name in dict.fromkeys(n for task in tasks for n in task)}
    questions = list(dict.fromkeys(name for found in answers for name in found))
    columns |= {name: [found.get(name) for found in answers] for name in questions}
    columns = Table.from_cells(table.path, list(columns), list(columns.values()), known).columns
    return replace(table, columns=columns, label=questions[0] if len(questions) == 1 else None)


def _choices(annotations: object) -> Mapping[str, Cells]:
    """Return the different choices that were made for each question."""
    found: dict[str, Cells] = {}
    done = (one for one in _mappings(annotations) if not one.get("was_cancelled"))
    for result in (result for one in done for result in _mappings(one.get("result"))):
        value = result.get("value")
        if isinstance(value, dict) and isinstance(chosen := value.get("choices", [value.get("rating")]), list):
            for choice in (choice for choice in chosen if choice is not None):
                earlier = found.setdefault(str(result.get("from_name", "label")), [])
                earlier += [] if choice in earlier else [choice]
    return found


def _mappings(items: object) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
