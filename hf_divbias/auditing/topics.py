"""Groups of related words as cues, such as the names of religions or of genres."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.cluster.hierarchy import linkage
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from sklearn.preprocessing import normalize

from hf_divbias.auditing.correlations import SIGNIFICANCE, measure_correlation, phi_coefficient
from hf_divbias.auditing.cue import Cue
from hf_divbias.auditing.phrases import Phrase
from hf_divbias.auditing.sample import Row, Sample
from hf_divbias.auditing.vocabulary import Vocabulary

_MOST_WORDS, _MOST_COMMON = 4000, 0.2  # A word in a larger share of the rows is no topic's.
_SMALLEST, _LARGEST, _NAMED = 4, 40, 4  # In words.
_LEAST_COSINE, _LEAST_DEVIATIONS = 0.2, 3  # The cosine of random vectors has the deviation 1 / sqrt(width).
_LEAST_GAIN = 1.2  # Over the correlation of its strongest word.


@dataclass(frozen=True, eq=False, kw_only=True)
class Topic(Cue):
    """Words whose embeddings lie together. Each may be too rare to be found alone.

    The groups are found without the labels. All of a topic's words are struck out of a text, or one is put in.

    Attributes:
        words: Those that go most closely with the class come first.
    """

    kind, checked, forms, most, hides_much = "topic", "groups of related words", ("text", "pair"), 6, True

    column: int
    words: list[str]

    @classmethod
    def applies_to(cls, train: Sample) -> bool:
        return train.vocabulary is not None and train.vocabulary.embeddings is not None and super().applies_to(train)

    @classmethod
    def propose(cls, train: Sample, labels: np.ndarray) -> tuple[Sequence[Self], int]:
        if train.vocabulary is None or not cls.applies_to(train):
            return [], 0
        rows = [_rows_by_word(column) for column in train.words]
        counts = sum((Counter({word: len(own) for word, own in one.items()}) for one in rows), Counter[str]())
        common = [word for word, count in counts.most_common() if 2 <= count <= _MOST_COMMON * len(rows) * len(train)]
        groups = list(_related(common[:_MOST_WORDS], train.vocabulary))
        tried = len(groups) * len(rows) * len(np.unique(labels))
        found = [
            (fit[0], cls(label=fit[1], column=column, words=fit[2]))
            for column, own in enumerate(rows)
            for group in groups
            if (fit := _fit({word: own[word] for word in group if word in own}, labels, tried))
        ]
        cues: list[Self] = []
        for _, cue in sorted(found, key=lambda pair: -pair[0]):
            if not any(other.column == cue.column and {*other.words} & {*cue.words} for other in cues):
                cues.append(cue)
        return cues, tried

    @property
    def name(self) -> str:
        return "words like " + ", ".join(f"“{word}”" for word in self.words[:_NAMED])

    def present(self, sample: Sample) -> np.ndarray:
        return np.any([Phrase(column=self.column, text=word).present(sample) for word in self.words], axis=0)

    def spans(self, text: str) -> list[tuple[int, int]]:
        return sorted(span for phrase in self._phrases(text) for span in phrase.spans(text))

    def contrast(self, row: Row, has: bool, donor: Row, rng: np.random.Generator) -> tuple[Row, Row]:
        if not has:
            return self._phrases(str(donor[self.column]))[0].contrast(row, has, donor, rng)
        without = row
        for phrase in self._phrases(str(row[self.column])):
            without = phrase.contrast(without, has, donor, rng)[0]
        return without, row

    def hide_tokens(self, tokens: list[str]) -> list[str]:
        own = {token for word in self.words for token in Phrase(column=self.column, text=word).tokens}
        return [token for token in tokens if token not in own]

    def _phrases(self, text: str) -> list[Phrase]:
        """Return those of its words that a text has."""
        phrases = (Phrase(column=self.column, text=word) for word in self.words)
        return [phrase for phrase in phrases if phrase.spans(text)]


def _rows_by_word(texts: Sequence[Sequence[str]]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for index, words in enumerate(texts):
        for word in dict.fromkeys(words):
            if word[0].isalpha() and word not in ENGLISH_STOP_WORDS and (len(word) > 2 or not word.isascii()):
                rows[word].append(index)
    return dict(rows)


def _related(words: Sequence[str], vocabulary: Vocabulary) -> Iterator[list[str]]:
    """Yield the clusters, of a topic's size, in an average-linkage tree of the words' embeddings. They are nested."""
    words, vectors = vocabulary.vectors(words)
    if len(words) < 2 * _SMALLEST:
        return
    least = max(_LEAST_COSINE, _LEAST_DEVIATIONS / vectors.shape[1] ** 0.5)
    vectors, clusters = normalize(vectors - vectors.mean(0)), [[word] for word in words]
    distances = (1 - vectors @ vectors.T).clip(0)[np.tri(len(words), k=-1, dtype=bool).T]
    for first, second, distance, size in linkage(distances, "average"):
        if 1 - distance < least:
            return
        clusters.append(clusters[int(first)] + clusters[int(second)])
        if _SMALLEST <= size <= _LARGEST:
            yield clusters[-1]


def _fit(rows: dict[str, list[int]], labels: np.ndarray, tried: int) -> tuple[float, int, list[str]] | None:
    """Return a group's correlation, its class and its words, unless it is chance or one word accounts for it."""
    if len(rows) < _SMALLEST:
        return None
    sizes, present = np.bincount(labels), np.zeros(len(labels), dtype=bool)
    present[np.concatenate([*rows.values()])] = True

    def correlations(indices: np.ndarray | list[int]) -> np.ndarray:
        own = labels[indices]
        return phi_coefficient(np.bincount(own, minlength=len(sizes)), np.array(len(own)), sizes, len(labels))

    label = int((together := correlations(present)).argmax())
    if together[label] < 2 / len(labels) ** 0.5:
        return None
    alone = {word: correlations(own)[label] for word, own in rows.items()}
    if together[label] < _LEAST_GAIN * max(alone.values()):
        return None
    significant = (measure_correlation(present, labels == label, tried).p_value or 0) <= SIGNIFICANCE
    return (float(together[label]), label, sorted(alone, key=lambda word: -alone[word])) if significant else None
