"""The search for words and phrases that are correlated with a class.

The audit, the survey before training, the word head and the report's word probes all use `correlated_phrases`.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from hf_divbias.auditing.correlations import LEAST_ROWS, phi_coefficient
from hf_divbias.data.words import WORD

Phrase = tuple[str, ...]

_LONGEST = 3  # Tokens in a phrase.
_GIVEAWAY_CORRELATION = 0.3  # Real evidence, such as "bad" in reviews, seldom reaches it.
_TELLING_WORDS, _TELLING_CORRELATION = 5, 0.2
_GIVEAWAY_TOKEN = re.compile(r"\w+|[^\w\s]")
_GIVEAWAY_ROWS, _TOKENS_PER_TEXT, _SEARCHED_TOKENS = 10, 600, 150_000


class Match(NamedTuple):
    """A phrase, a class that it is correlated with, and the number of that class's rows that contain it."""

    phrase: Phrase
    label: int
    correlation: float
    rows: int


def correlated_phrases(
    rows: Sequence[Sequence[str]],
    labels: np.ndarray,
    most: int | None = None,
    longest: int = _LONGEST,
    least_rows: int = LEAST_ROWS,
    least_correlation: float = 0.0,
) -> tuple[list[Match], int]:
    """Return the n-grams that are positively correlated with a class, and how many such pairs were tested.

    Args:
        rows: The tokens of each text.
        most: How many to keep of each length. They are sorted by length, and then by falling correlation.
        least_rows: N-grams that occur in fewer rows are not tested.
    """
    tokens = [token for row in rows for token in row]
    token_rows = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    sizes, found, tested = np.bincount(labels), [], 0
    for length, starts, codes in _ngram_codes(tokens, token_rows, longest):
        distinct, first, codes = np.unique(codes, return_index=True, return_inverse=True)
        ngram, row = np.divmod(np.unique(codes * len(rows) + token_rows[starts]), len(rows))
        counts = np.bincount(ngram)
        both = csr_array((np.ones(len(ngram)), (ngram, labels[row])), (len(distinct), len(sizes))).tocoo()
        phi = phi_coefficient(both.data, counts[both.row], sizes[both.col], len(rows))
        tested += int((counts >= least_rows).sum() * (sizes > 0).sum())
        kept = np.flatnonzero((counts[both.row] >= least_rows) & (phi > 0) & (phi >= least_correlation))
        for pair in kept[np.argsort(-phi[kept], kind="stable")[:most]]:
            start = starts[first[both.row[pair]]]
            phrase = tuple(tokens[start : start + length])
            found.append(Match(phrase, int(both.col[pair]), float(phi[pair]), int(both.data[pair])))
    return found, tested


def strongest_words(rows: Sequence[Sequence[str]], labels: np.ndarray, most: int) -> dict[str, np.ndarray]:
    """Return the words most correlated with a class, each with a mask of its rows. A row holds one or two texts."""
    words = [[word.lower() for text in row for word in WORD.findall(text)] for row in rows]
    matches, _ = correlated_phrases(words, labels, longest=1, least_rows=2)
    strongest = islice(dict.fromkeys(match.phrase[0] for match in matches), most)
    return {word: np.array([word in row for row in words]) for word in strongest}


def telling_words(texts: Sequence[str], in_group: np.ndarray) -> list[str]:
    """Return the few words that best set a group of texts apart from the others."""
    words = [[word.lower() for word in WORD.findall(text)][:_TOKENS_PER_TEXT] for text in texts]
    matches, _ = correlated_phrases(words, in_group.astype(int), longest=1, least_rows=3)
    least = max(_TELLING_CORRELATION, 3.5 / len(texts) ** 0.5)
    return [match.phrase[0] for match in matches if match.label and match.correlation >= least][:_TELLING_WORDS]


def find_giveaways(texts: Sequence[str], labels: np.ndarray) -> list[Phrase]:
    """Return the phrases that are correlated with a class more than real evidence usually is, the strongest first.

    The texts must come in random order, since only the first ones are read.
    """
    rows, size = [], 0
    for text in texts:
        rows.append([token[0].lower() for token in _tokens(text)])
        if (size := size + len(rows[-1])) >= _SEARCHED_TOKENS:
            break
    threshold = max(_GIVEAWAY_CORRELATION, 4 / len(rows) ** 0.5)
    matches, _ = correlated_phrases(rows, labels[: len(rows)], least_correlation=threshold)
    matches.sort(key=lambda match: (-round(match.correlation, 2), -len(match.phrase), match.phrase))
    return list(dict.fromkeys(match.phrase for match in matches if match.rows >= _GIVEAWAY_ROWS))


def deal_out(texts: Sequence[str], giveaways: Collection[Phrase], donors: np.ndarray) -> list[str]:
    """Replace the give-aways of text `i` by those of text `donors[i]`, at the same relative positions."""
    known = set(giveaways)
    parts, dealt = [_take_out(text, known) for text in texts], []
    for (rest, _), donor in zip(parts, donors, strict=True):
        words = list(rest)
        for index, piece in reversed(parts[donor][1]):
            words.insert(round(index * len(rest) / max(len(parts[donor][0]), 1)), piece)
        dealt.append(" ".join(words) or " ")
    return dealt


def _take_out(text: str, giveaways: Collection[Phrase]) -> tuple[list[str], list[tuple[int, str]]]:
    """Return the remaining words, and each removed piece with the number of remaining words before it."""
    tokens, rest, pieces, end = _tokens(text), [], [], 0
    words = tuple(token[0].lower() for token in tokens)
    spans = (range(start, start + size) for size in range(1, _LONGEST + 1) for start in range(len(words) - size + 1))
    covered = {index for span in spans if words[span.start : span.stop] in giveaways for index in span}
    for inside, indices in groupby(range(len(tokens)), covered.__contains__):
        if inside:
            run = [tokens[index] for index in indices]
            rest += text[end : run[0].start()].split()
            pieces.append((len(rest), text[run[0].start() : run[-1].end()]))
            end = run[-1].end()
    return rest + text[end:].split(), pieces


def _tokens(text: str) -> list[re.Match[str]]:
    return list(islice(_GIVEAWAY_TOKEN.finditer(text), _TOKENS_PER_TEXT))


def _ngram_codes(tokens: list[str], rows: np.ndarray, longest: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each length, the positions at which its n-grams start, and an integer that identifies each n-gram."""
    vocabulary: dict[str, int] = {}
    ids = codes = np.array([vocabulary.setdefault(token, len(vocabulary)) for token in tokens], dtype=np.int64)
    for length in range(1, longest + 1):
        starts = np.flatnonzero(rows[: len(codes)] == rows[length - 1 :])
        if not len(starts):
            return
        yield length, starts, codes[starts]
        codes = np.unique(codes[:-1] * len(vocabulary) + ids[length:], return_inverse=True)[1]
