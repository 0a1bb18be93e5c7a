"""A user's rows, unchecked, from a file, a frame or a data set."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from datasets import ClassLabel, Dataset, Image
from pandas import DataFrame
from PIL.Image import Image as Picture

from hf_divbias.data.spelling import cell_text, column_key
from hf_divbias.errors import UserError

Cells = list[Any]


@dataclass(frozen=True)
class Dialect:
    """How a table was stored, so that it can be written in the same way.

    Attributes:
        separator: That of a CSV or TSV file with more than one column.
        mark: Whether UTF-8 text opens with the byte-order mark, which Excel needs.
        width: The cells of the header, in a table that is a grid of cells.
        ragged: Whether a row may have more, as in a sheet with notes in its margin.
        metadata: That of an Arrow schema.
    """

    separator: str | None = None
    mark: bool = True
    width: int | None = None
    ragged: bool = True
    metadata: Mapping[bytes, bytes] | None = None


@dataclass
class Table:
    """Named columns of raw cells.

    Attributes:
        numbers: For each row, the number under which a spreadsheet or editor shows it.
        original: Every column as it came, with its own name and type, whether it is read or not.
        faults: By index, what is wrong with a row whichever columns are read.
        declared: The class names of each column that declares some. Its cells are these names, or None.
        label: The column that a labelling tool filled in. Rows that it left empty need no label.
        files: For a table that joins several files, each row's own.
    """

    path: Path
    columns: dict[str, Cells]
    numbers: Sequence[int]
    original: DataFrame
    faults: dict[int, str] = field(default_factory=dict)
    dialect: Dialect = field(default_factory=Dialect)
    declared: dict[str, list[str]] = field(default_factory=dict)
    label: str | None = None
    files: Sequence[Path] = ()

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, index: int) -> str:
        """Name a row so that the user can find it."""
        path = self.files[index] if self.files else self.path
        return str(path) if path.is_dir() else f"{path}, row {self.numbers[index]}"

    def take(self, indices: Sequence[int]) -> "Table":
        """Return these rows."""
        return replace(
            self,
            columns={name: [cells[index] for index in indices] for name, cells in self.columns.items()},
            numbers=[self.numbers[index] for index in indices],
            original=self.original.iloc[list(indices)],
            faults={new: self.faults[old] for new, old in enumerate(indices) if old in self.faults},
            files=[self.files[index] for index in indices] if self.files else (),
        )

    @classmethod
    def from_cells(cls, path: Path, names: Sequence[Any], cells: Sequence[Cells], known: Collection[str]) -> "Table":
        """Take a list of cells for each name. `known` holds the keys of the column names to expect."""
        columns = {name: cells[index] for name, index in column_indices(path, names, known).items()}
        return cls(path, columns, range(1, len(cells[0]) + 1 if cells else 1), frame_of(names, cells))

    @classmethod
    def from_arrow(cls, path: Path, rows: pa.Table, features: Mapping[str, Any], known: Collection[str]) -> "Table":
        """Take typed rows, with class names in place of their ids and images left undecoded."""
        indices = column_indices(path, rows.column_names, known)
        columns, declared = {name: rows.column(index).to_pylist() for name, index in indices.items()}, {}
        for name, index in indices.items():
            if isinstance(feature := features.get(rows.column_names[index]), ClassLabel):
                declared[name], names = list(feature.names), {-1: None, **dict(enumerate(feature.names))}
                columns[name] = [names.get(value, value) for value in columns[name]]
        original = DataFrame(dict(enumerate(map(pd.arrays.ArrowExtensionArray, rows.columns))))
        original.columns, dialect = rows.column_names, Dialect(metadata=rows.schema.metadata)
        return cls(path, columns, range(1, len(rows) + 1), original, dialect=dialect, declared=declared)

    @classmethod
    def from_dataset(cls, path: Path, rows: Dataset, known: Collection[str]) -> "Table":
        """Take a data set's rows into memory."""
        return cls.from_arrow(path, rows.with_format("arrow")[:], rows.features, known)

    @classmethod
    def from_frame(cls, path: Path, frame: DataFrame, known: Collection[str]) -> "Table":
        """Take a frame's rows, with any PIL images as `datasets` stores them."""
        indices = column_indices(path, list(frame), known)
        columns = {name: cells_of(frame.iloc[:, index]) for name, index in indices.items()}
        return cls(path, columns, range(1, len(frame) + 1), frame)

    @classmethod
    def joined(cls, parts: Sequence["Table"]) -> "Table":
        """Return the rows of tables with the same columns, one below the other."""
        first = parts[0]
        if len(parts) == 1:
            return first
        columns: dict[str, Cells] = {name: [] for name in first.columns}
        faults: dict[int, str] = {}
        files: list[Path] = []
        for part in parts:
            own = {column_key(name): cells for name, cells in part.columns.items()}
            if own.keys() != set(map(column_key, columns)) or part.declared != first.declared:
                raise UserError(
                    f"{first.path} and {part.path} seem to be parts of one table, but their columns differ. Name the "
                    "files to read with --train_file, --test_file and the like."
                )
            for name, cells in columns.items():
                cells += own[column_key(name)]
            faults |= {len(files) + index: fault for index, fault in part.faults.items()}
            files += part.files or [part.path] * len(part)
        frames = [part.original.set_axis(distinct_names(part.original), axis=1) for part in parts]
        numbers, original = [n for part in parts for n in part.numbers], pd.concat(frames, ignore_index=True)
        return replace(first, columns=columns, numbers=numbers, original=original, faults=faults, files=files)


