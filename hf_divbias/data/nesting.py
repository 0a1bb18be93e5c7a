"""Flatten nested records, and find the labels in the exports of Label Studio and Prodigy."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from hf_divbias.data.columns import find_column, named
from hf_divbias.data.spelling import cell_text, column_key
from hf_divbias.data.table import Cells, Table, is_categorical, is_embedded

logger = logging.getLogger(__name__)

_MOST_FIELDS = 100  # A column with more keys holds a mapping, such as counts of words, and not a record.
_BOOKKEEPING = {"annotation_id", "annotator", "lead_time"}  # The columns that identify Label Studio's flat exports.
_VERDICTS = {"accept", "reject", "ignore"}  # The values of Prodigy's column `answer`.


def flattened(table: Table, known: Collection[str]) -> Table:
    """Return the table with a column `a.b` for each nested field, and with a labelling tool's label column set."""
    tasks, names = table.columns.get("data", [None]), list(table.columns)
    plain = "annotations" not in names and any(column_key(name) in known for name in names)
    if not plain and all(isinstance(task, dict) for task in tasks):
        return _from_tasks(table, known)
    columns: dict[str, Cells] = {}
    for name, cells in table.columns.items():
        columns |= {f"{name}.{key}": own for key, own in _fields(cells).items()} or {name: cells}
    label = _label_studio_column(columns) if {*names} >= _BOOKKEEPING else _prodigy_column(columns)
    return replace(table, columns=columns, label=label or table.label)


def withdrawn_rows(table: Table, label: str) -> set[int]:
    """Return the rows whose entry in the column `label` an annotator rejected, ignored or cancelled."""
    if column := _verdict_column(table.columns):
        kept = {"accept", "reject"} if column == label else {"accept"}
    elif column := named("was_cancelled", list(table.columns)):
        kept = {"false", "0", ""}
    else:
        return set()
    rows = {index for index, cell in enumerate(table.columns[column]) if cell_text(cell).lower() not in kept}
    if rows:
        logger.warning(
            f"{table.path}: the column {column!r} says that the annotator did not accept {len(rows):,} rows, so they "
            "count as unlabelled. If the column means something else, rename it."
        )
    return rows


def _verdict_column(columns: Mapping[str, Cells]) -> str | None:
    """Return Prodigy's column `answer`, if the table has it."""
    name = named("answer", list(columns))
    values = {cell_text(cell).lower() for cell in columns[name]} - {""} if name else set()
    return name if values and values <= _VERDICTS else None


def _prodigy_column(columns: Mapping[str, Cells]) -> str | None:
    """Return the column of chosen options, or the verdicts themselves if every row proposes the same label."""
    verdicts, names = _verdict_column(columns), list(columns)
    if verdicts is None:
        return None
    proposed = find_column("label", names)
    several = proposed is not None and len(set(map(cell_text, columns[proposed])) - {""}) > 1
    return named("accept", names) or (proposed if several else verdicts)


def _fields(cells: Cells) -> dict[str, Cells]:
    if not all(cell is None or (isinstance(cell, dict) and not is_embedded(cell)) for cell in cells):
        return {}
    keys = dict.fromkeys(key for cell in cells for key in cell or ())
    if len(keys) > _MOST_FIELDS or {*keys} == {"choices"}:
        return {}
    return {key: [cell.get(key) if cell else None for cell in cells] for key in keys}


def _label_studio_column(columns: Mapping[str, Cells]) -> str | None:
    """Return the column of a flat export that holds the answers, if only one can."""
    own = [name for name in columns if name not in (*_BOOKKEEPING, "id", "was_cancelled", "created_at", "updated_at")]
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
