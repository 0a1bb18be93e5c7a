"""The table that `predict` writes and returns."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pandas import DataFrame

from hf_divbias.data.files import Data, FileRows
from hf_divbias.data.frames import side_by_side, with_index, with_usual_types
from hf_divbias.data.spelling import column_key
from hf_divbias.data.table import frame_of
from hf_divbias.data.writing import write_table


def predictions(data: Data, read: FileRows, answers: Mapping[str, Sequence], output: Path | None) -> DataFrame:
    """Return the rows with the columns `answers`, which skipped rows lack, and write them if there is an `output`."""
    table, prefix = read.table, ""
    while {prefix + name for name in answers} & set(map(column_key, table.original)):
        prefix += "new_"
    added = {
        prefix + name: list(map(dict(zip(read.kept, values, strict=True)).get, range(len(table))))
        for name, values in answers.items()
    }
    if output:
        frame = side_by_side(with_index(table.original), frame_of(list(added), added.values()))
        write_table(output, frame, dialect=table.dialect)
    return (data if isinstance(data, DataFrame) else with_usual_types(table.original)).assign(**added)
