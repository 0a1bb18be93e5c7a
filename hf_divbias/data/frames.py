"""DataFrames that hand a user's columns back with their names, values and types."""

from collections.abc import Iterable, Sequence

from pandas import ArrowDtype, DataFrame, Series, concat

from hf_divbias.data.spelling import column_key
from hf_divbias.data.table import cells_of


def with_index(frame: DataFrame) -> DataFrame:
    """Turn an index that has a name, such as an id, into a column."""
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return frame.reset_index(named) if named else frame


def free_names(names: Sequence[str], taken: Iterable[object]) -> list[str]:
    """Return the names of columns to add, all with `new_` before them if a table has one of them already."""
    keys, found = set(map(column_key, taken)), list(names)
    while keys.intersection(map(column_key, found)):
        found = [f"new_{name}" for name in found]
    return found


def side_by_side(*frames: DataFrame) -> DataFrame:
    """Join frames by position, whatever their indices."""
    return concat([frame.reset_index(drop=True) for frame in frames], axis=1)


def with_usual_types(frame: DataFrame) -> DataFrame:
    """Give columns the types that pandas would, unless a gap would turn whole numbers into floats."""
    frame = frame.reset_index(drop=True).set_axis(list(frame), axis=1)
    for index, (_, column) in enumerate(list(frame.items())):
        if column.dtype == object or isinstance(column.dtype, ArrowDtype):
            plain = Series(cells_of(column), dtype=object)
            frame.isetitem(index, plain if plain.hasnans else plain.infer_objects())
    return frame
