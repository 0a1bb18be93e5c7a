"""Cues in the form of a text, or of a pair of texts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, Self

import numpy as np
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import KFold
from sklearn.pipeline import Pipeline, make_pipeline

from hf_divbias.auditing.content import word_weights
from hf_divbias.auditing.cue import Cue, Measured
from hf_divbias.auditing.sample import Row, Sample, with_text
from hf_divbias.data.words import WORD
from hf_divbias.errors import UserError

_FOLDS, _MOST_CLASSES = 3, 100


@dataclass(frozen=True, eq=False, kw_only=True)
class _OfOneText(Measured):
    forms = ("text", "pair")

    column: int = 0

    @classmethod
    def variants(cls, train: Sample) -> Sequence[Self]:
        return [cls(column=column) for column in range(len(train.texts))]


class Length(_OfOneText):
    """The number of words. It is tested by comparing a text's beginning with the same words repeated."""

    kind, checked = "length", "length"
    repair = "penalty"  # Cut short, a text may lose what tells its class.

    @property
    def name(self) -> str:
        return f"a length of {'more than' if self.above else 'at most'} {self.threshold:.0f} words"

    def measure(self, sample: Sample) -> np.ndarray:
        return np.array([len(text.split()) for text in sample.texts[self.column]])

    def extremes(self, row: Row, is_high: bool, donor: Row, rng: np.random.Generator) -> tuple[Row, Row]:
        short = str(row[self.column]).split()[: max(int(self.low), 1)]
        long = islice(cycle(short), math.ceil(self.high))
        return with_text(row, self.column, " ".join(short)), with_text(row, self.column, " ".join(long))

    def hide_tokens(self, tokens: list[str]) -> list[str]:
        return tokens[: max(int(self.low), 1)]


class Capitals(_OfOneText):
    """The share of capitals among the letters."""

    kind, checked = "capitals", "letter case"

    @property
    def name(self) -> str:
        return f"capitals for {'more than' if self.above else 'at most'} {self.threshold:.0%} of the letters"

    def measure(self, sample: Sample) -> np.ndarray:
        return np.array([_capitals(text) for text in sample.texts[self.column]])

    def extremes(self, row: Row, is_high: bool, donor: Row, rng: np.random.Generator) -> tuple[Row, Row]:
        text = str(row[self.column])
        if is_high:
            return with_text(row, self.column, text.lower()), row
        words = text.split()
        raised = set(rng.permutation(len(words))[: math.ceil(self.high * len(words))])
        loud = " ".join(word.upper() if index in raised else word for index, word in enumerate(words))
        return row, with_text(row, self.column, loud)

    def to_remove(self, sample: Sample) -> np.ndarray:
        return self.measure(sample) > 0  # Otherwise one class would lack even the usual capitals.


class Overlap(Measured):
    """The share of the second text's words that stand in the first.

    The second text is shuffled both with and without the cue, so that sharing words does not make it mean the same.
    """

    kind, checked, forms, hidable, two_sided, most = "overlap", "word overlap", ("pair",), False, False, 1
    repair = "weights"

    @property
    def name(self) -> str:
        return f"word overlap of more than {self.threshold:.0%} between the two texts"

    def measure(self, sample: Sample) -> np.ndarray:
        pairs = ((set(first), [*filter(WORD.match, second)]) for first, second in zip(*sample.tokens, strict=True))
        return np.array([sum(word in known for word in words) / max(len(words), 1) for known, words in pairs])

    def extremes(self, row: Row, is_high: bool, donor: Row, rng: np.random.Generator) -> tuple[Row, Row]:
        first, second, foreign = (WORD.findall(str(text)) for text in (*row, donor[-1]))
        known = {word.lower() for word in first}
        shared = [word for word in second if word.lower() in known]
        shared += [word for word in first if word not in shared]
        others = [word for word in second + foreign if word.lower() not in known]

        def mixed(share: float) -> Row:
            count = round(share * len(second))
            words = [*islice(cycle(shared), count), *islice(cycle(others), len(second) - count)]
            return with_text(row, 1, " ".join(words[index] for index in rng.permutation(len(words))) or " ")

        return mixed(self.low), mixed(self.high)


@dataclass(frozen=True, eq=False, kw_only=True)
class OneSide(Cue):
    """A text of a pair whose words give the class away without the other text (Gururangan et al. 2018).

    Two such texts, one with the cue and one without, are set beside a text that belongs to neither.

    Attributes:
        guesses: For each training row, the class from a reader that was fitted without it.
    """

    kind, checked, forms, hidable, most = "one_side", "one text of the pair alone", ("pair",), False, 4
    pairs = 144  # Its two rows differ in a whole text, so its effect is far noisier.
    repair = "weights"

    column: int
    train: Sample
    guesses: np.ndarray
    reader: Pipeline

    @classmethod
    def propose(cls, train: Sample, labels: np.ndarray) -> tuple[Sequence[Self], int]:
        classes, cues = np.unique(labels), []
        for column, tokens in enumerate(train.tokens):
            if len(classes) > _MOST_CLASSES or not (fitted := _fit_one_side(tokens, labels)):
                continue
            guesses, reader = fitted
            cues += [cls(label=int(n), column=column, train=train, guesses=guesses, reader=reader) for n in classes]
        return cues, 2 * len(classes)

    @classmethod
    def restore(cls, values: Mapping[str, Any], train: Sample, device: torch.device | None) -> Self:
        if not (fitted := _fit_one_side(train.tokens[values["column"]], np.asarray(train.labels))):
            raise UserError("There are too few training rows to tell what one text of a pair gives away.")
        return cls(**values, train=train, guesses=fitted[0], reader=fitted[1])

    def stored(self) -> dict[str, Any]:
        return {"label": self.label, "column": self.column}

    @property
    def name(self) -> str:
        columns = self.train.columns
        numbered = columns[0][:4] == columns[1][:4]  # As text and text_pair are, which say nothing of their contents.
        return f"the {('first text', 'second text')[self.column] if numbered else columns[self.column]} alone"

    def present(self, sample: Sample) -> np.ndarray:
        guesses = self.guesses if sample is self.train else self.reader.predict(sample.tokens[self.column])
        return guesses == self.label

    def contrast(self, row: Row, has: bool, donor: Row, rng: np.random.Generator) -> tuple[Row, Row]:
        third = self.train.row(int(rng.integers(len(self.train))))
        own, other = (with_text(third, self.column, str(one[self.column])) for one in (row, donor))
        return (other, own) if has else (own, other)


def _capitals(text: str) -> float:
    return sum(map(str.isupper, text)) / max(sum(map(str.isalpha, text)), 1)


def _fit_one_side(tokens: list[list[str]], labels: np.ndarray) -> tuple[np.ndarray, Pipeline] | None:
    """Return cross-validated predictions from the words of one text, and the last fold's classifier."""
    if not any(tokens):
        return None
    weights, guesses = word_weights(), np.empty_like(labels)
    values = weights.fit_transform(tokens)
    for fitted, held in KFold(_FOLDS, shuffle=True, random_state=0).split(labels):
        if len(np.unique(labels[fitted])) < 2:
            return None
        head = RidgeClassifier(alpha=3, class_weight="balanced").fit(values[fitted], labels[fitted])
        guesses[held] = head.predict(values[held])
    return guesses, make_pipeline(weights, head)
