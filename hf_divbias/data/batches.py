"""Read a large Parquet file without holding it in memory: a random sample of its rows, or all of them in batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pandas import DataFrame

from hf_divbias.data.files import Data, FileReader, FileRows
from hf_divbias.data.formats import PARQUET, table_ending
from hf_divbias.data.image_files import ImageFinder
from hf_divbias.data.layout import role_columns
from hf_divbias.data.nesting import flattened
from hf_divbias.data.parquet import LargeFile
from hf_divbias.data.spelling import cell_text
from hf_divbias.data.table import Table, is_unnamed
from hf_divbias.errors import UserError

_ROWS_TO_FIND_SPLITS = 2000


@dataclass(frozen=True)
class SampledRows:
    """A random sample of a table's rows, in their order.

    Attributes:
        read: The sample. Its `table.numbers` are the rows' numbers in the file.
        positions: For each of `read.rows`, its index among the `total`.
        total: The rows that the sample was drawn from: those of the table, or of the split that was asked for.
    """

    read: FileRows
    positions: list[int]
    total: int


def read_sample(
    reader: FileReader,
    data: Data,
    most: int,
    seed: int = 0,
    labels: str = "all",
    name: str = "rows",
    split: str | None = None,
) -> SampledRows:
    """Like `reader.read`, for at most `most` rows. Only those are checked. Every format gives the same sample."""
    if file := _large_file(reader, data):
        among, marker = _rows_of(reader, file, split) if split else (range(file.rows), None)
        total, drawn = len(among), _draw(len(among), most, seed)
        table = flattened(file.take(np.array([among[index] for index in drawn])), file.known)
        table = replace(table, columns={name: cells for name, cells in table.columns.items() if name != marker})
    else:
        table = reader.open(data, labels != "none", name)
        table = reader.rows_of(table, split) if split else table
        total, drawn = len(table), _draw(len(table), most, seed)
        table = table.take(drawn.tolist())
    read = reader.read(table, labels)
    return SampledRows(read, drawn[read.kept].tolist(), total)


class Batches:
    """A table's rows without their labels. A large Parquet file is read twice, in batches: to check it, and to use it.

    Attributes:
        rows: How many the table has, bad ones included.
        usable: How many are left, once they are checked.
    """

    def __init__(self, reader: FileReader, data: Data) -> None:
        self._reader, self._file = reader, _large_file(reader, data)
        self._faults: list[dict[int, str]] = []
        # What unnamed columns at the end hold can be told only from all their rows.
        if self._file and (reader.unnamed_columns == "ignore" or not is_unnamed(self._file.schema.names[-1])):
            table = flattened(next(self._file.batches()), self._file.known)
            self._layout = reader.find_layout(table, ImageFinder(table, reader.image_folder))
            self._whole, self.rows = None, self._file.rows
        else:
            self._whole = reader.read(data, labels="none")
            table, self.rows = self._whole.table, len(self._whole.table)
        self.path, self.dialect, self.usable = table.path, table.dialect, 0

    def check(self) -> Iterator[FileRows]:
        """Yield each batch, and then refuse or report the bad rows of all."""
        lines: list[str] = []
        for table in self._tables():
            faults: dict[int, str] = {}
            self._faults.append(faults)
            yield self._reader.read_batch(table, self._layout, faults, decode=True)
            lines += (f"{table.where(index)}: {faults[index]}" for index in sorted(faults))
        if self._whole:
            yield self._whole
        self._reader.report_bad_rows(self.path, self.rows, lines)
        self.usable = len(self._whole.kept) if self._whole else self.rows - len(lines)
        if not self.usable:
            raise UserError(f"{self.path} has no row to use.")

    def __iter__(self) -> Iterator[FileRows]:
        """Yield each batch again, after `check`. A batch may have no usable row."""
        for table, faults in zip(self._tables(), self._faults, strict=True):
            yield self._reader.read_batch(table, self._layout, faults, decode=False)
        if self._whole:
            yield self._whole

    def _tables(self) -> Iterator[Table]:
        if self._file and not self._whole:
            for batch in self._file.batches():
                table = flattened(batch, self._file.known)  # A record that no row of a batch has gives no columns.
                empty = {name: [None] * len(table) for name in self._layout.columns.values()}
                yield replace(table, columns=empty | table.columns)


def _large_file(reader: FileReader, data: Data) -> LargeFile | None:
    path = Path(data).expanduser() if isinstance(data, str | Path) else None
    is_parquet = path is not None and path.is_file() and table_ending(path) in PARQUET
    return LargeFile.of(path, reader.expected_names()) if path and is_parquet else None


def _draw(rows: int, most: int, seed: int) -> np.ndarray:
    return np.sort(np.random.default_rng(seed).choice(rows, min(rows, most), replace=False))


def _rows_of(reader: FileReader, file: LargeFile, split: str) -> tuple[range | np.ndarray, str | None]:
    """Return the positions of a split's rows, and any column that marks them and has no other role."""
    some = flattened(file.take(_draw(file.rows, min(_ROWS_TO_FIND_SPLITS, file.batch_rows), 0)), file.known)
    column = reader.split_rules.find(some.columns, role_columns(some, reader.given, reader.layout))
    if column is None:
        return range(file.rows), None
    stored = [name for name in file.schema.names if f"{column}.".startswith(f"{cell_text(name)}.")] or None
    cells: list[str] = []
    texts: dict[str, str] = {}  # Each value is held once.
    for batch in file.batches(stored):
        own = flattened(batch, file.known).columns.get(column, [None] * len(batch))
        cells += (texts.setdefault(text, text) for text in map(cell_text, own))
    marks = Table(file.path, {column: cells}, range(file.rows), DataFrame(index=range(file.rows)))
    marks = reader.rows_of(marks, split)
    return np.array(marks.numbers), None if marks.columns else column
