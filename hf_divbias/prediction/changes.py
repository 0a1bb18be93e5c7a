"""The table of the rows that a new model and an old one answer differently."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

import numpy as np
from torch import Tensor

from hf_divbias.data.frames import free_names, with_index
from hf_divbias.data.table import Cells, Dialect, Table, cells_of, distinct_names
from hf_divbias.data.writing import write_table
from hf_divbias.metrics.scores import DECIMALS
from hf_divbias.storage.folder import RunFolder

_KINDS = ("broken", "fixed", "still wrong")


@dataclass(frozen=True)
class Changes:
    """Some rows of one file, and the columns that are `added` to say what became of them."""

    table: Table
    added: dict[str, Cells]


def changed_rows(
    name: str, table: Table, labels: np.ndarray, new: Tensor, old: Tensor, classes: Sequence[str]
) -> Changes:
    """Return the rows on which two models' logits, (rows, classes), differ, the broken ones first."""
    after, before = new.argmax(1).numpy(), old.argmax(1).numpy()
    kinds = np.select([before == labels, after == labels], [0, 1], 2)
    indices = sorted(np.flatnonzero(after != before).tolist(), key=kinds.__getitem__)
    table = table.take(indices)
    added: dict[str, Cells] = {"change": [_KINDS[kind] for kind in kinds[indices]]}
    for model, answers, logits in (("old", before, old), ("new", after, new)):
        added[f"{model}_prediction"] = [classes[index] for index in answers[indices]]
        added[f"{model}_confidence"] = logits[indices].double().softmax(1).amax(1).round(decimals=DECIMALS).tolist()
    return Changes(table, added | {"test_file": [name] * len(table), "test_row": list(table.numbers)})


def write_changes(path: Path, parts: Sequence[Changes]) -> None:
    """Write the changes of all files, whose columns may differ, below one another."""
    own = []
    for frame in (with_index(part.table.original) for part in parts):
        own.append(dict(zip(distinct_names(frame), (cells_of(column) for _, column in frame.items()), strict=True)))
    columns = {
        name: [
            cell for part, cells in zip(parts, own, strict=True) for cell in cells.get(name, [None] * len(part.table))
        ]
        for name in dict.fromkeys(chain(*own))
    }
    for name, key in zip(free_names(list(parts[0].added), columns), parts[0].added, strict=True):
        columns[name] = [cell for part in parts for cell in part.added[key]]
    write_table(path, columns, dialect=Dialect(parts[0].table.dialect.separator, parts[0].table.dialect.mark))


def default_path(run: RunFolder | None, scores: Path | None, overwrite: bool) -> Path:
    """Return a name that replaces no file unasked: beside the scores, or in the run, or in the working directory."""
    folder = scores.parent if scores else run.path if run and os.access(run.path, os.W_OK) else Path()
    paths = (folder / f"changed_rows{f'-{number}' * (number > 1)}.csv" for number in count(1))
    return next(path for path in paths if overwrite or not path.exists())
