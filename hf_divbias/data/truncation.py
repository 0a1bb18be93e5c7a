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
        """Look only at rows with more bytes than there is room for tokens, and at `most` of those.

        The longest are always among them, so that a few cut rows in a large file are not missed.
        """
        sizes = np.sum([pc.binary_length(arrow_column(rows, name)).to_numpy() for name in columns], axis=0, dtype=int)
        room = tokenizer.model_max_length - added_tokens(tokenizer, len(columns)) - len(columns)
        long = np.flatnonzero(sizes > float(room))
        longest, rest = np.split(long[np.argsort(-sizes[long], kind="stable")], [most // 8])
        sample = rest[sample_indices(len(rest), most - len(longest))]
        first, second = (_cut_among(tokenizer, rows, columns, np.sort(part)) for part in (longest, sample))
        count = len(first) + round(len(second) * len(rest) / max(len(sample), 1))
        return cls(np.union1d(first, second), count, len(rows), len(sample) == len(rest))


def cut_note(tokenizer: PreTrainedTokenizerBase, splits: Mapping[str, Dataset], columns: Sequence[str]) -> str | None:
    """Return a sentence on how many rows of each split or file are cut, if any are."""
    return note_of_cuts(tokenizer, {name: CutRows.of(tokenizer, rows, columns) for name, rows in splits.items()})


def note_of_cuts(tokenizer: PreTrainedTokenizerBase, found: Mapping[str, CutRows]) -> str | None:
    """Like `cut_note`, for rows that are counted already."""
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


def _cut_among(
    tokenizer: PreTrainedTokenizerBase, rows: Dataset, columns: Sequence[str], indices: np.ndarray
) -> np.ndarray:
    parts = (indices[start : start + _ROWS_AT_ONCE] for start in range(0, len(indices), _ROWS_AT_ONCE))
    cut = [own for part in parts for own in _are_cut(tokenizer, stored_rows(rows, columns, part))]
    return indices[np.array(cut, dtype=bool)]


def _are_cut(tokenizer: PreTrainedTokenizerBase, rows: Sequence[Sequence[str]]) -> list[bool]:
    """A row with more words than the limit needs no tokenizing."""
    limit = tokenizer.model_max_length
    cut = [sum(len(text.split(maxsplit=limit)) for text in row) > limit for row in rows]
    if unsure := [index for index, own in enumerate(cut) if not own]:
        columns = map(list, zip(*(rows[index] for index in unsure), strict=True))
        for index, ids in zip(unsure, tokenizer(*columns, verbose=False)["input_ids"], strict=True):
            cut[index] = len(ids) > limit
    return cut
