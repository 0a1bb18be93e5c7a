"""Users' tables and image folders as checked data sets."""

import logging
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias
from uuid import uuid4

import pyarrow as pa
from datasets import ClassLabel, Dataset, DatasetInfo, Features, Image, Value
from pandas import DataFrame
from tqdm.auto import tqdm

from hf_divbias.data.columns import require_column
from hf_divbias.data.folders import read_folder
from hf_divbias.data.formats import read_table
from hf_divbias.data.images import Stored, fault_of
from hf_divbias.data.labels import UNLABELLED, find_classes, match_labels
from hf_divbias.data.layout import ASKED, Layout, expected_names, find_layout, is_embedded
from hf_divbias.data.spelling import cell_text, usual_spellings, value_key
from hf_divbias.data.table import Table
from hf_divbias.data.writing import unguarded
from hf_divbias.errors import UserError, suggestion

logger = logging.getLogger(__name__)

_LISTED = 10
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!)")


Data: TypeAlias = str | Path | DataFrame | Dataset
"""Rows as users give them. A path is that of a table or of a folder of images."""


class UnknownLabelError(UserError):
    """Some rows have a label that is none of the model's classes."""


class _UnknownLabel(str):
    """The fault of such a row."""


@dataclass(frozen=True)
class FileRows:
    """The usable rows of a table.

    Attributes:
        rows: They have the reader's column names. Labels are a `ClassLabel`.
        kept: For each of them, its index in `table`.
        layout: The table's own column names.
    """

    rows: Dataset
    table: Table
    kept: list[int]
    layout: Layout


