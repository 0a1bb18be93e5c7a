"""Read the rows of every split, from files or from a data set, into a checked task."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from datasets import ClassLabel, Dataset, Value

from hf_divbias.data.columns import arrow_column, find_column, named
from hf_divbias.data.dataset_files import MOST_LOADED_BYTES
from hf_divbias.data.files import FileReader, FileRows, Source
from hf_divbias.data.folders import NoClassFoldersError
from hf_divbias.data.layout import ASKED, Layout, role_columns
from hf_divbias.data.selection_files import read_selection, several
from hf_divbias.data.table import Table
from hf_divbias.data.task import Task, prepare_task, under_usual_names
from hf_divbias.errors import UserError

logger = logging.getLogger(__name__)

_SAMPLED_ROWS = 2000

Rows = TypeVar("Rows", Table, Dataset)


def read_dataset(
    reader: FileReader, sources: Mapping[str, Source], needs_environment: bool
) -> tuple[Task, FileRows | None]:
    """Like `read_task`, for a folder or a Hub id. Splits that are large or declare their classes stay on disk."""
    sources = under_usual_names(sources)
    if not _stays_on_disk(reader, sources):
        return read_task(reader, sources, needs_environment, bundled=True)
    splits = _mapped_splits(reader, sources)
    return prepare_task(splits, reader.given, reader.modality, needs_environment, reader.label_rules), None


def read_task(
    reader: FileReader,
    sources: Mapping[str, Source],
    needs_environment: bool,
    bundled: bool,
    new_classes: Sequence[str] = (),
) -> tuple[Task, FileRows | None]:
    """Read every split, the training rows first. The target's whole table comes too.

    If the reader knows the classes already, there may be a target in place of the training rows.

    Args:
        bundled: Whether the splits came together as one data set, and were not each named by the user. Such a
            split may lack labels.
        new_classes: Those that the rows of `selection` may have beside the training classes.
    """
    further: list[Source] = []
    if "selection" in sources and not bundled:
        first, *further = several(sources["selection"])
        sources = {**sources, "selection": first}
    if reader.classes and "train" not in sources:
        found = {"target": _first_target(reader, sources["target"])}
        others = {split: source for split, source in sources.items() if split != "target"}
        tables = _given_apart(reader, under_usual_names(others, needs_train=False), bundled)
    else:
        sources = under_usual_names(sources)
        tables = _tables(reader, sources, bundled)
        found = {"train": reader.read(tables.pop("train"), "all", needs_environment)}
    assert reader.layout is not None
    tables, selection = _usable(tables, () if bundled else sources, reader.has_labels), None
    for split, table in tables.items():
        if split == "selection":
            more = [reader.rows_of(reader.open(one, name=f"{split} {n}"), split) for n, one in enumerate(further, 2)]
            selection = read_selection(reader, [table, *more], found.get("target"), new_classes)
        else:
            found[split] = reader.read(table, "none" if split == "target" else "all")
    splits, given = {split: read.rows for split, read in found.items()}, {**reader.given, **reader.layout.columns}
    if selection and len(selection.known):
        splits = {split: splits.get(split, selection.known) for split in (*found.keys() - tables.keys(), *tables)}
    task = prepare_task(splits, given, classes=None if "train" in found else reader.classes)
    left_out = {split: count for split, read in found.items() if (count := len(read.table) - len(read.kept))}
    asked = [split for split, read in found.items() if ASKED in read.table.columns]
    if selection:
        left_out |= {"selection": selection.left_out} if selection.left_out else {}
        asked += ["selection"] * any(origin.asked for origin in selection.origins)
    task = replace(task, left_out=left_out, bad_rows=reader.left_out, asked=asked, selection=selection)
    return task, found.get("target")


def _first_target(reader: FileReader, source: Source) -> FileRows:
    """Read the target as the table that names the columns. It need not have the one that labels will stand in."""
    table, given = reader.open(source, False, "target"), reader.given
    reader.split_rules.require_in(list(table.columns))
    label = given.get("label")
    reader.given = {**given, "label": named(label, list(table.columns)) if label else None}
    found = reader.read(reader.rows_of(table, "target"), "none")
    reader.given, reader.layout = given, Layout({"label": label or "label", **found.layout.columns})
    return found


def find_target(reader: FileReader, sources: Mapping[str, Source], bundled: bool) -> Source | None:
    """Return the rows that were taken as the target. The reader must know the classes that it found."""
    if "target" in sources:
        return reader.rows_of(reader.open(sources["target"], False, "target"), "target")
    sources = under_usual_names(sources)
    if bundled and _stays_on_disk(reader, sources):
        return _mapped_splits(reader, sources).get("target")
    tables = _tables(reader, sources, bundled)
    return _usable(tables, ("train",) if bundled else sources, reader.has_labels).get("target")


def _tables(reader: FileReader, sources: Mapping[str, Source], bundled: bool) -> dict[str, Table]:
    """Open each source, and add the splits that a column of the training rows marks."""
    train = reader.open(sources["train"], name="train")
    reader.split_rules.require_in(list(train.columns))
    parts = reader.divide(train)
    tables = {"train": _training_part(parts, train.path) if parts else train}
    return _with_parts(tables | _given_apart(reader, sources, bundled), parts, train.path)


def _given_apart(reader: FileReader, sources: Mapping[str, Source], bundled: bool) -> dict[str, Table]:
    return {
        split: reader.rows_of(_open(reader, source, split, bundled), split)
        for split, source in sources.items()
        if split != "train" and not (isinstance(source, Dataset) and bundled and not len(source))
    }


def _open(reader: FileReader, source: Source, split: str, bundled: bool) -> Table:
    try:
        return reader.open(source, split != "target", split)
    except NoClassFoldersError:
        if not bundled:
            raise
        return reader.open(source, False, split)


def _training_part(parts: Mapping[str, Rows], where: object) -> Rows:
    if "train" not in parts:
        raise UserError(
            f"{where} is given for training, but marks its rows as {', '.join(parts)}. Say which to learn from with "
            "--split_values VALUE=train, or take all with --split_column none."
        )
    return parts["train"]


def _with_parts(splits: Mapping[str, Rows], parts: Mapping[str, Rows], where: object) -> dict[str, Rows]:
    for split in (split for split in parts if split in splits and split != "train"):
        logger.warning(f"{where}: its {len(parts[split]):,} {split} rows are left out, since {split} is given apart.")
    return {**splits, **{split: rows for split, rows in parts.items() if split not in splits}}


def _usable(splits: Mapping[str, Rows], required: Collection[str], labelled: Callable[[Rows], bool]) -> dict[str, Rows]:
    """Use an unlabelled test split as the target, and skip any other unlabelled split."""
    usable = {}
    for split, rows in splits.items():
        if split == "target" or split in required or labelled(rows):
            usable[split] = rows
        elif split == "test" and "target" not in splits:
            logger.warning(f"The {len(rows):,} rows of test have no labels, so they serve as target rows.")
            usable["target"] = rows
        else:
            logger.warning(f"The {len(rows):,} rows of {split} have no labels, and are passed over.")
    return usable


def _label_of(reader: FileReader, rows: Dataset) -> str | None:
    name = reader.given.get("label")
    return named(name, rows.column_names) if name else find_column("label", rows.column_names)


def _stays_on_disk(reader: FileReader, sources: Mapping[str, Source]) -> bool:
    """Say whether to leave the data on disk: it declares its classes, or is too large for memory."""
    splits = {split: rows for split, rows in sources.items() if isinstance(rows, Dataset)}
    if len(splits) < len(sources):
        return False
    train = splits["train"]
    declared = isinstance(train.features.get(_label_of(reader, train)), ClassLabel) and not reader.skip_bad_rows
    return declared or sum(rows.data.nbytes for rows in splits.values()) > MOST_LOADED_BYTES


def _mapped_splits(reader: FileReader, splits: Mapping[str, Dataset]) -> dict[str, Dataset]:
    """Apply a split column and the rules for unlabelled splits to data on disk, without copying it."""
    train = splits["train"]
    reader.split_rules.require_in(train.column_names)
    if parts := _mapped_parts(reader, train):
        splits = _with_parts({**splits, "train": _training_part(parts, "train")}, parts, "train")

    def labelled(rows: Dataset) -> bool:
        column = _label_of(reader, rows)
        if column is None or not len(rows):
            return not len(rows)
        values = arrow_column(rows, column)
        hidden = isinstance(rows.features[column], ClassLabel) and (values.to_numpy() < 0).all()
        return not hidden and values.null_count < len(rows)

    return _usable(splits, ("train",), labelled)


def _mapped_parts(reader: FileReader, train: Dataset) -> dict[str, Dataset]:
    plain = train.select_columns(
        [name for name, kind in train.features.items() if isinstance(kind, Value | ClassLabel)]
    )
    indices = range(0, len(plain), 1 + len(plain) // _SAMPLED_ROWS)
    sample = Table.from_dataset(Path("train"), plain.select(indices, keep_in_memory=True), ())
    column = reader.split_rules.find(sample.columns, role_columns(sample, reader.given, reader.layout))
    if column is None:
        return {}
    whole = Table.from_dataset(Path("train"), plain.select_columns(named(column, plain.column_names)), ())
    _, parts = reader.split_rules.divide(whole.columns, (), "train") or (column, {})
    return {split: train.select(own, keep_in_memory=True) for split, own in parts.items()}
