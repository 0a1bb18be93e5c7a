"""Describe an audit: what is wrong, what to do next, and the HTML page."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hf_divbias.auditing.records import Audit
from hf_divbias.reporting.diagnosis import cue_name, leanings
from hf_divbias.reporting.rendering import PAGES

_NAMED, _MOST_WORDS = 3, 12


@dataclass(frozen=True)
class Subject:
    """The model and the files that were audited, as a command names them.

    Attributes:
        weights: What `train` can start from: `model`, or the exported model if that is a run.
        files: By split, the paths of those that were files.
        flags: The flags for reading them that the user gave.
    """

    model: str
    weights: str
    files: Mapping[str, str] = field(default_factory=dict)
    flags: Sequence[str] = ()
    class_names: Sequence[str] = ()

    def reading(self, splits: Sequence[str]) -> list[str]:
        """Return the flags that read these splits, with a placeholder for each that has no file."""
        files = (word for split in splits for word in (f"--{split}_file", self.files.get(split, split.upper())))
        return [*files, *self.flags, *["--class_names", *self.class_names] * bool(self.class_names)]

    def train(self, splits: Sequence[str], *more: str) -> str:
        """Return a command that trains from this model."""
        return shlex.join(["hf-divbias", "train", "--model_name_or_path", self.weights, *self.reading(splits), *more])


@dataclass(frozen=True)
class Step:
    """Something to do, and the commands for it."""

    text: str
    commands: list[str]


def headline(audit: Audit) -> str:
    """Return the result in one line."""
    if shown := audit.shown:
        return f"The model takes {'a shortcut' if len(shown) == 1 else f'{len(shown)} shortcuts'}"
    if count := len(audit.suspected):
        return f"No shortcut was shown, but {'1 cue is' if count == 1 else f'{count} cues are'} suspected"
    return "No shortcut was found, but your rows differ from training" if audit.shift.detected else "Nothing found"


def sentences(audit: Audit) -> list[str]:
    """Return the sentences that explain the headline."""
    leans = leanings(audit.shown or audit.suspected)
    if audit.shown:
        found = f"{leans} That works in the training rows, and fails where the model is used."
    elif audit.suspected:
        found = f"{leans} Real evidence does that too, and no row given shows it to mislead."
    else:
        found = f"Of {audit.cues_tried:,} cues tried, none both sways the model and is in doubt."
        found += " A shortcut of a kind that is not checked may remain."
    return [found, _shift_sentence(audit)]


def next_steps(audit: Audit, subject: Subject) -> list[Step]:
    """Return the further checks, and the repairs, that fit the findings."""
    steps = [_audit_again(subject)] * (len(audit.rows) == 1) + _repair_by_name(audit, subject)
    if audit.shown or audit.shift.detected:
        text = f"{'Or repair' if steps else 'Repair'} it with a few labels: train, label what ask writes, and select."
        train = subject.train(["train", "target"], "--output_dir", "runs/repaired")
        select = "hf-divbias select runs/repaired --selection_file runs/repaired/questions.csv"
        steps.append(Step(text, [train, "hf-divbias ask runs/repaired", select]))
    elif audit.suspected:
        steps.insert(
            0, Step("Look at the suspected cues. One that is a fair reason for its class needs no repair.", [])
        )
    return steps or [Step("Nothing needs repair. Audit again when your rows change.", [])]


def audit_page(audit: Audit, subject: Subject) -> str:
    """Return the page. All text from users is escaped."""
    words = {"headline": headline(audit), "sentences": sentences(audit), "steps": next_steps(audit, subject)}
    return PAGES.get_template("audit.html").render(audit=audit, subject=subject, **words)


def audit_summary(audit: Audit) -> str:
    """Return the findings as text for a terminal."""
    lines = [
        f"  {found.status:<9}  {cue_name(found)} -> {found.class_name} "
        f"(correlation {found.tie.strength:.2f}, effect {100 * found.effect.change:+.0f} points)"
        for found in audit.shortcuts
    ]
    return "\n".join([f"{headline(audit)}.", *lines, _shift_sentence(audit)])


def _audit_again(subject: Subject) -> Step:
    text = "Audit again with rows from where the model will be used. Labelled ones (--test_file) tell the most."
    end = [*subject.reading(["train", "target"]), "--output_dir", "audit-2"]
    return Step(text, [shlex.join(["hf-divbias", "audit", subject.model, *end])])


def _repair_by_name(audit: Audit, subject: Subject) -> list[Step]:
    named = [found.cue for found in audit.shown if found.kind == "words"]
    text = "Make the model blind to these words. It needs no new labels."
    if named:  # The model would turn next to the cues that fail in use, although it does without them now.
        failing = (one for one in audit.cleared if any(use.verdict == "fails" for use in one.in_use.values()))
        named += [found.cue for found in failing if found.kind == "words"]
    if not named:
        named = [found.cue for found in audit.suspected[:_NAMED] if found.kind == "words"]
        text = "If some words should not matter, make the model blind to them. Take real evidence off this list first."
    words = [" " * cue.startswith("-") + cue for cue in dict.fromkeys(named)]  # Or a hyphen would start a flag.
    command = subject.train(["train"], "--ignore_words", *words[:_MOST_WORDS], "--output_dir", "runs/blind")
    return [Step(text, [command])] * bool(words)


def _shift_sentence(audit: Audit) -> str:
    if differing := [name for name, found in audit.shift.splits.items() if found.detected]:
        return f"The {' and the '.join(differing)} rows differ from the training rows (a distribution shift)."
    if audit.shift.detected:
        return "The new rows look like the training rows, but a cue has lost its meaning (a distribution shift)."
    if audit.shift.tested:
        return "No distribution shift was detected: the new rows look like the training rows."
    return f"{'No' if len(audit.rows) == 1 else 'Too few'} target or test rows were given to look for a shift."
