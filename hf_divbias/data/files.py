"""Users' tables and image folders as checked data sets."""

import logging
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from uuid import uuid4

import pyarrow as pa
from datasets import ClassLabel, Dataset, DatasetInfo, Features, Image, Value
from tqdm.auto import tqdm

from hf_divbias.data.columns import require_column
from hf_divbias.data.folders import read_folder
from hf_divbias.data.formats import read_table
from hf_divbias.data.images import Stored, fault_of
from hf_divbias.data.labels import MOST_CLASSES, UNLABELLED
from hf_divbias.data.layout import ASKED, Layout, expected_names, find_layout, is_embedded
from hf_divbias.data.spelling import cell_text, usual_spellings, value_key
from hf_divbias.data.table import Table
from hf_divbias.data.writing import unguarded
from hf_divbias.errors import UserError, suggestion

logger = logging.getLogger(__name__)

UNKNOWN_LABEL = "is not among the training classes"

_LISTED = 10
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!)")


@dataclass(frozen=True)
class FileRows:
    """The usable rows of a table.

    Attributes:
        rows: They have the reader's column names. Labels are a `ClassLabel`.
        kept: For each of them, its place in `table`.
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

    def read(self, name: str | Path | Table, labels: str = "all", needs_environment: bool = False) -> FileRows:
        """Read a table or a folder of images.

        Args:
            labels: Whether `all` rows must have one, only those count that have (`some`), or `none` is read.
        """
        table = name if isinstance(name, Table) else self._open(name, labels != "none")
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
        self._judge(table, {place: fault for place, fault in faults.items() if place not in unlabelled})
        kept = [place for place in range(len(table)) if place not in faults and place not in unlabelled]
        if not kept:
            raise UserError(f"{table.path} has no row to use{': none has a label' if unlabelled else ''}.")
        described = Features(features)
        values = {column: [cells[place] for place in kept] for column, cells in columns.items()}
        arrow = pa.Table.from_pydict(values, schema=described.arrow_schema)
        return FileRows(Dataset(arrow, DatasetInfo(features=described), fingerprint=uuid4().hex), table, kept, own)

    def _open(self, name: str | Path, labelled: bool) -> Table:
        if Path(name).expanduser().is_dir():
            return read_folder(Path(name).expanduser(), labelled)
        return read_table(name, expected_names(self.given, self.layout.columns if self.layout else {}), self.encoding)

    def _column(self, table: Table, role: str, column: str, needed: bool, faults: dict[int, str]) -> list[Any]:
        if role == "image":
            return self._images(table, column, faults)
        texts = _texts(table, column, faults)
        for place in (place for place, text in enumerate(texts) if needed and not text):
            faults.setdefault(place, f"the column {column!r} is empty")
        if role.startswith("text"):
            return texts
        self._spellings = usual_spellings(texts) | self._spellings
        return [self._spellings.get(value_key(text)) for text in texts]

    def _images(self, table: Table, column: str, faults: dict[int, str]) -> list[Stored]:
        cells = table.columns[column]
        images = [_stored(cell, table.path) for cell in cells]
        with ThreadPoolExecutor(4) as pool:
            checks = pool.map(fault_of, images)
            for place, fault in enumerate(tqdm(checks, "Checking images", len(cells), disable=self.quiet, delay=2)):
                name = "the image" if is_embedded(cells[place]) else cell_text(cells[place])
                if fault:
                    faults.setdefault(place, f"{name}: {fault}" if name else f"the column {column!r} is empty")
        return images

    def _labels(self, table: Table, own: Layout, optional: bool, faults: dict[int, str]) -> tuple[list[int], set[int]]:
        """Return each row's class index, and the places of the rows that have no label and need none."""
        column = own.columns.get("label")
        if column is None or column in own.inputs:
            raise UserError(
                f"{table.path}: no label column was found among: {', '.join(table.columns)}. "
                "Name it with --label_column."
            )
        texts = _texts(table, column, faults)
        for place, text in enumerate(texts):
            if _SPREADSHEET_ERROR.fullmatch(text) or not (text or optional):
                faults.setdefault(place, f"the label is {text or 'empty'}")
        if self.classes is None:
            self.classes = _classes(table, column, [text for place, text in enumerate(texts) if place not in faults])
        by_key = {value_key(name): index for index, name in enumerate(self.classes)}
        by_key |= {str(index): index for index, name in enumerate(self.classes) if name == f"LABEL_{index}"}
        exact = {name: index for index, name in enumerate(self.classes)}
        ids = {text: exact.get(text, by_key.get(value_key(text), UNLABELLED)) for text in dict.fromkeys(texts)}
        if respelled := [f"{text!r} as {self.classes[n]!r}" for text, n in ids.items() if n >= 0 and text not in exact]:
            logger.info(f"{table.path}: read the label {', '.join(respelled[:_LISTED])}.")
        unlabelled = {p for p, text in enumerate(texts) if ids[text] < 0 and value_key(text) in ("", str(UNLABELLED))}
        unlabelled -= faults.keys()
        if unlabelled:
            logger.warning(f"{table.path}: {len(unlabelled):,} of {len(table):,} rows have no label, and are left out.")
        unknown = [text for text in ids if ids[text] < 0]
        hints = {text: suggestion(text, self.classes) for text in unknown[:_LISTED]}
        for place in (place for place, text in enumerate(texts) if ids[text] < 0 and place not in unlabelled):
            lacking = f"the label {texts[place]!r} {UNKNOWN_LABEL} ({', '.join(self.classes[:20])})"
            faults.setdefault(place, f"{lacking}.{hints.get(texts[place], '')}")
        return [ids[text] for text in texts], unlabelled

    def _judge(self, table: Table, faults: Mapping[int, str]) -> None:
        lines = [f"{table.where(place)}: {faults[place]}" for place in sorted(faults)]
        count = f"{len(lines):,} of the {len(table):,} rows of {table.path}"
        if lines and not self.skip_bad_rows:
            more = [f"and {len(lines) - _LISTED:,} more"] * (len(lines) > _LISTED)
            listing = "\n  ".join([f"{count} cannot be used:", *lines[:_LISTED], *more])
            raise UserError(f"{listing}\nMend them, or leave them out with --skip_bad_rows.")
        if lines:
            logger.warning("\n  ".join([f"Left out {count}:", *lines]))
            self.left_out += lines


