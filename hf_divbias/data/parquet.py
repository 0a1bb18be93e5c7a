"""Parquet files, with columns of any type, whole or in batches, and their size once they are decoded."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Features
from pyarrow import parquet

from hf_divbias.data.table import Table
from hf_divbias.errors import UserError, first_line

BATCH_ROWS = 2**14

_BATCH_BYTES, _BUFFER_BYTES = 2**27, 2**20


@dataclass(frozen=True)
class LargeFile:
    """A Parquet file of which only some rows are in memory at a time.

    Attributes:
        known: The keys of the column names to expect.
        batch_rows: A power of two, so that batches begin where a model's blocks of rows do.
    """

    path: Path
    known: Collection[str]
    schema: pa.Schema
    rows: int
    batch_rows: int

    @classmethod
    def of(cls, path: Path, known: Collection[str]) -> Self | None:
        """Return the file, unless it has too few rows for two batches."""
        with reading_parquet(path):
            rows, schema = parquet.read_metadata(path).num_rows, parquet.read_schema(path)
            fitting = int(_BATCH_BYTES / _row_size(path))
        batch_rows = min(BATCH_ROWS, 2 ** (max(1, fitting).bit_length() - 1))
        return cls(path, known, schema, rows, batch_rows) if rows >= 2 * batch_rows else None

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[Table]:
        """Yield all rows in their order. The last batch also takes the remainder."""
        held, start = [], 0
        for piece in self._pieces(columns):
            held.append(piece)
            if sum(map(len, held)) >= self.batch_rows and start + 2 * self.batch_rows <= self.rows:
                rows = pa.concat_tables(held)
                yield self._table(rows[: self.batch_rows], range(start + 1, start + self.batch_rows + 1))
                held, start = [rows[self.batch_rows :]], start + self.batch_rows
        yield self._table(pa.concat_tables(held), range(start + 1, self.rows + 1))

    def take(self, positions: np.ndarray) -> Table:
        """Return the rows at these positions, which are sorted and counted from 0."""
        held, start = [], 0
        for piece in self._pieces(None):
            first, last = np.searchsorted(positions, [start, start + len(piece)])
            if last > first:  # Slices are joined, since Arrow cannot `take` from every type.
                held.append(pa.concat_batches(_single_rows(piece, positions[first:last] - start)))
            start += len(piece)
        return self._table(pa.Table.from_batches(held), (positions + 1).tolist())

    def _pieces(self, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        with (
            reading_parquet(self.path),
            parquet.ParquetFile(self.path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file,
        ):
            for batch in file.iter_batches(self.batch_rows, columns=columns, use_threads=False):
                yield pa.Table.from_batches([batch]).replace_schema_metadata(self.schema.metadata)

    def _table(self, rows: pa.Table, numbers: Sequence[int]) -> Table:
        with reading_parquet(self.path):
            return replace(Table.from_arrow(self.path, rows, plain_features(rows.schema), self.known), numbers=numbers)


def _single_rows(rows: pa.Table, indices: np.ndarray) -> list[pa.RecordBatch]:
    (batch,) = rows.to_batches()
    return [batch.slice(index, 1) for index in indices]


@contextmanager
def reading_parquet(path: Path) -> Iterator[None]:
    """Turn the failure to read a file into a message."""
    try:
        yield
    except UserError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {first_line(error)}") from error


def read_parquet(path: Path, known: Collection[str]) -> Table:
    """Read a file into memory, with the class names that `datasets` may have stored in it."""
    with parquet.ParquetFile(path) as file:
        rows = file.read()
    return Table.from_arrow(path, rows, plain_features(rows.schema), known)


def plain_features(schema: pa.Schema) -> Features:
    """Return the features of those columns for which `datasets` has one. It has none for a UUID or a map."""
    features = Features()
    for column in schema:
        try:
            features |= Features.from_arrow_schema(pa.schema([column], schema.metadata))
        except (ValueError, TypeError, NotImplementedError):
            continue
    return features


def decoded_size(path: Path, most: int) -> int:
    """Return the bytes that the values take in memory, or a count past `most` as soon as it is reached.

    The file's own figure is of little use: a value that is repeated a million times is stored once.
    """
    facts = parquet.read_metadata(path)
    chunks = [(n, facts.row_group(g).column(n)) for g in range(facts.num_row_groups) for n in range(facts.num_columns)]
    size = sum(chunk.num_values * max(8, facts.schema.column(n).length or 0) for n, chunk in chunks)
    stored = sum(chunk.total_uncompressed_size for _, chunk in chunks)
    if max(size, stored) <= most:
        for batch in _batches(path, [chunk for _, chunk in chunks if chunk.physical_type == "BYTE_ARRAY"]):
            size += sum(map(_text_size, batch.columns))
            if size > most:
                break
    return max(size, stored)


def _row_size(path: Path) -> float:
    """Estimate the bytes of a decoded row in the row group where they are most, from its size and its first rows."""
    facts = parquet.read_metadata(path)
    groups = [facts.row_group(index) for index in range(facts.num_row_groups)]
    chunks = [group.column(index) for group in groups for index in range(facts.num_columns)]
    texts = _batches(path, [chunk for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"], each=1)
    sizes = [sum(map(_text_size, batch.columns)) / len(batch) for batch in texts]
    for group in (group for group in groups if group.num_rows):
        values = sum(group.column(index).num_values for index in range(facts.num_columns))
        sizes.append(max(8 * values, group.total_byte_size) / group.num_rows)
    return max([1, *sizes])


def _batches(
    path: Path, chunks: list[parquet.ColumnChunkMetaData], each: int | None = None
) -> Iterator[pa.RecordBatch]:
    """Yield the texts as dictionaries, which stay small. Those that cannot be read so come a few rows at a time.

    Args:
        each: The most batches of one row group.
    """
    deltas = [chunk for chunk in chunks if any(name.startswith("DELTA") for name in chunk.encodings)]
    names = {chunk.path_in_schema for chunk in chunks}
    longest = max((chunk.total_uncompressed_size for chunk in deltas), default=1)
    coded = names - {chunk.path_in_schema for chunk in deltas}
    with parquet.ParquetFile(path, read_dictionary=list(coded), buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        for group in range(file.num_row_groups if names else 0):
            yield from islice(file.iter_batches(min(BATCH_ROWS, 1 + _BATCH_BYTES // longest), [group]), each)


def _text_size(values: pa.Array) -> int:
    if isinstance(values, pa.ExtensionArray):
        return _text_size(values.storage)
    if isinstance(values, pa.DictionaryArray):
        return pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0
    if isinstance(values, pa.StructArray):
        return sum(map(_text_size, values.flatten()))
    if pa.types.is_nested(values.type):
        return _text_size(values.values)
    return 0 if pa.types.is_primitive(values.type) else values.nbytes
