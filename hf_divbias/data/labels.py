"""Class names, and labels matched to them."""

import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import ClassLabel, Dataset

from hf_divbias.data.columns import arrow_column, read_categories
from hf_divbias.data.spelling import usual_spellings, value_key
from hf_divbias.errors import UserError, suggestion

logger = logging.getLogger(__name__)

UNLABELLED = -1
MOST_CLASSES = 25_000


def find_classes(labels: Iterable[str], column: str, where: object) -> list[str]:
    """Return the classes of the training labels. -1 is one of them only on a scale such as -1, 0, 1."""
    spellings = usual_spellings(labels)
    if not ({*spellings} <= {"-1", "0", "1"} or "-2" in spellings):
        spellings.pop(str(UNLABELLED), None)
    elif "-1" in spellings:
        logger.info(f"{where}: -1 is read as a class. If it stands for no label, remove those rows.")
    fractions = sum(bool(re.fullmatch(r"-?\d*[.,]\d+", key)) for key in spellings)
    if len(spellings) > MOST_CLASSES or fractions > 20:
        raise UserError(
            f"{where}: the column {column!r} holds {len(spellings):,} values, which do not look like classes "
            f"(whole numbers or words, {MOST_CLASSES:,} at most). Name the right column with --label_column."
        )
    if len(spellings) < 2:
        held = f"a single class, {next(iter(spellings.values()))!r}" if spellings else "no label"
        raise UserError(f"{where}: the column {column!r} holds {held}. A classifier needs two or more classes.")
    return list(spellings.values())


def class_names(train: Dataset, column: str) -> list[str]:
    """Return the classes that a data set declares, or else those that its labels give."""
    found, feature = read_categories(train, column), train.features[column]
    labels = [found.names[code] for code in found.codes if code >= 0]
    if isinstance(feature, ClassLabel) and len({*labels} - {str(UNLABELLED)}) > 1:
        return list(feature.names)
    return find_classes(labels, column, "train")


def match_labels(labels: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Return the class index of each label that is a class in some spelling."""
    by_key = {value_key(name): index for index, name in enumerate(classes)}
    by_key |= {str(index): index for index, name in enumerate(classes) if name == f"LABEL_{index}"}
    exact = {name: index for index, name in enumerate(classes)}
    return {text: exact.get(text, by_key[value_key(text)]) for text in labels if value_key(text) in by_key}


def label_ids(dataset: Any, column: str, classes: Sequence[str], where: str) -> np.ndarray:
    """Return each row's index in `classes`, or -1 for a row labelled -1.

    Labels are matched by name. Integers whose names do not match are taken for the indices themselves, as `Trainer`
    takes them, unless the classes are numbers too.
    """
    found = read_categories(dataset, column).complete(column, where)
    indices = {str(UNLABELLED): UNLABELLED} | match_labels(found.names, classes)
    unknown = [name for name in found.names if name not in indices]
    if not unknown:
        return np.array([indices[name] for name in found.names], dtype=np.int64)[found.codes]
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
