"""Unlabelled rows from where the model will be used, as a run keeps them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from pandas import DataFrame, Series

from hf_divbias.data.files import FileRows
from hf_divbias.data.frames import side_by_side, with_index
from hf_divbias.data.images import Stored
from hf_divbias.data.label_columns import class_columns
from hf_divbias.data.layout import ASKED, ASKED_IMAGE, Layout
from hf_divbias.data.parquet import read_parquet
from hf_divbias.data.rows import row_keys, stored_rows
from hf_divbias.data.sheets import Question, questions_among
from hf_divbias.data.spelling import cell_text, column_key
from hf_divbias.data.table import Dialect, cells_of, frame_of, is_embedded
from hf_divbias.data.writing import write_table

MOST_USED_ROWS = 10_000

_METADATA = b"hf_divbias"
_LISTS = {f"hf_divbias_{name}": name for name in ("ids", "numbers", "positions", "groups")}  # Last columns.


def used_rows(ids: np.ndarray) -> np.ndarray:
    """Return the positions, in order, of the target rows that get features: each different row once, up to a limit.

    Ids are hashes, so the lowest ones are a random sample, which does not depend on the rows' order.
    """
    return np.sort(np.unique(ids, return_index=True)[1][:MOST_USED_ROWS])


@dataclass(frozen=True)
class Index:
    """What is known of a target beside its cells. The lists have one item for each row.

    Attributes:
        name: The file that the rows came from, for messages.
        separator: That of this file, if it is a CSV file.
        inputs: The columns that the model reads.
        ids: Each row's `row_key`.
        numbers: Each row's number in the file, as a spreadsheet shows it.
        positions: Each row's position among the file's rows, counted from 0. Rows that were left out count too.
    """

    name: str
    separator: str | None
    inputs: list[str]
    ids: list[int]
    numbers: list[int]
    positions: list[int]
    groups: list[str | None]


@dataclass(frozen=True)
class Target:
    """One batch of unlabelled rows.

    Attributes:
        frame: First the inputs, and then the user's other columns, such as a ticket's id. It holds no labels.
    """

    frame: DataFrame
    index: Index

    @classmethod
    def of(cls, read: FileRows, layout: Layout, classes: Sequence[str], ignore_case: bool = False) -> Self:
        """Take the usable rows of a table, for a run with these columns and classes."""
        table, group = read.table.take(read.kept), layout.columns.get("group")
        inputs = {
            own if column_key(own) == column_key(name) else name: table.columns[own]
            for own, name in zip(read.layout.inputs, layout.inputs, strict=True)
        }
        if layout.modality == "image":
            ((name, cells),) = inputs.items()
            images = [image for (image,) in stored_rows(read.rows, layout.inputs, range(len(table)))]
            paths = [image["path"] for image in images]
            named = not table.path.is_dir() and not any(map(is_embedded, cells)) and cells != paths
            inputs = {name: cells, ASKED_IMAGE: images} if named else {name: images}
        index = Index(
            name=str(table.path),
            separator=table.dialect.separator,
            inputs=list(inputs)[-len(layout.inputs) :],
            ids=row_keys(read.rows, layout.inputs, ignore_case).tolist(),
            numbers=list(table.numbers),
            positions=read.kept,
            groups=list(read.rows[group]) if group in read.rows.column_names else [None] * len(table),
        )
        others = _without_labels(read, layout, classes, [*inputs, "label", ASKED, *_LISTS]).iloc[read.kept]
        return cls(side_by_side(frame_of(list(inputs), inputs.values()), others), index)

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """Open what `save` wrote. Return None if there is no such file, or if it is a plain table."""
        table = read_parquet(path, ()) if path.exists() else None
        if table is None or not (metadata := (table.dialect.metadata or {}).get(_METADATA)):
            return None
        stored, lists = json.loads(metadata), {name: table.columns[column] for column, name in _LISTS.items()}
        frame = table.original.iloc[:, : -len(_LISTS)].set_axis(stored.pop("columns"), axis=1)
        return cls(frame, Index(**stored | lists))

    def save(self, path: Path) -> None:
        """Write a Parquet file, whole or not at all. Images that lie in files stay there."""
        stored = vars(self.index) | {"columns": list(self.frame)}
        lists = frame_of(list(_LISTS), map(stored.pop, _LISTS.values()))
        metadata = {_METADATA: json.dumps(stored, default=str).encode()}
        write_table(path, side_by_side(self.frame, lists), dialect=Dialect(metadata=metadata))

    @cached_property
    def ids(self) -> np.ndarray:
        """Each row's id, (rows,)."""
        return np.array(self.index.ids, dtype=np.int64)

    @property
    def width(self) -> int:
        """The number of leading columns that hold inputs or name them."""
        return list(self.frame).index(self.index.inputs[-1]) + 1

    def positions(self, ids: np.ndarray) -> np.ndarray:
        """Return where the first row with each of these ids lies."""
        distinct, first = np.unique(self.ids, return_index=True)
        return first[np.searchsorted(distinct, ids)]

    def questions(self) -> list[Question]:
        """Return the rows that a sheet may be about."""
        return questions_among(self.index.numbers, self.inputs(range(len(self.frame))), self.index.name)

    def inputs(self, indices: Iterable[int]) -> list[list[str | Stored]]:
        """Return the texts, or the undecoded image, of each of these rows."""
        columns = self.frame.iloc[list(indices), self.width - len(self.index.inputs) : self.width]
        rows = zip(*(cells_of(column) for _, column in columns.items()), strict=True)
        return [[cell if isinstance(cell, dict) else cell_text(cell) for cell in row] for row in rows]


def _without_labels(read: FileRows, layout: Layout, classes: Sequence[str], written: Iterable[str]) -> DataFrame:
    """Return a table's other columns. Labels are not passed on, in any form, and nor are images."""
    table, own = read.table, read.layout
    labels = [own.columns.get("label", ""), layout.columns["label"], *class_columns(table, classes)]
    hidden = [*written, *labels, *(name.partition(".")[0] for name in labels)]
    if not {*own.inputs} <= set(map(cell_text, table.original)):  # A labelling tool's export, with nested columns.
        hidden.append("annotations")
    keys, frame = set(map(column_key, filter(None, hidden))), with_index(table.original)
    return frame.loc[:, [column_key(name) not in keys and not _holds_pictures(cells) for name, cells in frame.items()]]


def _holds_pictures(column: Series) -> bool:
    return any(isinstance(cell, dict) and is_embedded(cell) for cell in cells_of(column[:1]))
