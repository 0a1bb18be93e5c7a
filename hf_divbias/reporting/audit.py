"""Describe an audit: what is wrong, what to do next, and the HTML page."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hf_divbias.auditing.records import Audit
from hf_divbias.reporting.diagnosis import cue_name, ignorable, ignorable_words, leanings, names_its_class, printable
from hf_divbias.reporting.rendering import PAGES
from hf_divbias.reporting.shift import group_lines, shift_headline, shift_sentences
from hf_divbias.reporting.steps import Step, command_line, free_folder, python_keywords, reading_flags

_MOST_SUSPECTED = 3


@dataclass(frozen=True)
class Subject:
    """The model and the rows that were audited, as a command names them.

    Attributes:
        weights: What `train` can start from: `model`, or the exported model if that is a run.
        files: By split, the path of its file, or None for rows that came from memory.
        flags: The flags for reading them that the user gave.
        run: The run that made the model, if more labels can be given to it.
        repaired: Whether a run has already done something about the model's shortcuts.
        start: Further flags that go with `weights`.
        audit_file: Where the audit is written, if anywhere.
    """

    model: str
    weights: str
    files: Mapping[str, str | None] = field(default_factory=dict)
    flags: Mapping[str, object] = field(default_factory=dict)
    run: str | None = None
    repaired: bool = False
    start: Mapping[str, object] = field(default_factory=dict)
    audit_file: str | None = None

    def train(self, text: str, folder: str, files: Mapping[str, str | None], **more: object) -> Step:
        """Return a step that trains from this model. Rows from memory leave it without a shell command."""
        flags = {"model_name_or_path": self.weights} | {f"{split}_file": path for split, path in files.items() if path}
        settings = {**flags, **self.start, **self.flags, **more, "output_dir": str(free_folder(Path("runs", folder)))}
        rows = "".join(f"{split}=YOUR_{split.upper()}, " for split, path in files.items() if not path)
        command = None if rows else command_line("train", **settings)
        return Step(text, command, f"Run.train({rows}{python_keywords(settings)})", bool(rows))


def headline(audit: Audit) -> str:
    """Return the result in one line."""
    if audit.cues_from is None:
        return shift_headline(audit)
    if shown := audit.shown:
        return f"The model takes {'a shortcut' if len(shown) == 1 else f'{len(shown)} shortcuts'}"
    if count := len(audit.suspected):
        return f"No shortcut was shown, but {'1 cue is' if count == 1 else f'{count} cues are'} suspected"
    differ = "differ from training" if audit.cues_from == "train" else "have shifted"
    return f"No shortcut was found, but your rows {differ}" if audit.shift.detected else "Nothing found"


def sentences(audit: Audit) -> list[str]:
    """Return the sentences that explain the headline."""
    if audit.cues_from is None:
        return shift_sentences(audit)
    leans = leanings(sorted(audit.shown or audit.suspected, key=names_its_class))
    if audit.shown and audit.cues_from != "train":
        found = f"{leans} The labels of the test rows do not bear that out."
    elif audit.shown:
        found = f"{leans} That works in the training rows, and fails where the model is used."
    elif audit.suspected:
        found = f"{leans} Real evidence does that too, and no row given shows it to mislead."
    else:
        found = f"Of {audit.cues_tried:,} cues tried, none both sways the model and is in doubt."
        found += " A shortcut of a kind that is not checked may remain."
    return [found, *shift_sentences(audit)]


def next_steps(audit: Audit, subject: Subject) -> list[Step]:
    """Return the repairs and further checks that fit the findings, the most useful first."""
    if audit.cues_from != "train":
        return _steps_without_training_rows(audit, subject)
    steps = _repair_by_name(audit, subject)
    if audit.shown:
        remains = [Step("This model has been repaired, but the cues above still sway it.")] * subject.repaired
        return [*remains, *steps, _label(subject, f"{'Or adapt' if steps else 'Adapt'} it with a few labels.")]
    if audit.suspected:
        steps.insert(0, Step("Look at the suspected cues. One that is a fair reason for its class needs no repair."))
    if len(audit.rows) == 1:
        again = "Audit again with rows from where the model will be used: --target_file, or with labels --test_file."
        return [*steps, Step(again)]
    if audit.shift.detected and subject.repaired:
        done = "This model has been repaired. A repair changes the model and not the rows, so they still differ."
        return [*steps, Step(done)]
    if audit.shift.detected:
        return [*steps, _label(subject, "If the model does poorly on the new rows, adapt it with a few labels.")]
    return steps or [Step("Nothing needs repair. Audit again when your rows change.")]


def audit_page(audit: Audit, subject: Subject) -> str:
    """Return the page. All text from users is escaped."""
    words = {"headline": headline(audit), "sentences": sentences(audit), "steps": next_steps(audit, subject)}
    return PAGES.get_template("audit.html").render(audit=audit, subject=subject, **words)


def audit_summary(audit: Audit) -> str:
    """Return the findings as text for a terminal."""
    lines = [
        f"{found.number:>3}. {found.status:<9}  {cue_name(found)} -> {found.class_name} "
        f"(correlation {found.tie.strength:.2f}, effect {100 * found.effect.change:+.0f} points)"
        for found in audit.shortcuts
    ]
    lines += [*shift_sentences(audit), *group_lines(audit), *map(printable, audit.notes)]
    for step in audit.next_steps:
        lines += [step.text, *([f"  {step.line}"] if step.line else [])]
    return "\n".join([f"{headline(audit)}.", *lines])


def _steps_without_training_rows(audit: Audit, subject: Subject) -> list[Step]:
    steps = []
    if audit.shown or audit.shift.detected:
        steps.append(_label(subject, "Label a few of these rows, to see how the model does on them and to adapt it."))
    if audit.groups:
        steps.append(Step("If a group is a new class, label it so, and give that name to select with --new_classes."))
    if audit.suspected and not audit.shown:
        steps.append(Step("Look at the suspected cues. One that is a fair reason for its class needs no repair."))
    if audit.shift.tested and not steps:
        return [Step("Nothing calls for new labels. Check again when you have new rows.")]
    if audit.shift.reference and not steps:
        return [Step("Check again with more rows.")]
    return steps or [Step("Audit again with the rows that the model was trained on, if you can get them.")]


def _label(subject: Subject, text: str) -> Step:
    if subject.run and "target" in subject.files:
        reading = reading_flags(subject.flags)
        if path := subject.files["target"]:
            return Step(text, command_line("ask", subject.run, target_file=path, **reading))
        keywords = f", {python_keywords(reading)}" * bool(reading)
        return Step(text, None, f"Run.open({subject.run!r}).ask(target=YOUR_TARGET{keywords})", from_memory=True)
    if subject.run:
        return Step(text, command_line("ask", subject.run))
    files = {**subject.files, "target": subject.files.get("target", subject.files.get("test"))}
    if "target" not in subject.files and "test" in subject.files:
        text += " They come from the test rows, and are then left out of the score."
    return subject.train(f"{text} This prepares it, and then says how to label:", "repaired", files)


def _repair_by_name(audit: Audit, subject: Subject) -> list[Step]:
    if audit.shown:
        # The model would turn next to the cues that fail in use, although it does without them now.
        failing = (one for one in audit.cleared if any(use.verdict == "fails" for use in one.in_use.values()))
        chosen = ignorable([*audit.shown, *(one for one in failing if one.words or one.kind == "region")])
        text = "Refit the model to ignore these cues. It needs no new labels."
    else:
        chosen = ignorable(audit.suspected)[: _MOST_SUSPECTED * (not subject.repaired)]
        text = "If some cues should not matter, make the model blind to them. Take real evidence off this list first."
    if not chosen:
        return []
    if subject.audit_file:
        numbers = sorted(found.number for found in chosen)
        return [subject.train(text, "blind", subject.files, ignore_findings=numbers, audit_file=subject.audit_file)]
    if words := ignorable_words(chosen):
        return [subject.train(text, "blind", subject.files, ignore_words=words)]
    return [Step("To make the model blind to a cue, audit again with --output_dir. That prints the command.")]
