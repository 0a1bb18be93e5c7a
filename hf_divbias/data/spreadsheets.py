"""Undo what a spreadsheet does to a typed label: `1-2` becomes a date, `10%` becomes 0.1, and `1:2` a time."""

import logging
import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from hf_divbias.data.labels import LabelRules, match_labels

logger = logging.getLogger(__name__)

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:r?uary|ch|il|e|y|ust|t|t?ember|ober)?"
_SHOWN_DATE = re.compile(  # How spreadsheets write dates.
    rf"(\d{{4}}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d)([ t]0?0:00(:00)?)?"
    rf"|\d\d?[-. ]+{_MONTH}([-. ]+\d+)?|{_MONTH}[- ]\d+",
    re.IGNORECASE,
)
_DAYS = ("%m %d", "%d %m", "%b %d", "%d %b")
_DATES = ("%Y %m %d", *(f"{start} {year}" for start in (*_DAYS, "%m", "%b") for year in ("%y", "%Y")), "%Y %m")
_TRUTH = {"true": "true wahr vrai verdadero vero waar", "false": "false falsch faux falso onwaar"}
_ADVICE = "Give the label cells the format Text, and type the labels again."


def restored_labels(
    labels: Sequence[str], classes: Sequence[str] | None, rules: LabelRules, where: object
) -> list[str]:
    """Replace each label that is no class by the class that a spreadsheet made it from, if only one class fits.

    Without `classes`, the labels that are dates are matched against those that are not.
    """
    distinct = [label for label in dict.fromkeys(labels) if label]
    if classes is None:
        changed = list(filter(_SHOWN_DATE.fullmatch, distinct))
        known: Sequence[str] = [label for label in distinct if not _SHOWN_DATE.fullmatch(label)]
    else:
        matched = match_labels(distinct, classes, rules)
        changed, known = [label for label in distinct if label not in matched], classes
    originals = {label: fits[0] for label, fits in _sources(changed, known).items() if len(fits) == 1}
    if originals:
        listing = ", ".join(f"{label!r} as {name!r}" for label, name in list(originals.items())[:10])
        logger.warning(f"{where}: a spreadsheet seems to have changed some labels. Read {listing}.")
    if classes is None and (dates := [label for label in changed if label not in originals]):
        logger.warning(
            f"{where}: labels such as {dates[0]!r} are dates. A spreadsheet may have made them of labels such as 1-2. "
            f"If so: {_ADVICE}"
        )
    return [originals.get(label, label) for label in labels]


def conversion_hint(label: str, classes: Sequence[str]) -> str:
    """Return sentences on what a spreadsheet did to an unknown label, or nothing if that is not the cause."""
    if fits := _sources([label], classes)[label]:
        kind = "a date" if _shown_dates(label) else "a number"
        return f" A spreadsheet seems to have turned {' or '.join(map(repr, fits))} into {kind}. {_ADVICE}"
    if _SHOWN_DATE.fullmatch(label) or (re.search(r"\d\W+[^\W\d]{3}", label) and any(map(_typed_dates, classes))):
        return f" A spreadsheet seems to have turned it into a date. {_ADVICE}"
    return ""


def _sources(labels: Sequence[str], classes: Sequence[str]) -> dict[str, list[str]]:
    """Return, for each label, the classes that a spreadsheet could have turned into it."""
    typed = {name: values for name in (classes if labels else ()) if (values := _values(name) | _typed_dates(name))}
    shown = {label: _values(label) | _shown_dates(label) for label in labels}
    return {label: [name for name, values in typed.items() if values & shown[label]] for label in labels}


def _values(text: str) -> set[Hashable]:
    """Return the number, the time of day or the truth value that a spreadsheet reads in a text."""
    if time := re.fullmatch(r"(\d\d?):(\d\d?)(?::(\d\d?))?", text):
        return {("time", *map(int, time.groups("0")))}
    digits = re.sub(r"^\((.*)\)$", r"-\1", re.sub(r"[\s$€£%]", "", text))
    if not re.fullmatch(r"[+-]?\d*[.,]?\d+(e[+-]?\d+)?", digits, re.IGNORECASE):
        return {truth for truth, words in _TRUTH.items() if text.lower() in words.split()}
    number = float(digits.replace(",", "" if re.search(r"[1-9]\d*,\d{3}$", digits) else "."))
    return {f"{number / 100 if '%' in text else number:.15g}"}


def _typed_dates(text: str) -> set[Hashable]:
    """Return every (year, month, day) that a typed text may be read as. The year is None if the text gives none."""
    words = re.findall(r"[a-z]+|[^-/.,\sa-z]+", re.sub(_MONTH, r"\1", re.sub(r"[ t]0?0:00(:00)?$", "", text.lower())))
    found: set[Hashable] = set()
    for pattern in (*_DAYS, *_DATES) if len(words) in (2, 3) else ():
        with suppress(ValueError):
            leap_year = pattern in _DAYS  # A year is added, so that 29 February exists.
            date = datetime.strptime(" ".join(words) + " 2000" * leap_year, pattern + " %Y" * leap_year)
            found.add((None if leap_year else date.year % 100, date.month, date.day))
    return found


def _shown_dates(text: str) -> set[Hashable]:
    """Return the dates that a cell may hold, each with and without its year. Five digits are a date's serial number."""
    if re.fullmatch(r"[3-5]\d{4}", text):
        text = f"{datetime(1899, 12, 30) + timedelta(int(text)):%Y-%m-%d}"
    dates = _typed_dates(text) if _SHOWN_DATE.fullmatch(text) else set()
    return dates | {(None, *date[1:]) for date in dates if isinstance(date, tuple)}
