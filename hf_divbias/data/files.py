"""Read users' tables and image folders into checked data sets."""

import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias
from uuid import uuid4

import pyarrow as pa
from datasets import ClassLabel, Dataset, DatasetInfo, Features, Image, Value
from pandas import DataFrame

from hf_divbias.data.columns import NO_COLUMN, require_column
from hf_divbias.data.folders import read_folder
from hf_divbias.data.formats import read_table
from hf_divbias.data.grid import Header
from hf_divbias.data.image_files import ImageFinder
from hf_divbias.data.images import Stored
from hf_divbias.data.label_columns import single_labels, with_one_label_column
from hf_divbias.data.label_tables import as_written
from hf_divbias.data.labels import (
    DEFAULT_RULES,
    ONE_CLASS,
    UNLABELLED,
    LabelRules,
    declared_classes,
    find_classes,
    joined_labels,
    match_labels,
)
from hf_divbias.data.layout import (
    ASKED,
    ROLES,
    Layout,
    check_lone_text,
    expected_names,
    find_layout,
    label_column,
    role_columns,
)
from hf_divbias.data.nesting import flattened, withdrawn_rows
from hf_divbias.data.spelling import cell_text, usual_spellings, value_key
from hf_divbias.data.spill import mend_overflow
from hf_divbias.data.splits import SplitRules, UnclearSplitsError
from hf_divbias.data.spreadsheets import conversion_hint, restored_labels
from hf_divbias.data.table import Cells, Table
from hf_divbias.data.writing import unguarded
from hf_divbias.errors import UserError, listing, suggestion

logger = logging.getLogger(__name__)

_LISTED = 10
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!)")


Data: TypeAlias = str | Path | DataFrame | Dataset
"""Rows as users give them. A path is that of a table or of a folder of images."""

Source: TypeAlias = Data | Table | list[Path]
"""Also a table that is open already, or the files that hold the parts of one."""


class UnknownLabelError(UserError):
    """Some rows have a label that is none of the model's classes."""


class _UnknownLabel(str):
    """The fault of a row with such a label. Its type selects the error to raise."""


@dataclass(frozen=True)
class FileRows:
    """The usable rows of a table.

    Attributes:
        rows: They have the reader's column names. Labels are a `ClassLabel`.
        kept: For each of them, its index in `table`.
        layout: The table's own column names.
        rejected: For each bad row that was skipped, by its index in `table`: the reason, and its inputs if it has all.
    """

    rows: Dataset
    table: Table
    kept: list[int]
    layout: Layout
    rejected: dict[int, tuple[str, list[str | Stored]]]


