"""What was wrong with a run's control: its shortcut, and any distribution shift."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from hf_divbias.auditing.records import Audit, BriefFinding, Example, Finding
from hf_divbias.auditing.shift import LEAST_TELLING
from hf_divbias.data.roles import Role
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.storage.results import Results

Found = TypeVar("Found", bound=Finding)

_NAMED, _MOST_IGNORED, _MOST_WORDS, _STEM = 3, 6, 12, 4
_GIVEAWAY = 0.5  # The least gap between a cue's share of one class and its share of the others.


def printable(text: str) -> str:
    """Return a user's text on one line, with nothing that a terminal would obey."""
    return "".join(letter if letter.isprintable() else " " if letter.isspace() else "?" for letter in text)


def cue_name(found: Finding) -> str:
    """Return the cue as it can stand in a sentence."""
    name = f"“{found.cue}”" if found.kind == "words" else found.cue
    return printable(f"{name} in the column {found.column}" if found.column and found.kind != "one_side" else name)


def leanings(findings: Sequence[Finding]) -> str:
    """Say in one sentence what the first few cues do to the model."""
    text = "; ".join(f"{cue_name(found)} pushes it towards {found.class_name}" for found in findings[:_NAMED])
    return f"{text[:1].upper()}{text[1:]}."


def names_its_class(found: Finding) -> bool:
    """Say whether a cue is its class's own name, as "billing" and "bills" are for billing. That is fair evidence."""
    words, names = (re.findall(r"[^\W_]+", text.lower()) for text in (found.cue, found.class_name))
    stems = {name[:_STEM] for name in names}
    return found.kind == "words" and bool(words) and all(word[:_STEM] in stems for word in words)


def ignorable(findings: Iterable[Found]) -> list[Found]:
    """Return the findings to offer for a repair. A class's own name comes last, and only if shown."""
    return sorted((one for one in findings if one.status == "shown" or not names_its_class(one)), key=names_its_class)


def ignorable_words(findings: Iterable[Finding]) -> list[str]:
    """Return the words among those, for `ignore_words`."""
    words = dict.fromkeys(one.cue for one in ignorable(findings) if one.kind == "words" and one.cue.isprintable())
    return list(words)[:_MOST_WORDS]


def culprits(results: Results) -> list[BriefFinding]:
    """Return the control's shortcuts that were shown, or else the suspected cues that all but give a class away."""
    found = results.audit.shortcuts if results.audit else []
    telling = [one for one in found if (one.in_class or 0) - (one.elsewhere or 0) >= _GIVEAWAY]
    shown = sorted((one for one in found if one.status == "shown"), key=names_its_class)
    return shown or [one for one in telling if not names_its_class(one)]


def shortcut_sentences(results: Results, control: str) -> list[str]:
    """Name the shortcut, as surely as the evidence allows. `control` is what to call the model that takes it."""
    if not results.pooled:
        return _inferred(results)
    if results.audit is None:
        return []
    found, who = culprits(results), control.capitalize()
    if found and found[0].status == "shown":
        return [
            f"{who} takes a shortcut.",
            leanings(found),
            "That works in the training rows, and fails in the target.",
        ]
    if found:
        return [f"{who} leans on {_with_shares(found[0])}.", "Unless that is fair evidence, it is a shortcut."]
    if suspected := _suspected(results):
        doubt = "That may be fair evidence" + "." * bool(results.target)
        doubt += ": it takes target rows to show a shortcut." * (not results.target)
        return [f"No shortcut was shown in {control}.", leanings(suspected), doubt]
    return [f"The audit of {control} found no shortcut of the kinds that it checks."]


def ignored_sentences(settings: Mapping[str, Any]) -> list[str]:
    """Name the cues that a run's settings ask it to ignore."""
    names = [f"“{word}”" for word in settings.get("ignore_words") or ()]
    names += [one.get("name", f"a finding of the kind {one['kind']}") for one in settings.get("ignore_cues") or ()]
    names += [f"what the column {column} marks" for column in [settings.get("ignore_column")] if column]
    more = f", and {len(names) - _MOST_IGNORED:,} more" * (len(names) > _MOST_IGNORED)
    return [printable(f"The cue to ignore: {', '.join(names[:_MOST_IGNORED])}{more}.")] * bool(names)


def start_sentences(results: Results) -> list[str]:
    """Say what a run without training rows started from, and what could therefore not be done."""
    if results.start == "names":
        return ["There were no training rows: the control matches each row with the names of the classes."]
    unknown = "shortcuts and shifts were not searched for"
    if not Role.VALIDATION.among(results.splits):
        unknown += ", and the model was not checked on rows like those that it was first trained on"
    return [f"The run started from a classifier with no training rows, so {unknown}."] * bool(results.start)


def shift_sentences(results: Results) -> list[str]:
    """Say whether the target differs from training. Finding no difference is said only where that means something."""
    target = results.target
    if target is None or results.start:
        return []
    if target.shifted or (results.audit and results.audit.shifted):
        return ["The target rows differ from the training rows (a distribution shift)."]
    if target.shifted is None or culprits(results):
        return []
    if min(target.rows, results.data.rows["train"]) < LEAST_TELLING:
        return ["There are too few rows to tell whether the target differs from training."]
    return ["No difference between the target rows and the training rows was detected."]


def marked_example(results: Results, audit: Audit | None) -> Example | None:
    """Return a training row with the first cue that the audit's sentences name."""
    if audit is None or results.audit is None:
        return None
    first = [(one.cue, one.class_name) for one in (culprits(results) or _suspected(results))[:1]]
    rows = [row for one in audit.shortcuts if (one.cue, one.class_name) in first for row in one.examples]
    return min(rows, key=lambda row: sum(len(piece) for text in row.texts for piece in text), default=None)


def _suspected(results: Results) -> list[BriefFinding]:
    return [one for one in results.audit.shortcuts if not names_its_class(one)] if results.audit else []


def _with_shares(found: BriefFinding) -> str:
    return (
        f"{cue_name(found)}, which is in {found.in_class:.0%} of the training rows of {found.class_name} and "
        f"{found.elsewhere:.0%} of the others"
    )


def _inferred(results: Results) -> list[str]:
    if results.inference_problem:
        return [results.inference_problem, *["The plain model was kept."] * (results.head == CONTROL)]
    if not results.inferred_environments:
        return []
    if found := results.inferred_cue:
        return [f"Two environments were inferred. They differ in {_with_shares(found)}."]
    return [
        "Two environments were inferred, but no cue was found that sets them apart.",
        "They may be only the easy and the hard rows. The report shows some of each.",
    ]
