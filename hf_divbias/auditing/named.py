"""Words that the user names, as a cue."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from hf_divbias.auditing.cue import Cue
from hf_divbias.auditing.sample import Row, Sample, with_text
from hf_divbias.data.words import SPACED_LETTER


@dataclass(frozen=True, eq=False, kw_only=True)
class NamedWords(Cue):
    """Any of some words or phrases, in any text of a row. All are struck out, or one is put in at random."""

    kind, checked, forms, needs_donor = "named", "named words", ("text", "pair"), False

    words: Sequence[str]

    @classmethod
    def propose(cls, train: Sample, labels: np.ndarray) -> tuple[Sequence[Self], int]:
        return [], 0

    @property
    def name(self) -> str:
        return ", ".join(self.words)

    def present(self, sample: Sample) -> np.ndarray:
        return np.any([[bool(self._pattern.search(text)) for text in column] for column in sample.texts], axis=0)

    def contrast(self, row: Row, has: bool, donor: Row, rng: np.random.Generator) -> tuple[Row, Row]:
        if has:
            return tuple(" ".join(self._pattern.sub(" ", str(text)).split()) or " " for text in row), row
        parts = str(row[column := int(rng.integers(len(row)))]).split()
        parts.insert(rng.integers(len(parts) + 1), self.words[int(rng.integers(len(self.words)))])
        return row, with_text(row, column, " ".join(parts))

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return word_pattern(self.words)


def word_pattern(words: Sequence[str]) -> re.Pattern[str]:
    """Return what finds these words or phrases, in any letter case, and whole if their script has spaces."""

    def form(word: str) -> str:
        before, after = (bool(re.match(SPACED_LETTER, word.strip()[end])) for end in (0, -1))
        inner = r"\s*".join(map(re.escape, word.split()))
        return f"(?<!{SPACED_LETTER})" * before + inner + f"(?!{SPACED_LETTER})" * after

    return re.compile("|".join(map(form, sorted(words, key=len, reverse=True))), re.IGNORECASE)