def frame_of(names: Sequence[Any], cells: Iterable[Iterable[Any]]) -> DataFrame:
    """Return a frame of dtype object, so that no integer becomes a float. Column names may repeat."""
    frame = DataFrame({index: pd.Series(list(column), dtype=object) for index, column in enumerate(cells)})
    return frame.set_axis(pd.Index(["" if name is None else name for name in names], dtype=object), axis=1)


def cells_of(column: pd.Series) -> Cells:
    """Return a frame's column as plain Python values, with None for each kind of missing one."""
    if isinstance(column.dtype, pd.ArrowDtype):
        return pa.array(column).to_pylist()
    return [None if missing else _plain(cell) for cell, missing in zip(column.tolist(), column.isna(), strict=True)]


def _plain(cell: object) -> object:
    if isinstance(cell, Picture):
        return Image().encode_example(cell)
    return cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell


def is_unnamed(name: object) -> bool:
    """Say whether a column has no name, or only the one that pandas gives such a column."""
    return bool(re.fullmatch(r"(Unnamed: \d+)?", cell_text(name)))


def distinct_names(names: Iterable[object], blank: bool = False) -> list[str]:
    """Name blank and repeated columns as pandas does, for formats that cannot hold them. `blank` allows one."""
    found: dict[str, None] = {}
    for index, name in enumerate(names):
        base = text = str(name) if cell_text(name) or (blank and name not in found) else f"Unnamed: {index}"
        count = 0
        while text in found:
            text = f"{base}.{(count := count + 1)}"
        found[text] = None
    return list(found)


def column_indices(path: Path, header: Sequence[object], known: Collection[str]) -> dict[str, int]:
    """Return the index of each named column. Of columns with one name, keep the first, or stop if it is needed."""
    indices: dict[str, int] = {}
    for index, key in enumerate(map(column_key, header)):
        if key in indices and key in known:
            raise UserError(f"{path} has two columns called {cell_text(header[index])!r}. Rename or remove one.")
        if key in known or not is_unnamed(header[index]):
            indices.setdefault(key, index)
    return {cell_text(header[index]): index for index in indices.values()}


def is_embedded(cell: object) -> bool:
    """Say whether a cell holds an image itself, as Parquet files may, rather than its path."""
    return isinstance(cell, bytes) or (isinstance(cell, dict) and {*cell} == {"bytes", "path"})


def sample_texts(cells: Cells, most: int = 200) -> list[str]:
    """Return the filled cells that hold one text or number, from rows all over the table."""
    plain = (cell for cell in cells[:: 1 + len(cells) // most] if not isinstance(cell, list | dict | bytes))
    return list(filter(None, map(cell_text, plain)))


def is_categorical(cells: Cells) -> bool:
    """Say whether a column holds a few short values again and again, as one of labels would."""
    texts = sample_texts(cells, 2000)
    return 1 < len({*texts}) <= len(texts) / 2 and not is_prose(cells)


def is_prose(cells: Cells) -> bool:
    """Say whether a column mostly holds sentences, in a script with spaces or without."""
    texts = sample_texts(cells)
    sentences = (re.search(r"\w\S* \S*\w\S* \S*[^\W\d]{2}|[\u0e00-\u0eff\u3040-\u9fff]{6}", text) for text in texts)
    return 2 * sum(map(bool, sentences)) > len(texts)
