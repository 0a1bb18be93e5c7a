"""Which words stand in which texts, which give a label away, and the texts with those dealt out at random."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, islice

import numpy as np

Phrase = tuple[str, ...]

LEAST_CORRELATION = 0.3  # Of a phrase's presence with a class. Honest words, such as "bad" in reviews, seldom reach it.

WORD = re.compile(r"<\w+>|\w+(?:['’]\w+)?")
_TOKEN = re.compile(r"\w+|[^\w\s]")
_LONGEST, _MOST_TOKENS, _FEWEST_ROWS, _SEARCHED_TOKENS = 3, 600, 10, 150_000


def word_table(rows: Sequence[Sequence[str]], most: int, least_rows: int) -> tuple[list[str], np.ndarray]:
    """Return the commonest words in lower case, and a mask, (rows, words), of the rows that have them."""
    present = [{word.lower() for text in row for word in WORD.findall(text)} for row in rows]
    counts = Counter(word for words in present for word in sorted(words))
    indices = {word: index for index, (word, count) in enumerate(counts.most_common(most)) if count >= least_rows}
    table = np.zeros((len(rows), len(indices)), dtype=bool)
    for row, words in enumerate(present):
        table[row, [indices[word] for word in words if word in indices]] = True
    return list(indices), table


def find_giveaways(texts: Sequence[str], labels: np.ndarray) -> list[Phrase]:
    """Return the runs of up to three words or marks that go with one class, the strongest first.

    The texts must come in random order, since only the first ones are read.
    """
    counts: Counter[tuple[Phrase, int]] = Counter()
    totals: Counter[Phrase] = Counter()
    rows = tokens = 0
    while rows < len(texts) and tokens < _SEARCHED_TOKENS:
        words = _tokens(texts[rows])
        phrases = {phrase for _, phrase in _phrases(words)}
        counts.update((phrase, labels[rows]) for phrase in phrases)
        totals.update(phrases)
        rows, tokens = rows + 1, tokens + len(words)
    shares, found = np.bincount(labels[:rows]) / rows, []
    for (phrase, label), count in counts.items():
        own, share = totals[phrase] / rows, shares[label]
        if count >= _FEWEST_ROWS and own < 1 and share < 1:
            correlation = (count / rows - own * share) / (own * (1 - own) * share * (1 - share)) ** 0.5
            if correlation >= max(LEAST_CORRELATION, 4 / rows**0.5):
                found.append((-round(correlation, 2), -len(phrase), phrase))
    return list(dict.fromkeys(phrase for *_, phrase in sorted(found)))


def deal_out(texts: Sequence[str], giveaways: Collection[Phrase], donors: np.ndarray) -> list[str]:
    """Take the give-aways out of each text, and put in those of the text at `donors`, as far into it as they stood."""
    known = set(giveaways)
    parts, dealt = [_take_out(text, known) for text in texts], []
    for (rest, _), donor in zip(parts, donors, strict=True):
        words = list(rest)
        for index, piece in reversed(parts[donor][1]):
            words.insert(round(index * len(rest) / max(len(parts[donor][0]), 1)), piece)
        dealt.append(" ".join(words) or " ")
    return dealt


def _take_out(text: str, giveaways: Collection[Phrase]) -> tuple[list[str], list[tuple[int, str]]]:
    """Return the remaining words, and each piece that was taken out with the number of those before it."""
    tokens, rest, pieces, end = _tokens(text), [], [], 0
    covered = {start + n for start, phrase in _phrases(tokens) if phrase in giveaways for n in range(len(phrase))}
    for inside, indices in groupby(range(len(tokens)), covered.__contains__):
        if inside:
            run = [tokens[index] for index in indices]
            rest += text[end : run[0].start()].split()
            pieces.append((len(rest), text[run[0].start() : run[-1].end()]))
            end = run[-1].end()
    return rest + text[end:].split(), pieces


def _tokens(text: str) -> list[re.Match[str]]:
    return list(islice(_TOKEN.finditer(text), _MOST_TOKENS))


def _phrases(tokens: Sequence[re.Match[str]]) -> Iterator[tuple[int, Phrase]]:
    words = tuple(token[0].lower() for token in tokens)
    return ((n, words[n : n + size]) for size in range(1, _LONGEST + 1) for n in range(len(words) - size + 1))
