"""Parquet files, with columns of any type, and their size once they are decoded."""

from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Features
from pyarrow import parquet

from hf_divbias.data.table import Table

_BATCH_BYTES, _BATCH_ROWS = 2**27, 2**16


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


def _batches(path: Path, chunks: list[parquet.ColumnChunkMetaData]) -> Iterator[pa.RecordBatch]:
    """Yield the texts as dictionaries, which stay small. Those that cannot be read so come a few rows at a time."""
    deltas = [chunk for chunk in chunks if any(name.startswith("DELTA") for name in chunk.encodings)]
    names = {chunk.path_in_schema for chunk in chunks}
    longest = max((chunk.total_uncompressed_size for chunk in deltas), default=1)
    coded = names - {chunk.path_in_schema for chunk in deltas}
    with parquet.ParquetFile(path, read_dictionary=list(coded)) as file:
        for group in range(file.num_row_groups if names else 0):
            yield from file.iter_batches(min(_BATCH_ROWS, 1 + _BATCH_BYTES // longest), [group])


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