def _texts(table: Table, column: str, faults: dict[int, str]) -> list[str]:
    texts = []
    for place, cell in enumerate(table.columns[column]):
        text = cell_text(cell)
        if isinstance(cell, list | dict | bytes):
            faults.setdefault(place, f"the column {column!r} holds a {type(cell).__name__}, not one text or number")
        elif not text.isascii() and re.search("[\ud800-\udfff]", text):
            faults.setdefault(place, f"the column {column!r} holds half of a character, such as an emoji cut in two")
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


def _classes(table: Table, column: str, texts: list[str]) -> list[str]:
    """Return the training classes. -1 is one of them only on a scale such as -1, 0, 1."""
    spellings = usual_spellings(texts)
    scale = {*spellings} <= {"-1", "0", "1"} or "-2" in spellings
    if not scale:
        spellings.pop(str(UNLABELLED), None)
    elif "-1" in spellings:
        logger.info(f"{table.path}: -1 is read as a class. If it stands for no label, remove those rows.")
    fractions = sum(bool(re.fullmatch(r"-?\d*[.,]\d+", key)) for key in spellings)
    if len(spellings) > MOST_CLASSES or fractions > 20:
        raise UserError(
            f"{table.path}: the column {column!r} holds {len(spellings):,} values, which do not look like classes "
            f"(whole numbers or words, {MOST_CLASSES:,} at most). Name the right column with --label_column."
        )
    if len(spellings) < 2:
        held = f"a single class, {next(iter(spellings.values()))!r}" if spellings else "no label"
        raise UserError(f"{table.path}: the column {column!r} holds {held}. A classifier needs two or more classes.")
    return list(spellings.values())
