"""A user's rows as they stand in a file, and finding them in a grid of cells."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from datasets import ClassLabel, Dataset, Image
from pandas import DataFrame
from PIL.Image import Image as Picture

from hf_divbias.data.spelling import cell_text, column_key
from hf_divbias.errors import UserError

logger = logging.getLogger(__name__)

HEAD_ROWS = 60  # The header is looked for among this many rows that are not empty.

_TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)

NumberedRow = tuple[int, Sequence[Any]]


@dataclass
class Table:
    """Named columns of raw cells.

    Attributes:
        numbers: For each row, the number under which a spreadsheet or editor shows it.
        faults: By index, what is wrong with a row whichever columns are read.
    """

    path: Path
    columns: dict[str, list[Any]]
    numbers: Sequence[int]
    faults: dict[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, index: int) -> str:
        """Name a row so that the user can find it."""
        return str(self.path) if self.path.is_dir() else f"{self.path}, row {self.numbers[index]}"

    @classmethod
    def from_dataset(cls, path: Path, rows: Dataset) -> "Table":
        """Take a data set's rows, with class names in place of their ids and images left undecoded."""
        columns = rows.with_format("arrow")[:].to_pydict()
        for name, feature in rows.features.items():
            if isinstance(feature, ClassLabel):
                names = dict(enumerate(feature.names))
                columns[name] = [names.get(value, value) for value in columns[name]]
        return cls(path, columns, range(1, len(rows) + 1))

    @classmethod
    def from_frame(cls, path: Path, frame: DataFrame) -> "Table":
        """Take a frame's rows, with any PIL images as `datasets` stores them."""
        cells = frame.astype(object).where(frame.notna(), None)
        columns = {
            name: [Image().encode_example(cell) if isinstance(cell, Picture) else cell for cell in cells.iloc[:, index]]
            for name, index in _column_indices(path, list(frame), {*map(column_key, frame)}).items()
        }
        return cls(path, columns, range(1, len(frame) + 1))

    @classmethod
    def from_grid(cls, path: Path, grid: Iterable[NumberedRow], known: Collection[str], ragged: bool) -> "Table":
        """Find the header, and take the rows below it.

        Args:
            known: The keys of the column names to expect.
            ragged: Whether a row may be longer than the header, as in a sheet with notes in the margin.
        """
        rows = (row for row in grid if filled(row[1]))
        head = list(islice(rows, HEAD_ROWS))
        if not head:
            raise UserError(f"{path} is empty. Its first row must name the columns, as in: text,label")
        start = find_header([cells for _, cells in head], known)
        if start:
            logger.info(f"{path}: the header is in row {head[start][0]}. What stands above it is passed over.")
        header = head[start][1]
        keys, indices = _keys(header), _column_indices(path, header, known)
        numbers: list[int] = []
        table = cls(path, {name: [] for name in indices}, numbers)
        for number, cells in chain(head[start + 1 :], rows):
            if len(keys) > 1 and column_key(cells[0]) == keys[0] and _keys(cells) == keys:
                logger.info(f"{path}: row {number} repeats the header, and is passed over.")
                continue
            if not ragged and filled(cells[len(header) :]):
                table.faults[len(numbers)] = (
                    f"it has {len(cells)} cells and the header {len(header)}; put quotes around text with a separator"
                )
            numbers.append(number)
            for name, index in indices.items():
                table.columns[name].append(cells[index] if index < len(cells) else None)
        if numbers and any(_TOTAL.fullmatch(cell_text(cell)) for cell in cells[:1]):
            table.faults[len(numbers) - 1] = "it looks like a row of totals"
        return table


def filled(cells: Sequence[Any]) -> int:
    """Count the cells that are not blank."""
    return sum(cell is not None and bool(str(cell).strip()) for cell in cells)


def known_names(cells: Sequence[Any], known: Collection[str]) -> int:
    """Count the expected column names in a row."""
    return len({column_key(cell) for cell in cells if len(str(cell)) < 200}.intersection(known))


def find_header(rows: Sequence[Sequence[Any]], known: Collection[str]) -> int:
    """Return the index of the row that names the columns: by the names in it, or else the first of full width."""
    counts, widths = [known_names(row, known) for row in rows], list(map(filled, rows))
    best = counts.index(max(counts))
    # One name alone may be a value, unless all above it look like titles.
    if counts[best] > 1 or (counts[best] and all(width < max(2, widths[best]) for width in widths[:best])):
        return best
    usual = Counter(reversed(widths)).most_common(1)[0][0]
    return next(index for index, width in enumerate(widths) if width >= usual)


def _keys(cells: Sequence[Any]) -> list[str]:
    return "\0".join(map(column_key, cells)).rstrip("\0").split("\0")


def _column_indices(path: Path, header: Sequence[Any], known: Collection[str]) -> dict[str, int]:
    """Leave out columns with no name, such as a data frame's index. Of unused ones with one name, the first stands."""
    indices: dict[str, int] = {}
    for index, key in enumerate(map(column_key, header)):
        if key in indices and key in known:
            raise UserError(f"{path} has two columns called {cell_text(header[index])!r}. Rename or remove one.")
        indices.setdefault(key, index)
    return {cell_text(header[index]): index for key, index in indices.items() if key}