@dataclass
class FileReader:
    """Reads files that belong together. The first one settles the column names, classes and spellings for the rest.

    Attributes:
        given: The columns that the user named, by role.
        modality: What the model reads, if one is chosen already.
        left_out: A line for each bad row that was skipped.
    """

    given: Mapping[str, str | None] = field(default_factory=dict)
    modality: str | None = None
    encoding: str = "utf-8"
    skip_bad_rows: bool = False
    layout: Layout | None = None
    classes: Sequence[str] | None = None
    quiet: bool = False
    left_out: list[str] = field(default_factory=list)
    _spellings: dict[str, str] = field(default_factory=dict)

    def read(self, data: Data, labels: str = "all", needs_environment: bool = False, name: str = "rows") -> FileRows:
        """Read a table or a folder of images.

        Args:
            labels: Whether `all` rows must have one, only those count that have (`some`), or `none` is read.
            name: What messages call rows that are in no file.
        """
        table = self._open(data, labels != "none", Path(f"<{name}>"))
        if not len(table):
            raise UserError(f"{table.path} has no rows below its header.")
        own = find_layout(table, self.given, self.modality, self.layout)
        if needs_environment and "environment" not in own.columns:
            require_column("environment", list(table.columns), self.given.get("environment"))
        names = {**own.columns, **(self.layout.columns if self.layout else {})}
        self.layout = Layout(names)
        faults, columns, features = dict(table.faults), {}, {}
        unlabelled: set[int] = set()
        if labels != "none":
            optional = labels == "some" or ASKED in table.columns
            ids, unlabelled = self._labels(table, own, optional, faults)
            columns[names["label"]], features[names["label"]] = ids, ClassLabel(names=list(self.classes or ()))
        for role, column in own.columns.items():
            if role != "label" and names[role] not in columns:
                needed = role != "group" and (role != "environment" or needs_environment)
                columns[names[role]] = self._column(table, role, column, needed, faults)
                features[names[role]] = Image() if role == "image" else Value("large_string")
        self._judge(table, {index: fault for index, fault in faults.items() if index not in unlabelled})
        kept = [index for index in range(len(table)) if index not in faults and index not in unlabelled]
        if not kept:
            raise UserError(f"{table.path} has no row to use{': none has a label' if unlabelled else ''}.")
        described = Features(features)
        values = {column: [cells[index] for index in kept] for column, cells in columns.items()}
        arrow = pa.Table.from_pydict(values, schema=described.arrow_schema)
        return FileRows(Dataset(arrow, DatasetInfo(features=described), fingerprint=uuid4().hex), table, kept, own)

    def _open(self, data: Data, labelled: bool, name: Path) -> Table:
        if isinstance(data, DataFrame | Dataset):
            return Table.from_dataset(name, data) if isinstance(data, Dataset) else Table.from_frame(name, data)
        if not isinstance(data, str | Path):
            raise UserError(f"{name} is a {type(data).__name__}, but must be a DataFrame, a Dataset or a path.")
        if Path(data).expanduser().is_dir():
            return read_folder(Path(data).expanduser(), labelled)
        return read_table(data, expected_names(self.given, self.layout.columns if self.layout else {}), self.encoding)

    def _column(self, table: Table, role: str, column: str, needed: bool, faults: dict[int, str]) -> list[Any]:
        if role == "image":
            return self._images(table, column, faults)
        texts = _texts(table, column, faults)
        for index in (index for index, text in enumerate(texts) if needed and not text):
            faults.setdefault(index, f"the column {column!r} is empty")
        if role.startswith("text"):
            return texts
        self._spellings = usual_spellings(texts) | self._spellings
        return [self._spellings.get(value_key(text)) for text in texts]

    def _images(self, table: Table, column: str, faults: dict[int, str]) -> list[Stored]:
        cells = table.columns[column]
        images = [_stored(cell, table.path) for cell in cells]
        with ThreadPoolExecutor(4) as pool:
            checks = pool.map(fault_of, images)
            for index, fault in enumerate(tqdm(checks, "Checking images", len(cells), disable=self.quiet, delay=2)):
                name = "the image" if is_embedded(cells[index]) else cell_text(cells[index])
                if fault:
                    faults.setdefault(index, f"{name}: {fault}" if name else f"the column {column!r} is empty")
        return images

    def _labels(self, table: Table, own: Layout, optional: bool, faults: dict[int, str]) -> tuple[list[int], set[int]]:
        """Return each row's class index, and the indices of the rows that have no label and need none."""
        column = own.columns.get("label")
        if column is None or column in own.inputs:
            raise UserError(
                f"{table.path}: no label column was found among: {', '.join(table.columns)}. "
                "Name it with --label_column."
            )
        texts = _texts(table, column, faults)
        for index, text in enumerate(texts):
            if _SPREADSHEET_ERROR.fullmatch(text) or not (text or optional):
                faults.setdefault(index, f"the label is {text or 'empty'}")
        if self.classes is None:
            usable = (text for index, text in enumerate(texts) if index not in faults)
            self.classes = find_classes(usable, column, table.path)
        ids, exact = dict.fromkeys(texts, UNLABELLED) | match_labels({*texts}, self.classes), {*self.classes}
        if respelled := [f"{text!r} as {self.classes[n]!r}" for text, n in ids.items() if n >= 0 and text not in exact]:
            logger.info(f"{table.path}: read the label {', '.join(respelled[:_LISTED])}.")
        unlabelled = {p for p, text in enumerate(texts) if ids[text] < 0 and value_key(text) in ("", str(UNLABELLED))}
        unlabelled -= faults.keys()
        if unlabelled:
            logger.warning(f"{table.path}: {len(unlabelled):,} of {len(table):,} rows have no label, and are left out.")
        unknown = [text for text in ids if ids[text] < 0]
        hints = {text: suggestion(text, self.classes) for text in unknown[:_LISTED]}
        for index in (index for index, text in enumerate(texts) if ids[text] < 0 and index not in unlabelled):
            lacking = f"the label {texts[index]!r} is not among the training classes ({', '.join(self.classes[:20])})"
            faults.setdefault(index, _UnknownLabel(f"{lacking}.{hints.get(texts[index], '')}"))
        return [ids[text] for text in texts], unlabelled

    def _judge(self, table: Table, faults: Mapping[int, str]) -> None:
        lines = [f"{table.where(index)}: {faults[index]}" for index in sorted(faults)]
        count = f"{len(lines):,} of the {len(table):,} rows of {table.path}"
        if lines and not self.skip_bad_rows:
            more = [f"and {len(lines) - _LISTED:,} more"] * (len(lines) > _LISTED)
            listing = "\n  ".join([f"{count} cannot be used:", *lines[:_LISTED], *more])
            kind = UnknownLabelError if _UnknownLabel in map(type, faults.values()) else UserError
            raise kind(f"{listing}\nMend them, or leave them out with --skip_bad_rows.")
        if lines:
            logger.warning("\n  ".join([f"Left out {count}:", *lines]))
            self.left_out += lines


def _texts(table: Table, column: str, faults: dict[int, str]) -> list[str]:
    texts = []
    for index, cell in enumerate(table.columns[column]):
        text = cell_text(cell)
        if isinstance(cell, list | dict | bytes):
            faults.setdefault(index, f"the column {column!r} holds a {type(cell).__name__}, not one text or number")
        elif not text.isascii() and re.search("[\ud800-\udfff]", text):
            faults.setdefault(index, f"the column {column!r} holds half of a character, such as an emoji cut in two")
        texts.append(unguarded(text) if ASKED in table.columns else text)
    return texts


def _stored(cell: Any, source: Path) -> Stored:
    """Return an image. A path counts from the folder, or the table's folder, or else from the working directory."""
    content = cell if isinstance(cell, bytes) else cell["bytes"] if is_embedded(cell) else None
    if content is not None:
        return {"bytes": content, "path": None}
    if source.is_dir() and isinstance(cell, str):
        return {"bytes": None, "path": str((source / cell).absolute())}
    name = str((cell["path"] if is_embedded(cell) else cell) or "").strip()
    paths = [
        base / Path(form).expanduser() for base in (source.parent, Path()) for form in (name, name.replace("\\", "/"))
    ]
    return {"bytes": None, "path": str(next(filter(_exists, paths), paths[0]).absolute())}


def _exists(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # A long text is no name of a file.
        return False
