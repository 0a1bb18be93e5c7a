"""Tell texts in another language from English ones, however noisy, with no model.

Only positive evidence counts: another script, accents, and another language's common words or endings. Typing errors,
code, ids, emoji and made-up words give none.
"""

import re
import unicodedata
from collections.abc import Sequence

from datasets import Dataset

from hf_divbias.data.common_words import ENGLISH_WORDS, OTHER_WORDS
from hf_divbias.data.rows import sample_indices, stored_rows

SAMPLED_ROWS, _READ_CHARACTERS = 500, 600
_MANY = 0.1
_OTHER_SCRIPT_SHARE, _OTHER_WORD_SHARE = 0.3, 0.1

_NO_PROSE = re.compile(r"https?://\S+|www\.\S+|@[A-Za-z0-9_.]+")
_OTHER_SCRIPT = re.compile(r"[^\W\d_\x00-\u036f\u1d00-\u1eff]")
_LATIN = re.compile(r"[A-Za-z\u00c0-\u024f\u1e00-\u1eff]")
_PUNCTUATION = ".,;:!?¿¡\"'“”„«»()…-"
_ELISION = re.compile(r"(?:[cdjlmns]|qu|dell|all|nell|un)'[aeiouh]")
_ENDING = re.compile(
    r"(?<=\w{4})(?:(?<!s)ung|ungen|[hk]eit|liche?[nrs]?|ische[nrs]?|ieren|lijke?|heid|zion[ei]|mente|miento|idad|nya|kan)$"
)


def sample_texts(rows: Dataset, columns: Sequence[str]) -> list[str]:
    """Return the input texts of a fixed random sample of rows. Of a long text, only both ends are taken."""
    sample = stored_rows(rows, columns, sample_indices(len(rows), SAMPLED_ROWS))
    return [_both_ends(text) for row in sample for text in row]


def has_other_languages(rows: Dataset, columns: Sequence[str]) -> bool:
    """Say whether many of the input texts are not in English."""
    texts = sample_texts(rows, columns)
    return are_many(sum(map(in_other_language, texts)), len(texts))


def are_many(count: int, total: int) -> bool:
    """Say whether so many texts of a sample are a tenth of it, and more than a stray one or two."""
    return count >= _MANY * total and (count > 2 or 2 * count > total)


def in_other_language(text: str) -> bool:
    """Say whether a text shows that it is not in English."""
    text = prose_of(text)
    other, latin = "".join(_OTHER_SCRIPT.findall(text)), len(_LATIN.findall(text))
    size = len(other.encode())  # A Chinese or Thai character says more than a letter does, and takes more bytes.
    if other and (len(set(other)) > 1 or not latin) and size >= _OTHER_SCRIPT_SHARE * (size + latin):
        return True
    pieces = (piece.strip(_PUNCTUATION) for piece in text.replace("’", "'").split())
    words = [piece for piece in pieces if piece.replace("'", "").isalpha()]
    evidence = sum(_evidence(word, opens=not index) for index, word in enumerate(words))
    english = sum(word.lower() in ENGLISH_WORDS for word in words)
    return evidence > english and evidence >= max(1, _OTHER_WORD_SHARE * len(words))


def prose_of(text: str) -> str:
    """Return a text without links and handles, and with decorative letters made plain."""
    return _NO_PROSE.sub(" ", unicodedata.normalize("NFKC", text))


def _evidence(word: str, opens: bool) -> float:
    """Return 1 for a word of another language, or less if it may be part of a name, as in `Las Vegas` or `Zoë`."""
    lower = word.lower()
    if lower in OTHER_WORDS:
        return 1.0 if opens or word.islower() else 0.25
    accented = not lower.isascii() and bool(_LATIN.match(lower))
    if accented or _ELISION.match(lower) or _ENDING.search(lower):
        return 1.0 if word.islower() else 0.5
    return 0.0


def _both_ends(text: str) -> str:
    half = _READ_CHARACTERS // 2
    return text if len(text) <= _READ_CHARACTERS else f"{text[:half]} {text[-half:]}"
