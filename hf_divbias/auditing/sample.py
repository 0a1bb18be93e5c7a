"""The rows that an audit reads, and the forms in which cues are looked for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
from datasets import Dataset
from PIL import Image

from hf_divbias.auditing.patches import PatchReader
from hf_divbias.auditing.vocabulary import Vocabulary
from hf_divbias.data.images import Stored, thumbnail
from hf_divbias.data.rows import sample_indices, stored_rows
from hf_divbias.data.words import UNSPACED_RUN, WORD

Row: TypeAlias = tuple[str, ...] | tuple[Image.Image]
"""What a model is given: one text, two texts or one RGB image."""

TOKEN = re.compile(rf"{WORD.pattern}|[^\w\s]")
GRID = 64
MOST_TEXTS, MOST_IMAGES = 20_000, 2000

_LARGEST_SIDE = 512


def tokens_of(text: str) -> list[str]:
    """Return the words and marks, in lower case."""
    return [token.lower() for token in TOKEN.findall(text)]


@dataclass(frozen=True, eq=False)
class Sample:
    """Some rows of one split.

    Attributes:
        rows: Each holds one text, two texts, or one image as `datasets` stores it.
        labels: Class indices, if they may be read.
        columns: The names of the inputs.
        indices: Where each row stands in the user's table, if not at its index here.
        vocabulary: The model's, with which topics are looked for, and words in scripts without spaces.
        patch_reader: With it, regions are looked for.
    """

    rows: Sequence[Sequence[str]] | Sequence[Sequence[Stored]]
    labels: np.ndarray | None = None
    columns: Sequence[str] = ("first text", "second text")
    indices: Sequence[int] | None = None
    vocabulary: Vocabulary | None = None
    patch_reader: PatchReader | None = None
    _patches: dict[PatchReader, np.ndarray] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls, rows: Dataset, inputs: Sequence[str], labels: np.ndarray | None = None, most: int | None = None
    ) -> Self:
        """Take a fixed random sample of a data set: by default, 20,000 texts or 2,000 images at most."""
        pictured = not isinstance(stored_rows(rows, inputs, [0])[0][0], str)
        indices = sample_indices(len(rows), most or (MOST_IMAGES if pictured else MOST_TEXTS))
        own = None if labels is None else np.asarray(labels)[indices]
        return cls(stored_rows(rows, inputs, indices), own, inputs, indices.tolist())

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def form(self) -> str:
        """`text`, `pair` or `image`."""
        first = self.rows[0]
        return "pair" if len(first) == 2 else "text" if isinstance(first[0], str) else "image"

    def row(self, index: int) -> Row:
        """Return a row as a model is given it."""
        cells = self.rows[index]
        return (thumbnail(cells[0], _LARGEST_SIDE),) if isinstance(cells[0], dict) else tuple(map(str, cells))

    def image(self, index: int) -> Image.Image:
        """Return a row's image."""
        return image_of(self.row(index))

    @cached_property
    def texts(self) -> list[list[str]]:
        """By column, the texts."""
        return [list(column) for column in zip(*self.rows, strict=True)]

    @cached_property
    def tokens(self) -> list[list[list[str]]]:
        """By column and row, the words and marks."""
        return [[tokens_of(text) for text in column] for column in self.texts]

    @cached_property
    def words(self) -> list[list[list[str]]]:
        """Like `tokens`, but the letters of a script without spaces are joined as the vocabulary joins them."""
        if (vocabulary := self.vocabulary) is None:
            return self.tokens

        def joined(text: str, tokens: list[str]) -> list[str]:
            if text.isascii() or len(parts := UNSPACED_RUN.split(text)) == 1:
                return tokens
            return [word for n, part in enumerate(parts) for word in (vocabulary.split if n % 2 else tokens_of)(part)]

        return [list(map(joined, *column)) for column in zip(self.texts, self.tokens, strict=True)]

    @cached_property
    def spaced(self) -> list[list[str]]:
        """By column and row, the tokens with a space on both sides of each."""
        return [[f" {' '.join(tokens)} " for tokens in column] for column in self.tokens]

    @property
    def grids(self) -> np.ndarray:
        """The images brought to one small square, (rows, GRID, GRID, 3)."""
        return self._decoded[0]

    @property
    def sizes(self) -> np.ndarray:
        """The images' widths and heights as the model is given them, (rows, 2)."""
        return self._decoded[1]

    def patches(self, reader: PatchReader) -> np.ndarray:
        """Return the images' patch tokens, (rows, patches, width)."""
        if reader not in self._patches:
            self._patches[reader] = reader(map(self.image, range(len(self))), len(self))
        return self._patches[reader]

    @cached_property
    def middles(self) -> np.ndarray:
        """Pixels from the images' middles, which frames and corner marks leave alone, (rows, pixels, 3)."""
        inner = slice(GRID // 4, -GRID // 4, 2)
        return self.grids[:, inner, inner].reshape(len(self), -1, 3).astype(np.float32)

    @cached_property
    def _decoded(self) -> tuple[np.ndarray, np.ndarray]:
        grids, sizes = np.empty((len(self), GRID, GRID, 3), np.uint8), np.empty((len(self), 2), int)
        for index in range(len(self)):
            image = self.image(index)
            grids[index], sizes[index] = np.asarray(image.resize((GRID, GRID), Image.Resampling.BOX)), image.size
        return grids, sizes


def image_of(row: Row) -> Image.Image:
    """Return the image of a row that has one."""
    assert isinstance(row[0], Image.Image)
    return row[0]


def with_text(row: Row, column: int, text: str) -> Row:
    """Return the row with another text in one column."""
    return tuple(text if index == column else str(cell) for index, cell in enumerate(row))
