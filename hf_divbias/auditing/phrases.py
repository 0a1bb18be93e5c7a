"""Words, marks and phrases as cues."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from hf_divbias.auditing.correlations import LEAST_ROWS, SIGNIFICANCE, measure_correlation
from hf_divbias.auditing.cue import Cue
from hf_divbias.auditing.sample import TOKEN, Row, Sample, tokens_of, with_text
from hf_divbias.auditing.words import Match, correlated_phrases

_LONGEST = 60  # Tokens. A phrase that the search finds is extended for as long as its rows agree.
_LOOKED_AT, _PROPOSED, _READ_ROWS = 300, 60, 60
_AGREEMENT, _OWN_SHARE = 0.9, 0.6


@dataclass(frozen=True, eq=False, kw_only=True)
class Phrase(Cue):
    """A run of words or marks, in any letter case. It is struck out of a text, or put into one."""

    kind, checked, forms, most = "words", "words, marks and phrases", ("text", "pair"), 18

    column: int
    text: str

    @classmethod
    def propose(cls, train: Sample, labels: np.ndarray) -> tuple[Sequence[Self], int]:
        searches = [correlated_phrases(tokens, labels, _LOOKED_AT) for tokens in train.words]
        tried = sum(count for _, count in searches)
        found = [(match, column) for column, (matches, _) in enumerate(searches) for match in matches]
        taken: dict[Self, np.ndarray] = {}
        for (phrase, label, _, _), column in sorted(found, key=lambda pair: _rank(pair[0]))[:_LOOKED_AT]:
            cue = cls(label=label, column=column, text=" ".join(phrase))
            if len(taken) < _PROPOSED and cue._adds_to(taken, train, labels == label, tried):
                cue = cls(label=label, column=column, text=cue._grown(train))
                if cue._adds_to(taken, train, labels == label, tried):
                    taken[cue] = cue.present(train)
        return list(taken), tried

    @property
    def name(self) -> str:
        return self.text

    @cached_property
    def tokens(self) -> list[str]:
        """Its words and marks."""
        return tokens_of(self.text)

    def present(self, sample: Sample) -> np.ndarray:
        wanted = f" {' '.join(self.tokens)} "
        return np.array([wanted in text for text in sample.spaced[self.column]])

    def spans(self, text: str) -> list[tuple[int, int]]:
        matches, size = list(TOKEN.finditer(text)), len(self.tokens)
        return [(matches[n].start(), matches[n + size - 1].end()) for n in _starts(tokens_of(text), self.tokens)]

    def contrast(self, row: Row, has: bool, donor: Row, rng: np.random.Generator) -> tuple[Row, Row]:
        text = str(row[self.column])
        if has:
            return with_text(row, self.column, self._struck(text)), row
        return row, with_text(row, self.column, self._put_in(text, str(donor[self.column])))

    def hide_tokens(self, tokens: list[str]) -> list[str]:
        own = set(self.tokens)
        return tokens if own.isdisjoint(tokens) else [token for token in tokens if token not in own]

    def _struck(self, text: str) -> str:
        for start, end in reversed(self.spans(text)):
            text = f"{text[:start].rstrip()} {text[end:].lstrip()}"
        return text.strip() or " "

    def _put_in(self, text: str, donor: str) -> str:
        """Insert the phrase between two words, at about the position that it has in the donor."""
        (start, end), words = self.spans(donor)[0], text.split()
        before, after = len(donor[:start].split()), len(donor[end:].split())
        share = before / max(before + after, 1)
        scaled = round(share * len(words))
        words.insert(min(before, scaled) if share <= 0.5 else max(len(words) - after, scaled), donor[start:end])
        return " ".join(words)

    def _adds_to(self, taken: dict[Self, np.ndarray], train: Sample, in_class: np.ndarray, tried: int) -> bool:
        """Say whether it is still correlated with the class in rows that lack the stronger, overlapping phrases."""
        present, free = self.present(train), np.ones(len(train), dtype=bool)
        for other, mask in taken.items():
            if other.column == self.column and {*other.tokens} & {*self.tokens}:
                free &= ~mask
        if (present & free).sum() < LEAST_ROWS:
            return False
        own = measure_correlation(present[free], in_class[free], tried)
        return (
            own.strength >= _OWN_SHARE * measure_correlation(present, in_class).strength
            and (own.p_value or 0) <= SIGNIFICANCE
        )

    def _grown(self, train: Sample) -> str:
        """Return the longest phrase that it nearly always occurs in, in the commonest spelling."""
        indices = np.flatnonzero(self.present(train))
        indices = indices[:: 1 + len(indices) // _READ_ROWS]
        rows = [train.tokens[self.column][index] for index in indices]
        tokens = _grow(_grow(self.tokens, rows, before=False), rows, before=True)
        if {*tokens} <= {*self.tokens, ".", ","}:
            tokens = self.tokens
        whole = Phrase(column=self.column, text=" ".join(tokens))
        texts = (train.texts[self.column][index] for index in indices)
        spellings = Counter(text[start:end] for text in texts for start, end in whole.spans(text))
        if not spellings:  # Lower case can split a letter from its accent.
            return self.text
        parts = spellings.most_common(1)[0][0].split()
        worded = [n for n, part in enumerate(parts) if re.search(r"\w", part) or {*tokens_of(part)} & {*self.tokens}]
        return " ".join(parts[worded[0] : worded[-1] + 1])


def _rank(match: Match) -> float:
    """Sort by falling correlation, but put a word before the same word with a full stop or a comma."""
    punctuated = len(match.phrase) > 1 and match.phrase[-1] in (".", ",")
    return -match.correlation * (0.85 if punctuated else 1)


def _starts(tokens: list[str], run: list[str]) -> list[int]:
    return [n for n, token in enumerate(tokens) if token == run[0] and tokens[n : n + len(run)] == run]


def _grow(run: list[str], rows: list[list[str]], before: bool) -> list[str]:
    while len(run) < _LONGEST:
        offset = -1 if before else len(run)
        beside = Counter(
            token
            for row in rows
            for token in {row[n + offset]: None for n in _starts(row, run) if 0 <= n + offset < len(row)}
        )
        if not beside or beside.most_common(1)[0][1] < _AGREEMENT * len(rows):
            break
        token = beside.most_common(1)[0][0]
        run = [token, *run] if before else [*run, token]
    return run
