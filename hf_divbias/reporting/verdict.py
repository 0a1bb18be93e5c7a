"""What a run comes to. The terminal, a notebook, the report, the labelling page and the card all state this."""

from dataclasses import dataclass
from pathlib import Path

from hf_divbias.auditing.records import Audit, Example
from hf_divbias.reporting.diagnosis import (
    ignored_sentences,
    marked_example,
    printable,
    shift_sentences,
    shortcut_sentences,
)
from hf_divbias.reporting.quality import Quality
from hf_divbias.reporting.rendering import PAGES
from hf_divbias.reporting.standing import Outcome, Standing
from hf_divbias.reporting.steps import Adviser, Step, command_line
from hf_divbias.selection.rules import main_selection
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.results import Results


@dataclass(frozen=True)
class Verdict:
    """The facts on the model in a run's `model/`. Texts are plain, may quote the user, and are empty if unknown.

    Attributes:
        outcome: What the headline says of the model against the control.
        standing: The scores `before` and `after` with the `gain`, and in `basis` where they come from. It is None if
            there are neither test rows nor enough labels.
        shortcut: What the control leans on, and whether the target differs from training.
        example: A training row with that cue marked.
        repair: What was done.
        source_loss: What that costs on rows like the training ones.
        notes: Further figures, and what to know when reading them.
        advice: What the labels call for, with no word of commands.
        step: The one thing to do next: its `text`, and any `command`.
        labels_look_wrong: Whether the advice is to check them.
    """

    headline: str
    outcome: Outcome
    standing: Standing | None
    shortcut: str
    example: Example | None
    repair: str
    source_loss: str
    notes: list[str]
    advice: str
    step: Step | None
    labels_look_wrong: bool = False

    @property
    def commands(self) -> list[str]:
        """The next step's command, if it has one."""
        return [self.step.command] if self.step and self.step.command else []

    def html(self) -> str:
        """Return it for a notebook, with its own styles and the next step in Python. All text is escaped."""
        return PAGES.get_template("notebook.html").render(verdict=self)

    def __str__(self) -> str:
        texts = self.example.texts if self.example else []
        marked = ["".join(f"[{piece}]" if n % 2 else piece for n, piece in enumerate(pieces)) for pieces in texts]
        paragraphs = [
            [self.headline, str(self.standing or ""), " ".join(self.notes)],
            [self.shortcut, *(f"  > {text}" for text in marked), self.repair, self.source_loss],
            [f"Next: {self.step.text}"] if self.step else [],
        ]
        lines = ("\n".join(printable(line) for line in paragraph if line) for paragraph in paragraphs)
        return "\n\n".join(filter(None, lines)) + (f"\n  {self.step.line}" if self.step and self.step.line else "")


def verdict(results: Results, folder: Path, audit: Audit | None = None) -> Verdict:
    """Judge a run by its test rows, where it has any, and else by the labels that it was given.

    Args:
        audit: That of the control, if the folder does not hold it yet.
    """
    run, quality = RunFolder(folder), Quality(results, main_selection(results.selections))
    if audit is None and results.audit and run.audit.is_file():
        audit = Audit.model_validate_json(run.audit.read_bytes())
    adviser, ignored = Adviser(quality, run), ignored_sentences(run.stored_settings()) if quality.is_blind else []
    return Verdict(
        headline=quality.headline,
        outcome=quality.outcome,
        standing=quality.main,
        shortcut=" ".join([*shortcut_sentences(results, quality.control), *shift_sentences(results)]),
        example=marked_example(results, audit),
        repair=" ".join([*ignored, *quality.repair]),
        source_loss=quality.source_loss,
        notes=[*_place(results), *quality.notes],
        advice=adviser.advice,
        step=_refit(results, folder) if results.unused_labels else adviser.step,
        labels_look_wrong=bool(quality.choice and quality.choice.label_problem),
    )


def _place(results: Results) -> list[str]:
    """Name the version and the current target, once there are several."""
    target, sentences = results.target, []
    if (results.model_version or 0) > 1 or results.has_later_target:
        sentences.append(f"This is version {results.model_version} of the model.")
    if target and results.has_later_target:
        sentences.append(f"The current target is number {target.number}, {target.name}.")
        if target.adapted_to not in (None, target.number):
            sentences.append(f"The model was last adapted to number {target.adapted_to}.")
        if results.choice and results.choice.estimate:
            sentences.append("The gain is over the control. evaluate --against compares with an earlier version.")
        if results.audit and results.audit.shortcuts:
            sentences.append("What is said of shortcuts is about the first target.")
    return sentences


def _refit(results: Results, folder: Path) -> Step:
    text = f"This version was brought back, and lacks {results.unused_labels:,} of the run's labels. Use it as it is"
    return Step(f"{text}, or fit a new one to all labels.", command_line("select", folder), "run.select()")
