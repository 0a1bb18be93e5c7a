"""Find the rows that are longer than a tokenizer keeps, and say so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from hf_divbias.data.columns import arrow_column
from hf_divbias.data.rows import sample_indices, stored_rows

KEPT_PART = {"right": "beginning", "left": "end"}
"""What is left of a long text under each `truncation_side`."""

_MOST_CHECKED_ROWS, _ROWS_AT_ONCE = 4000, 256


@dataclass(frozen=True)
class CutRows:
    """The rows of a split or file that a tokenizer cuts.

    Attributes:
        indices: Those that were found.
        count: How many there are. Unless it is `exact`, it is estimated from a sample.
    """

    indices: np.ndarray
    count: int
    total: int
    exact: bool

    @classmethod
    def of(
        cls, tokenizer: PreTrainedTokenizerBase, rows: Dataset, columns: Sequence[str], most: int = _MOST_CHECKED_ROWS
    ) -> Self:
        """Look only at rows with more bytes than there is room for tokens, and at `most` of those."""
        sizes = sum(pc.binary_length(arrow_column(rows, name)).to_numpy().astype(np.int64) for name in columns)
        room = tokenizer.model_max_length - added_tokens(tokenizer, len(columns)) - len(columns)
        long = np.flatnonzero(sizes > float(room))
        checked = long[sample_indices(len(long), most)]
        parts = (checked[start : start + _ROWS_AT_ONCE] for start in range(0, len(checked), _ROWS_AT_ONCE))
        cut = [own for part in parts for own in _are_cut(tokenizer, stored_rows(rows, columns, part))]
        found = checked[np.array(cut, dtype=bool)]
        return cls(found, round(len(found) * len(long) / max(len(checked), 1)), len(rows), len(checked) == len(long))


def cut_note(tokenizer: PreTrainedTokenizerBase, splits: Mapping[str, Dataset], columns: Sequence[str]) -> str | None:
    """Return a sentence on how many rows of each split or file are cut, if any are."""
    found = {name: CutRows.of(tokenizer, rows, columns) for name, rows in splits.items()}
    counts = [
        f"{'' if cut.exact else 'about '}{cut.count:,} of the {cut.total:,} rows of {name}"
        for name, cut in found.items()
        if cut.count
    ]
    limit, part = tokenizer.model_max_length, KEPT_PART[tokenizer.truncation_side]
    return f"Long texts are cut at {limit:,} tokens, and their {part} is kept: {'; '.join(counts)}." if counts else None


def set_truncation_side(tokenizer: PreTrainedTokenizerBase, side: str) -> None:
    """Make the tokenizer cut on this side, here and wherever it is saved."""
    tokenizer.truncation_side = side
    if side != tokenizer.init_kwargs.get("truncation_side", type(tokenizer).truncation_side):
        tokenizer.init_kwargs["truncation_side"] = side  # Only then, since they may be part of the cache's keys.


def added_tokens(tokenizer: PreTrainedTokenizerBase, texts: int = 1) -> int:
    """Return how many special tokens, and tokens of a prompt, a row of one or two texts gets."""
    return len(tokenizer(*["a"] * texts)["input_ids"]) - texts


def _are_cut(tokenizer: PreTrainedTokenizerBase, rows: Sequence[Sequence[str]]) -> list[bool]:
    """A row with more words than the limit needs no tokenizing."""
    limit = tokenizer.model_max_length
    cut = [sum(len(text.split(maxsplit=limit)) for text in row) > limit for row in rows]
    if unsure := [index for index, own in enumerate(cut) if not own]:
        columns = map(list, zip(*(rows[index] for index in unsure), strict=True))
        for index, ids in zip(unsure, tokenizer(*columns, verbose=False)["input_ids"], strict=True):
            cut[index] = len(ids) > limit
    return cut
