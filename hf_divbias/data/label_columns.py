"""Labels in the forms that tables hold them: a word, a list of one, or a 0/1 column for each class."""

import ast
import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from hf_divbias.data.columns import named, require_column
from hf_divbias.data.labels import ONE_CLASS
from hf_divbias.data.spelling import cell_text, value_key
from hf_divbias.data.table import Cells, Table, is_categorical
from hf_divbias.errors import UserError

logger = logging.getLogger(__name__)

_PRINTED_LIST = re.compile(r"""\[\s*(['"\d-].{0,2000})?\]|\{"choices":.{0,2000}\}""", re.DOTALL)
_YES, _NO = {"1", "true"}, {"0", "false", ""}


def single_labels(cells: Cells, faults: dict[int, str]) -> Cells:
    """Take the label out of each list of one, also where a CSV file holds the list as text. Longer ones are faults."""
    cells = [
        _parsed(cell) if isinstance(cell, str) and _PRINTED_LIST.fullmatch(cell.strip()) else cell for cell in cells
    ]
    if all(isinstance(cell, list) and 0 < cell.count(0) == len(cell) - 1 and 1 in cell for cell in cells):
        return [cell.index(1) for cell in cells]  # One-hot vectors.
    labels = []
    for index, cell in enumerate(cells):
        cell = cell["choices"] if isinstance(cell, dict) and {*cell} == {"choices"} else cell
        if isinstance(cell, list | tuple):
            if len(cell) > 1:
                listed = ", ".join(map(cell_text, cell[:10]))
                faults.setdefault(index, f"it holds several labels ({listed}), but {ONE_CLASS}")
            cell = cell[0] if cell else None
        labels.append(cell)
    return labels


def _parsed(text: str) -> object:
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def with_one_label_column(table: Table, label: str | None, taken: Collection[str], classes: Sequence[str]) -> Table:
    """Turn a 0/1 column for each class into one column, in a table that has no other for its labels.

    Args:
        label: The name for that column. It may list the columns to take, with commas between them.
        taken: Columns that have another role.
        classes: Those of training, if they are known.
    """
    names = list(table.columns)
    if label and "," in label:
        members = [require_column("label", names, name) for name in label.split(",")]
    else:
        members = class_columns(table, classes) if classes else _exclusive(table, taken)
    if len(members) < 2:
        return table
    marks = [as_flags(table.columns[name]) for name in members]
    if not all(marks):
        raise UserError(f"{table.path}: the columns {', '.join(members)} must hold only 0 and 1 to stand for classes.")
    own = _class_names(members)
    cells = [[name for name, on in zip(own, row, strict=True) if on] for row in zip(*marks, strict=True)]
    columns = {name: column for name, column in table.columns.items() if name not in members}
    logger.info(f"{table.path}: the label is the one of the columns {', '.join(members[:20])} that holds a 1.")
    return replace(table, columns=columns | {label or "label": cells})


def as_flags(cells: Cells) -> list[bool]:
    """Return a 0/1 column as truth values, and nothing for any other."""
    keys: dict[object, str] = {}
    for cell in cells:
        if not isinstance(cell, str | int | float | None):
            return []
        if cell not in keys and keys.setdefault(cell, value_key(cell_text(cell))) not in _YES | _NO:
            return []
    return [keys[cell] in _YES for cell in cells] if any(keys.values()) else []


def _class_names(members: Sequence[str]) -> list[str]:
    """Drop what `get_dummies` puts before each class."""
    prefixes = (members[0][: found.end()] for found in re.finditer("[_=:.]", members[0]))
    shared = [one for one in prefixes if all(name.startswith(one) and name != one for name in members)]
    return [name.removeprefix(max(shared, key=len, default="")) for name in members]


def class_columns(table: Table, classes: Sequence[str]) -> list[str]:
    """Return the 0/1 columns that are named after these classes."""
    flags = [name for name, cells in table.columns.items() if as_flags(cells)]
    plain = [name for name in flags if named(name, classes)]
    return plain or [name for name in flags if any(re.search(f"[_=:.]{re.escape(one)}$", name) for one in classes)]


def _exclusive(table: Table, taken: Collection[str]) -> list[str]:
    """Return the 0/1 columns if nearly every row has one 1 in them, and no other column could hold the labels."""
    flags = {name: found for name, cells in table.columns.items() if name not in taken and (found := as_flags(cells))}
    flags = {name: found for name, found in flags.items() if not all(found)}
    if len(flags) < 2:
        return []
    sums = list(map(sum, zip(*flags.values(), strict=True)))
    candidates = [
        name for name, cells in table.columns.items() if name not in (*flags, *taken) and is_categorical(cells)
    ]
    if sums.count(1) >= 0.9 * len(table) and not candidates:
        return list(flags)
    several = sum(count > 1 for count in sums)
    trouble = f"{several:,} rows have a 1 in several, but {ONE_CLASS}. " if several else ""
    raise UserError(
        f"{table.path}: no label column was found among: {', '.join(table.columns)}. The columns "
        f"{', '.join(flags)} hold 0 and 1, as if there were one for each class. {trouble}Name the column to learn "
        f"with --label_column, or one for each class, as in --label_column {','.join(list(flags)[:20])}."
    )