@dataclass
class FileReader:
    """Reads related files. The first one sets the column names, classes and spellings for the others.

    Attributes:
        given: The columns that the user named, by role.
        modality: What the model reads, if one is chosen already.
        encoding: That of all text files, or that of one as `FILE=ENCODING`, or several with commas between.
        column_names: Those of files that have no header.
        image_folder: Where the images lie that tables name.
        unnamed_columns: Whether to `join` or to `ignore` cells with no column name that follow a text.
        left_out: A line for each bad row that was skipped.
        decoding_errors: What becomes of bytes that are not of the encoding, as for `bytes.decode`.
    """

    given: Mapping[str, str | None] = field(default_factory=dict)
    modality: str | None = None
    encoding: str = "utf-8"
    skip_bad_rows: bool = False
    layout: Layout | None = None
    classes: Sequence[str] | None = None
    quiet: bool = False
    column_names: Sequence[str] = ()
    image_folder: str | Path | None = None
    unnamed_columns: str | None = None
    label_rules: LabelRules = DEFAULT_RULES
    split_rules: SplitRules = field(default_factory=SplitRules)
    left_out: list[str] = field(default_factory=list)
    decoding_errors: str = "strict"
    _spellings: dict[str, str] = field(default_factory=dict)

    def read(
        self,
        data: Source,
        labels: str = "all",
        needs_environment: bool = False,
        name: str = "rows",
        split: str | None = None,
    ) -> FileRows:
        """Read a table or a folder of images.

        Args:
            labels: Whether `all` rows must have one, only those count that have (`some`), or `none` is read.
            name: What messages call rows that are in no file.
            split: The rows to take, if a column divides the table into splits. By default, all.
        """
        table = self.open(data, labels != "none", name)
        table = self.rows_of(table, split) if split else table
        table = self._with_label_column(table) if labels != "none" else table
        first, finder = self.layout is None, ImageFinder(table, self.image_folder)
        own = self.find_layout(table, finder)
        if needs_environment and "environment" not in own.columns:
            require_column("environment", list(table.columns), self.given.get("environment"))
        table = mend_overflow(table, own, self.unnamed_columns)
        faults = dict(table.faults)
        columns: dict[str, Cells] = {}
        unlabelled: set[int] = set()
        if labels != "none":
            learning = first and self.classes is None and self.given.get("text_pair") != NO_COLUMN
            columns["label"], unlabelled = self._labels(table, own, labels == "some", faults)
            if learning:
                check_lone_text(table, own, columns["label"], bool(self.given.get("text")))
        self._add_columns(
            table, own, columns, faults, partial(finder.checked, quiet=self.quiet), needs_environment=needs_environment
        )
        rejected = {}
        for index, line in self._report_faults(
            table, {n: fault for n, fault in faults.items() if n not in unlabelled}
        ).items():
            inputs = [columns[role][index] for role in ROLES[:3] if role in columns]
            rejected[index] = (
                line,
                inputs if all(inputs) and not _HALF_CHARACTER.search(str(inputs[0]) + str(inputs[-1])) else [],
            )
        kept = [index for index in range(len(table)) if index not in faults and index not in unlabelled]
        if not kept:
            raise UserError(f"{table.path} has no row to use{': none has a label' if unlabelled else ''}.")
        return FileRows(self._dataset(columns, kept), table, kept, own, rejected)

    def read_batch(self, table: Table, own: Layout, faults: dict[int, str], decode: bool) -> FileRows:
        """Read some rows of a file without their labels. Bad rows are added to `faults`, which the caller reports.

        Args:
            own: The file's layout.
            decode: Whether images are tried, which need be done only once.
        """
        finder = ImageFinder(table, self.image_folder)
        columns: dict[str, Cells] = {}
        self._add_columns(
            table, own, columns, faults, partial(finder.checked, quiet=self.quiet) if decode else finder.find
        )
        kept = [index for index in range(len(table)) if index not in faults]
        return FileRows(self._dataset(columns, kept), table, kept, own, {})

    def find_layout(self, table: Table, finder: ImageFinder) -> Layout:
        """Return a table's own column for each role. Roles that no earlier table had are added to `layout`."""
        own = find_layout(table, self.given, self.modality, self.layout, finder)
        self.layout = Layout({**own.columns, **self._names})
        return own

    def report_bad_rows(self, path: Path, rows: int, lines: list[str], kind: type[UserError] = UserError) -> None:
        """Refuse the bad rows among so many, which `lines` describe, or list them if they may be skipped."""
        count = f"{len(lines):,} of the {rows:,} rows of {path}"
        if lines and not self.skip_bad_rows:
            listed = listing(f"{count} cannot be used:", lines, _LISTED)
            raise kind(f"{listed}\nMend them, or leave them out with --skip_bad_rows.")
        if lines:
            logger.warning("\n  ".join([f"Left out {count}:", *lines]))
            self.left_out += lines

    def open(self, data: Source, labelled: bool = True, name: str = "rows") -> Table:
        """Return the unchecked table. `labelled` says whether a folder of images must give labels too."""
        table = as_written(self._open(data, labelled, Path(f"<{name}>")))
        if not len(table):
            raise UserError(f"{table.path} has no rows below its header.")
        return table

    def divide(self, table: Table) -> dict[str, Table]:
        """Return the splits into which one of a table's columns divides it, or nothing if none does."""
        taken = role_columns(table, self.given, self.layout)
        found = None if ASKED in table.columns else self.split_rules.divide(table.columns, taken, table.path)
        if found is None:
            return {}
        column, parts = found
        rest = {name: cells for name, cells in table.columns.items() if name != column or name in taken}
        return {split: replace(table, columns=rest).take(indices) for split, indices in parts.items()}

    def rows_of(self, table: Table, split: str) -> Table:
        """Return the rows that a table marks as this split, or all if it marks none. Any rows may be a target."""
        try:
            parts = self.divide(table)
        except UnclearSplitsError:
            if split == "target":
                return table
            raise
        if split in parts:
            if others := len(table) - len(parts[split]):
                logger.warning(
                    f"{table.path}: only its {split} rows are read as such, and not the other {others:,}. To read "
                    f"all, give --split_column {NO_COLUMN}."
                )
            return parts[split]
        if "train" in parts and split != "target":
            raise UserError(
                f"{table.path} is given for {split}, but marks its rows as {', '.join(parts)}. Say which to take "
                f"with --split_values VALUE={split}, or take all with --split_column {NO_COLUMN}."
            )
        return table

    def has_labels(self, table: Table) -> bool:
        """Say whether any row has a label. The classes must be known."""
        table = self._with_label_column(table)
        column = label_column(table, self.given, self.layout)
        texts = set(map(cell_text, single_labels(table.columns[column], {}))) - {""} if column else set()
        ids = match_labels(texts, self.classes or (), self.label_rules)
        if table.path.is_dir() and len(texts) == 1 and not ids:  # One folder for all, such as test/unknown.
            return False
        return any(ids.get(text) != UNLABELLED for text in texts)

    def expected_names(self) -> set[str]:
        """Return the keys of the names that a header is likely to hold."""
        return expected_names(self.given, self._names, {"split": self.split_rules.column})

    def _open(self, data: Source, labelled: bool, name: Path) -> Table:
        known = self.expected_names()
        if isinstance(data, Table):
            return data
        if isinstance(data, DataFrame | Dataset):
            opener = Table.from_dataset if isinstance(data, Dataset) else Table.from_frame
            return flattened(opener(name, data, known), known)
        if isinstance(data, list) and data and all(isinstance(part, Path) for part in data):
            return Table.joined([self._open(part, labelled, name) for part in data])
        if not isinstance(data, str | Path):
            raise UserError(f"{name} is a {type(data).__name__}, but must be a DataFrame, a Dataset or a path.")
        if Path(data).expanduser().is_dir():
            label = self.given.get("label") or self._names.get("label")
            return read_folder(Path(data).expanduser(), labelled, label, lambda path: self._open(path, True, name))
        return flattened(read_table(data, Header(known, self.column_names), self.encoding, self.decoding_errors), known)

    def _with_label_column(self, table: Table) -> Table:
        name = self.given.get("label")
        if label_column(table, self.given, self.layout) or (name and "," not in name):
            return table
        if name and self.classes and not any(part in table.columns for part in name.split(",")):
            return table
        return with_one_label_column(table, name, role_columns(table, self.given, self.layout), self.classes or ())

    @property
    def _names(self) -> Mapping[str, str]:
        return self.layout.columns if self.layout else {}

    def _add_columns(
        self,
        table: Table,
        own: Layout,
        columns: dict[str, Cells],
        faults: dict[int, str],
        images: Callable[[str, dict[int, str]], Cells],
        needs_environment: bool = False,
    ) -> None:
        """Add the cells of each role but the label, unless its column is read already."""
        for role, column in own.columns.items():
            if role == "image":
                columns[role] = images(column, faults)
            elif role != "label" and self._names[role] not in map(self._names.get, columns):
                needed = role != "group" and (role != "environment" or needs_environment)
                columns[role] = self._column(table, role, column, needed, faults)

    def _dataset(self, columns: Mapping[str, Cells], kept: Sequence[int]) -> Dataset:
        names = self._names
        kinds = {"label": ClassLabel(names=list(self.classes or ())), "image": Image()}
        features = Features({names[role]: kinds.get(role, Value("large_string")) for role in columns})
        values = {names[role]: [cells[index] for index in kept] for role, cells in columns.items()}
        arrow = pa.Table.from_pydict(values, schema=features.arrow_schema)
        return Dataset(arrow, DatasetInfo(features=features), fingerprint=uuid4().hex)

    def _column(self, table: Table, role: str, column: str, needed: bool, faults: dict[int, str]) -> Cells:
        texts = _texts(table, column, table.columns[column], faults)
        for index, text in enumerate(texts):
            if needed and not text:
                faults.setdefault(index, f"the column {column!r} is empty")
        if role.startswith("text"):
            return texts
        if self.label_rules.exact:
            return [text or None for text in texts]
        self._spellings = usual_spellings(texts) | self._spellings
        return [self._spellings.get(value_key(text)) for text in texts]

    def _labels(self, table: Table, own: Layout, optional: bool, faults: dict[int, str]) -> tuple[list[int], set[int]]:
        """Return each row's class index, and the indices of the rows that have no label and need none."""
        column = own.columns.get("label")
        if column is None or column in own.inputs:
            raise UserError(
                f"{table.path}: no label column was found among: {', '.join(table.columns)}. "
                "Name it with --label_column."
            )
        declared = table.declared.get(column)
        withdrawn = set() if ASKED in table.columns else withdrawn_rows(table, column)
        cells = [None if index in withdrawn else cell for index, cell in enumerate(table.columns[column])]
        texts = _texts(table, column, cells if declared else single_labels(cells, faults), faults)
        rules = self.label_rules
        if not declared:
            texts = restored_labels(texts, self.classes, rules, table.path)
        optional = optional or bool(declared) or ASKED in table.columns or column == table.label
        optional = optional or [] in table.columns[column]  # How labelling tools export a row that was skipped.
        for index, text in enumerate(texts):
            empty = not text and not optional and index not in withdrawn
            if (empty or _SPREADSHEET_ERROR.fullmatch(text)) and not rules.names_missing(text):
                faults.setdefault(index, f"the label is {text or 'empty'}")
        if self.classes is None:
            self.classes = self._find_classes(table, column, texts, faults)
        ids = {"": UNLABELLED} | match_labels({*texts} - {""}, self.classes, rules)
        unlabelled = {index for index, text in enumerate(texts) if ids.get(text) == UNLABELLED} - faults.keys()
        self._log_labels(table, ids, [texts[index] for index in unlabelled])
        _mark_unknown(texts, ids, self.classes, faults)
        return [ids.get(text, UNLABELLED) for text in texts], unlabelled

    def _find_classes(self, table: Table, column: str, texts: Sequence[str], faults: dict[int, str]) -> list[str]:
        rules = self.label_rules
        if column in table.declared:
            names = list(map(cell_text, table.declared[column]))
            return declared_classes(names, texts, column, table.path, rules)
        joined = joined_labels({*texts}) if self.skip_bad_rows and not rules.exact else {}
        for index in (index for index, text in enumerate(texts) if text in joined):
            faults.setdefault(index, f"the label {texts[index]!r} joins several, but {ONE_CLASS}")
        usable = [text for index, text in enumerate(texts) if index not in faults]
        if len({*usable}) < 2 and not self.skip_bad_rows:
            self._report_faults(table, faults)
        return find_classes(usable, column, table.path, rules)

    def _log_labels(self, table: Table, ids: Mapping[str, int], missing: Sequence[str]) -> None:
        classes = self.classes or ()
        if respelled := [f"{text!r} as {classes[n]!r}" for text, n in ids.items() if n >= 0 and text != classes[n]]:
            logger.info(f"{table.path}: read the label {', '.join(sorted(respelled)[:_LISTED])}.")
        if missing:
            marks = f" ({', '.join(map(repr, sorted({*missing} - {''})))})" if any(missing) else ""
            logger.warning(
                f"{table.path}: {len(missing):,} of {len(table):,} rows have no label{marks}, and are left out."
            )

    def _report_faults(self, table: Table, faults: Mapping[int, str]) -> dict[int, str]:
        """Refuse bad rows or, if they may be skipped, return a line that describes each."""
        lines = [f"{table.where(index)}: {faults[index]}" for index in sorted(faults)]
        kind = UnknownLabelError if _UnknownLabel in map(type, faults.values()) else UserError
        self.report_bad_rows(table.path, len(table), lines, kind)
        return dict(zip(sorted(faults), lines, strict=True))


def _mark_unknown(
    labels: Sequence[str], known: Collection[str], classes: Sequence[str], faults: dict[int, str]
) -> None:
    unknown = [label for label in dict.fromkeys(labels) if label not in known]
    hints = {label: conversion_hint(label, classes) or suggestion(label, classes) for label in unknown[:_LISTED]}
    for index, label in enumerate(labels):
        if label not in known:
            fault = f"the label {label!r} is not among the training classes ({', '.join(classes[:20])})."
            faults.setdefault(index, _UnknownLabel(fault + hints.get(label, "")))


def _texts(table: Table, column: str, cells: Cells, faults: dict[int, str]) -> list[str]:
    texts = []
    for index, cell in enumerate(cells):
        text = cell_text(cell)
        if isinstance(cell, list | dict | bytes):
            faults.setdefault(index, f"the column {column!r} holds a {type(cell).__name__}, not one text or number")
        elif not text.isascii() and _HALF_CHARACTER.search(text):
            faults.setdefault(index, f"the column {column!r} holds half of a character, such as an emoji cut in two")
        texts.append(unguarded(text).strip() if ASKED in table.columns else text)
    return texts
