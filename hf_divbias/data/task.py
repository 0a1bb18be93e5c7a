"""From named splits to a checked classification task."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from datasets import ClassLabel, Dataset

from hf_divbias.data.columns import arrow_column, find_column, find_inputs, read_categories, require_column
from hf_divbias.data.labels import DEFAULT_RULES, UNLABELLED, LabelRules, class_names, label_ids
from hf_divbias.data.selection_files import Selection
from hf_divbias.errors import UserError

logger = logging.getLogger(__name__)

LABELS = "labels"
_OTHER_NAMES = {"val": "validation", "valid": "validation", "dev": "validation"}

Rows = TypeVar("Rows")


@dataclass(frozen=True)
class Task:
    """Splits that are ready for training.

    Attributes:
        splits: Each has the input columns and, except for `target`, class indices in the column `labels`. A run that
            starts from a classifier or from class names has no `train`.
        inputs: The image column, or the one or two text columns.
        left_out: For each split that had any, the number of rows that had no label or were skipped.
        columns: The name of each role's column, where there is one.
        bad_rows: A line for each row of a file that was skipped.
        asked: The splits whose rows `ask` chose.
        selection: The split of that name as it was read from tables, with each row's origin.
    """

    splits: dict[str, Dataset]
    classes: list[str]
    modality: str
    inputs: tuple[str, ...]
    left_out: dict[str, int]
    columns: dict[str, str]
    bad_rows: Sequence[str] = ()
    asked: Sequence[str] = ()
    selection: Selection | None = None

    def fingerprints(self, ids: Mapping[str, np.ndarray]) -> dict[str, str]:
        """Return a hash of each split's rows, labels, environments and groups, given the ids of its rows."""
        found = {}
        for name, rows in self.splits.items():
            columns = [read_categories(rows, own) for own in sorted({*rows.column_names} - {*self.inputs})]
            digest = hashlib.sha256(ids[name].tobytes())
            for column in columns:
                digest.update(repr(column.names).encode() + column.codes.tobytes())
            found[name] = digest.hexdigest()[:32]
        return found


def prepare_task(
    splits: Mapping[str, Dataset],
    given: Mapping[str, str | None],
    modality: str | None = None,
    needs_environment: bool = False,
    rules: LabelRules = DEFAULT_RULES,
    classes: Sequence[str] | None = None,
) -> Task:
    """Find the columns, match every split's labels to the training classes, and leave out rows with no label.

    Args:
        given: The columns that the user named, by role: text, text_pair, image, label, environment and group.
        modality: What the model reads, if one is chosen already.
        classes: Those of splits that have a target in place of training rows. `given` must then name the label.
    """
    splits, given = under_usual_names(splits, needs_train=not classes), defaultdict(lambda: None, given)
    train = splits["target" if classes else "train"]
    modality, inputs = find_inputs(train.features, modality, given["text"], given["text_pair"], given["image"])
    label = str(given["label"]) if classes else require_column("label", train.column_names, given["label"])
    if label in inputs:
        raise UserError(f"The column {label!r} cannot be both the input and the label.")
    every_column = list(dict.fromkeys(column for rows in splits.values() for column in rows.column_names))
    extras = [find_column(role, every_column, given[role]) for role in ("environment", "group")]
    extras[1] = extras[1] or extras[0]
    if needs_environment:
        require_column("environment", train.column_names, given["environment"])
    classes = list(classes or class_names(train, label, rules))
    ready, left_out = {}, {}
    for name, rows in splits.items():
        _check_columns(rows, name, inputs, () if name == "target" else (label,))
        kept = rows.select_columns([c for c in rows.column_names if c in (*inputs, *extras) and c != LABELS])
        if name != "target" and len(rows):
            ids = label_ids(rows, label, classes, name, rules)
            kept = kept.add_column(LABELS, ids, feature=ClassLabel(names=classes))
            if (ids == UNLABELLED).any():
                left_out[name] = int((ids == UNLABELLED).sum())
                logger.warning(f"Left out {left_out[name]:,} of the {len(ids):,} rows of {name}: they have no label.")
                kept = kept.select(np.flatnonzero(ids != UNLABELLED), keep_in_memory=True)
        if len(kept):
            ready[name] = kept
        else:
            logger.warning(f"The split {name} has no rows to use.")
    roles = dict(zip(("image",) if modality == "image" else ("text", "text_pair"), inputs, strict=False))
    roles |= {
        role: name for role, name in zip(("label", "environment", "group"), (label, *extras), strict=True) if name
    }
    return Task(ready, classes, modality, inputs, left_out, roles)


def under_usual_names(splits: Mapping[str, Rows], needs_train: bool = True) -> dict[str, Rows]:
    """Call `dev` and the like `validation`, and refuse splits that lack `train` or cannot name a folder."""
    renamed = {}
    for name, rows in splits.items():
        usual = _OTHER_NAMES.get(str(name).lower(), str(name))
        renamed[str(name) if usual in splits or usual in renamed else usual] = rows
    if needs_train and "train" not in renamed:
        raise UserError(f"The data set has no split called train, only: {', '.join(renamed)}. Rename one.")
    odd = [name for name in renamed if not re.fullmatch(r"\w[\w.-]*", name)]
    if odd:
        raise UserError(f"The split {odd[0]!r} needs a name of letters, digits, dots, hyphens and underscores.")
    return renamed


def _check_columns(rows: Dataset, split: str, inputs: tuple[str, ...], others: tuple[str, ...]) -> None:
    for column in (*inputs, *others):
        if column not in rows.column_names:
            raise UserError(f"The split {split} lacks the column {column!r}; it has: {', '.join(rows.column_names)}.")
    for column in inputs:
        values = arrow_column(rows, column)
        if values.null_count:
            raise UserError(
                f"The column {column!r} has no value in {values.null_count:,} rows of {split}, first in row "
                f"{values.is_null().index(True)} (counted from 0). Fill them in, or remove those rows."
            )
