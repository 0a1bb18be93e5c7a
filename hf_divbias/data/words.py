"""Split texts into words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

# Accents, and the vowel signs of Thai, Hindi or Arabic. They belong to their word, but `\w` leaves them out.
_MARKS = "".join(one for one in map(chr, range(0x300, 0x2000)) if unicodedata.category(one)[0] == "M")
# Thai and Lao, Burmese, Khmer, kana and Han are written without spaces. Each of their letters counts as a word.
_UNSPACED = r"\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
SPACED_LETTER, _LETTER = rf"[^\W{_UNSPACED}]", rf"(?=\w)[{_UNSPACED}][{_MARKS}]*"
UNSPACED_RUN = re.compile(rf"((?:{_LETTER})+)")
WORD = re.compile(rf"<\w+>|{SPACED_LETTER}+(?:[{_MARKS}]{SPACED_LETTER}*)*(?:['’]{SPACED_LETTER}+)?|{_LETTER}")


def word_table(rows: Sequence[Sequence[str]], most: int, least_rows: int) -> tuple[list[str], np.ndarray]:
    """Return the commonest words in lower case, and a mask, (rows, words), of the rows that have them."""
    present = [{word.lower() for text in row for word in WORD.findall(text)} for row in rows]
    counts = Counter(word for words in present for word in sorted(words))
    indices = {word: index for index, (word, count) in enumerate(counts.most_common(most)) if count >= least_rows}
    table = np.zeros((len(rows), len(indices)), dtype=bool)
    for row, words in enumerate(present):
        table[row, [indices[word] for word in words if word in indices]] = True
    return list(indices), table
