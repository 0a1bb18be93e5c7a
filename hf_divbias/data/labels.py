"""Class names, and labels matched to them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import ClassLabel, Dataset

from hf_divbias.data.columns import arrow_column, read_categories
from hf_divbias.errors import UserError, suggestion

UNLABELLED = -1
MOST_CLASSES = 25_000


def class_names(train: Dataset, column: str) -> list[str]:
    """Return the declared classes of the training labels, or else their sorted values."""
    feature = train.features[column]
    declared = feature.names if isinstance(feature, ClassLabel) else ()
    names = [name for name in read_categories(train, column).names if name != str(UNLABELLED) or name in declared]
    if len(names) < 2:
        raise UserError(
            f"The column {column!r} of train holds {'a single class, ' + repr(names[0]) if names else 'no class'}. "
            "A classifier needs two or more: add rows of another, or name another column with --label_column. "
            "(The label -1 means that a row has none.)"
        )
    fractional = "float" in getattr(feature, "dtype", "") and any("." in name for name in names)
    if fractional or len(names) > MOST_CLASSES:
        raise UserError(
            f"The column {column!r} holds {len(names):,} values such as {names[-1]!r}, which do not look like classes "
            f"(whole numbers or words, {MOST_CLASSES:,} at most). Name the right column with --label_column."
        )
    return list(declared or names)


def label_ids(dataset: Any, column: str, classes: Sequence[str], where: str) -> np.ndarray:
    """Return each row's place in `classes`, or -1 for a row labelled -1.

    Labels are matched by name. Integers whose names do not match are taken for the places themselves, as `Trainer`
    takes them, unless the classes are numbers too.
    """
    found = read_categories(dataset, column).complete(column, where)
    places = {str(UNLABELLED): UNLABELLED} | {name: place for place, name in enumerate(classes)}
    unknown = [name for name in found.names if name not in places]
    if not unknown:
        return np.array([places[name] for name in found.names], dtype=np.int64)[found.codes]
    values = arrow_column(dataset, column)
    named = isinstance(dataset, Dataset) and isinstance(dataset.features[column], ClassLabel)
    comparable = classes[0] != "LABEL_0" if named else classes[0].lstrip("-").isdigit()
    if pa.types.is_integer(values.type) and not comparable:
        ids = values.to_numpy().astype(np.int64)
        if ids.min() >= UNLABELLED and ids.max() < len(classes):
            return ids
        unknown = [str(ids.max() if ids.max() >= len(classes) else ids.min())]
    raise UserError(
        f"The column {column!r} of {where} holds the label {unknown[0]!r}, which is not among the classes "
        f"({', '.join(classes[:20])}).{suggestion(unknown[0], classes)} Mend or remove those rows."
    )
