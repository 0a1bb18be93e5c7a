"""Normalise the spelling of column names and values."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,30})(?:\.0+|,00?)?")  # Not 1,000, which may be a thousand.
_EXPONENT = re.compile(r"[+-]?\d(\.\d+)?e\+\d\d?", re.IGNORECASE)
_SPACES = str.maketrans("\xa0\u202f", "  ", "\ufeff\u200b\0")


def cell_text(value: Any) -> str:
    """Return a cell as text without surrounding space. A missing value is empty, and the words NA or null are not."""
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).translate(_SPACES).replace("\r\n", "\n").replace("\r", "\n").strip()
    return unicodedata.normalize("NFC", text)


def column_key(name: Any) -> str:
    """Return a key that is the same for `Review Text`, `review-text` and `review_text`."""
    return re.sub(r"[\s_-]+", "_", cell_text(name).casefold())


def value_key(text: str) -> str:
    """Return a key that is the same for `Positive` and `positive`, or for `1.0` and `1`."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-")
    number = _WHOLE_NUMBER.fullmatch(str(float(text)) if _EXPONENT.fullmatch(text) else text)
    return str(int(number[1])) if number else re.sub(r"(?<=\w)\.$", "", " ".join(text.casefold().split()))


def written_key(text: str) -> str:
    """Like `value_key`, but keep letter case and leading zeros, by which people may tell two things apart."""
    text, key = " ".join(unicodedata.normalize("NFKC", text).split()), value_key(text)
    return key if is_number(key) and not re.match(r"[+-]?0\d", text) else re.sub(r"(?<=\w)\.$", "", text)


def is_number(key: str) -> bool:
    """Say whether a value's key is that of a number."""
    return bool(re.fullmatch(r"-?(\d+|\d*[.,]\d+)", key))


def usual_spellings(texts: Iterable[str]) -> dict[str, str]:
    """Return the commonest spelling of each value, by its key. Numbers come first, in their order."""
    counts = Counter(filter(None, texts))
    found: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text != value_key(text), text)):
        key, number = value_key(text), _WHOLE_NUMBER.fullmatch(text)
        found.setdefault(key, number[1].lstrip("+") if number else key if _EXPONENT.fullmatch(text) else text)
    return dict(sorted(found.items(), key=lambda item: value_order(item[0])))


def value_order(key: str) -> tuple[float, str]:
    """Sort numbers by their size, and words after them."""
    return int(key) if _WHOLE_NUMBER.fullmatch(key) else float("inf"), key
