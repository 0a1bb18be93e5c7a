"""Recognise splits in the names of files and folders, and in a column."""

import logging
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from hf_divbias.data.columns import NO_COLUMN, require_column
from hf_divbias.data.spelling import cell_text, column_key, value_key
from hf_divbias.data.table import Cells, sample_texts
from hf_divbias.errors import UserError

logger = logging.getLogger(__name__)

_WORDS = {
    "train": ("train", "training", "trn"),
    "validation": ("validation", "valid", "val", "dev", "development"),
    "test": ("test", "testing", "tst", "eval", "evaluation", "holdout"),
    "target": ("target", "unlabelled", "unlabeled"),
    "selection": ("selection",),
}
_SPLITS = {word: split for split, words in _WORDS.items() for word in words}
_COLUMNS = ("split", "splits", "partition", "data_split", "split_name", "split_id")
_VAGUE_COLUMNS = ("set", "subset", "dataset", "data_set", "fold", "usage")  # These need values such as train and test.
_NUMBERED = {"0": "train", "1": "validation", "2": "test"}  # As in Waterbirds and CelebA.


class UnclearSplitsError(UserError):
    """A column seems to divide the rows into splits, and its values do not say which."""


def split_in(name: str) -> str | None:
    """Return the split that a name such as `dev`, `TrainSet` or `reviews_test_2` refers to, if any."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    found = [_SPLITS[word] for word in (re.sub(r"(?<=.)(set|data)$", "", word) for word in words) if word in _SPLITS]
    return found[0] if found and (len({*found}) == 1 or found[0] != "train") else None


def may_mark_splits(column: str) -> bool:
    """Say whether a column's name alone suggests that it assigns rows to splits."""
    key = column_key(column)
    flag = re.fullmatch(r"is_([a-z]+)(_(set|data|split))?", key)
    return key in _COLUMNS or (flag is not None and split_in(flag[1]) in ("train", "validation", "test"))


@dataclass(frozen=True)
class SplitRules:
    """The user's settings for a column that assigns rows to splits.

    Attributes:
        column: Its name, or `none`. None leaves it to the names and values.
        values: The split that each value stands for, as in `0=train`.
    """

    column: str | None = None
    values: Sequence[str] = ()

    def divide(
        self, columns: Mapping[str, Cells], taken: Collection[str], where: object
    ) -> tuple[str, dict[str, list[int]]] | None:
        """Return the column that assigns rows to several splits, and the indices of the rows in each."""
        column = self.find(columns, taken)
        if column is None:
            return None
        texts = list(map(cell_text, columns[column]))
        spellings = {text: value_key(text) for text in set(texts)}
        keys = [spellings[text] for text in texts]
        counts = Counter(keys)
        if len(counts) < 2:
            return None
        worded = {key: split for text, key in spellings.items() if (split := split_in(text))}
        splits = worded | _coded(column, counts) | self._named()
        if unknown := sorted(counts.keys() - splits.keys()):
            example = " ".join(f"{key}={split}" for key, split in zip(unknown, ("train", "test"), strict=False))
            raise UnclearSplitsError(
                f"{where}: the column {column!r} seems to divide the rows into splits, but it is not clear which are "
                f"meant by: {', '.join(map(repr, unknown[:10]))}. Say so with --split_values, as in --split_values "
                f"{example}, or read all rows alike with --split_column {NO_COLUMN}."
            )
        parts: dict[str, list[int]] = {}
        for index, key in enumerate(keys):
            parts.setdefault(splits[key], []).append(index)
        sizes = ", ".join(f"{split} {len(indices):,}" for split, indices in parts.items())
        logger.info(f"{where}: the column {column!r} divides the rows into {sizes}.")
        return column, parts

    def find(self, columns: Mapping[str, Cells], taken: Collection[str]) -> str | None:
        """Return the column that seems to assign rows to splits. `taken` have other roles."""
        if self.column == NO_COLUMN:
            return None
        if self.column:
            return next((name for name in columns if column_key(name) == column_key(self.column)), None)
        free = [name for name in columns if name not in taken]
        worded = [name for name in free if _holds_split_words(columns[name])]
        found = [*filter(may_mark_splits, free), *filter(_mentions_splits, worded)]
        if worded and not found:
            logger.warning(
                f"The column {worded[0]!r} holds words such as train and test, but its name does not say that it "
                f"divides the rows, so all are read alike. If it does, give --split_column {shlex.quote(worded[0])}."
            )
        return min(found, key=lambda name: column_key(name) not in _COLUMNS, default=None)

    def require_in(self, columns: Sequence[str]) -> None:
        """Refuse a named column that the training rows lack. Other files may do without it."""
        if self.column not in (None, NO_COLUMN):
            require_column("split", columns, self.column)

    def _named(self) -> dict[str, str]:
        pairs = [one.rpartition("=") for one in self.values]
        if wrong := ["".join(pair) for pair in pairs if not pair[1] or pair[2].lower() not in _SPLITS]:
            raise UserError(
                f"--split_values has {wrong[0]!r}, but each must be VALUE=SPLIT, for one of: {', '.join(_WORDS)}."
            )
        return {value_key(value): _SPLITS[split.lower()] for value, _, split in pairs}


def _mentions_splits(column: str) -> bool:
    """Say whether a name, such as `subset`, `official_split` or `train_or_test`, could be that of a split column."""
    key = column_key(column)
    return key in _VAGUE_COLUMNS or bool(re.search("split|partition", key)) or holds_out(re.findall("[a-z]+", key))


def _holds_split_words(cells: Cells) -> bool:
    """Say whether most cells name a split, and some of them training."""
    sample = sample_texts(cells)
    if 2 * sum(len(text) < 20 and split_in(text) is not None for text in sample) <= len(sample):
        return False
    return holds_out(set(map(cell_text, cells)))


def holds_out(names: Iterable[str]) -> bool:
    """Say whether these names include the training split and another one."""
    splits = set(map(split_in, names)) - {None}
    return "train" in splits and len(splits) > 1


def _coded(column: str, counts: Counter[str]) -> dict[str, str]:
    """Return the splits that truth values or 0, 1 and 2 stand for. Equally common numbers may be folds."""
    marked = split_in(column) if column_key(column).startswith("is_") else None
    if marked:
        other = "test" if marked == "train" else "train"
        return {"1": marked, "true": marked, "yes": marked, "0": other, "false": other, "no": other}
    usual = counts.keys() == _NUMBERED.keys() and counts["0"] >= max(1.5 * counts["1"], 0.8 * counts["2"])
    return _NUMBERED if usual else {}
