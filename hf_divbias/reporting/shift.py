"""Say what an audit found of a distribution shift, and of groups of rows that are unlike any class."""

from collections.abc import Sequence

from hf_divbias.auditing.records import Audit, Difference, Example
from hf_divbias.auditing.shift import LEAST_TELLING
from hf_divbias.reporting.diagnosis import printable

_SIGNS = {
    "group": "Some of them lie together, away from the known rows.",
    "within_classes": "The rows of a class have changed, as they do when a shortcut stops working.",
    "confidence": "Their classes are less clear.",
}
_ENOUGH_FOR_A_GROUP = 300  # With fewer rows, a new class of under a tenth of them is often missed.
_QUOTED = 100  # Characters.


def shift_headline(audit: Audit) -> str:
    """Return the result of an audit that looked for no cue, in one line."""
    if audit.shift.reference is None:
        return "Nothing could be checked"
    if audit.shift.detected:
        return "The rows have shifted: it is time to label again"
    return "No shift was found" if _is_telling(audit) else "Too few rows to tell"


def shift_sentences(audit: Audit) -> list[str]:
    """Say whether the rows differ from the reference. Finding no difference is said only where that means something."""
    shift, reference = audit.shift, printable(audit.shift.reference or "")
    if not reference:
        return []
    if differing := {name: found for name, found in shift.splits.items() if found.detected}:
        signs = [_SIGNS[sign] for found in differing.values() for sign in found.signs if sign in _SIGNS]
        return [f"The {' and the '.join(differing)} rows differ from {reference} (a distribution shift).", *signs[:1]]
    if shift.detected:
        return [f"The new rows look like {reference}, but a cue has lost its meaning (a distribution shift)."]
    if list(audit.rows) == ["train"]:
        return ["No target or test rows were given to look for a shift."]
    if not _is_telling(audit):
        return ["Too few rows were given to tell whether there is a distribution shift."]
    found = next(iter(shift.splits.values()))
    if _is_same(found):
        return [f"No distribution shift was detected: these are {reference}."]
    few = found.compared is not None and min(found.compared) < _ENOUGH_FOR_A_GROUP
    caveat = f"With under {_ENOUGH_FOR_A_GROUP} distinct rows on a side, a small new class can be missed."
    return [f"No distribution shift was detected: the new rows look like {reference}.", *[caveat] * few]


def group_lines(audit: Audit) -> list[str]:
    """Return the groups, or failing those the rows that differ the most, as text for a terminal."""
    lines = ["Groups of rows that are unlike any class (rows are counted from 0):"] if audit.groups else []
    for number, group in enumerate(audit.groups, 1):
        size = f"{len(group.rows):,} rows ({group.share:.0%})"
        words = f" Telling words: {', '.join(group.words)}." * bool(group.words)
        lines += [f"  {number}. {size}, most often called {group.answer}.{words}", *_quoted(group.examples)]
    for found in audit.shift.splits.values():
        if found.compared and found.examples and not audit.groups:
            lines += ["No group is unlike every class. These differ the most (rows are counted from 0):"]
            lines += _quoted(found.examples)
    return list(map(printable, lines))


def _quoted(examples: Sequence[Example]) -> list[str]:
    if examples[0].picture:
        return [f"     rows {', '.join(str(example.row) for example in examples)}"]
    texts = {example.row: " | ".join(map("".join, example.texts)) for example in examples}
    return [f"     row {row}: {text[:_QUOTED]}{'…' * (len(text) > _QUOTED)}" for row, text in texts.items()]


def _is_same(found: Difference) -> bool:
    return found.shared_rows > 0 and found.compared is None


def _is_telling(audit: Audit) -> bool:
    known = audit.rows.get("train") or audit.rows.get("test", 0)
    return any(
        _is_same(found) or min(found.compared or (known, audit.rows[name])) >= LEAST_TELLING
        for name, found in audit.shift.splits.items()
    )
