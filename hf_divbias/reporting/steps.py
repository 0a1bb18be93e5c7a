"""What to do next with a run: advice in words, and one command that runs as printed."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import count
from pathlib import Path

from hf_divbias.adaptation.estimate import LEAST_LABELS, LabelProblem
from hf_divbias.data.roles import Role
from hf_divbias.reporting.diagnosis import culprits, ignorable, ignorable_words
from hf_divbias.reporting.quality import Quality
from hf_divbias.reporting.standing import Figure, Outcome
from hf_divbias.selection.rules import BY_ID, NEEDED_PROBABILITY, RULES
from hf_divbias.settings.declarations import Reading
from hf_divbias.settings.resolve import FILE_SPLITS, IGNORING, Values
from hf_divbias.storage.folder import RunFolder

_PROBLEMS = {
    LabelProblem.ONE_CLASS: "All labels are of one class, although the target seems to hold several.",
    LabelProblem.SWAPPED: "The labels go against the control so regularly that the classes may be mixed up.",
    LabelProblem.NO_SIGNAL: "The labels look random: no fit predicts them more often than guessing does.",
}


@dataclass(frozen=True)
class Step:
    """Something to do, with its shell command and its line of Python on `run`, where there are such.

    Attributes:
        from_memory: Whether it needs rows that came from memory, so that only Python can do it.
    """

    text: str
    command: str | None = None
    python: str | None = None
    from_memory: bool = False

    @property
    def line(self) -> str | None:
        """What a terminal or a page shows to be run."""
        return self.python if self.from_memory else self.command


def command_line(verb: str, *paths: object, **flags: object) -> str:
    """Return a command, quoted for a shell. A list gives a flag several values."""
    words = ["hf-divbias", verb, *("./" * str(path).startswith("-") + str(path) for path in paths)]
    for name, value in flags.items():
        values = [str(one) for one in (value if isinstance(value, list) else [value])]
        if len(values) == 1 and values[0].startswith("-"):
            words.append(f"--{name}={values[0]}")
        else:  # A hyphen would start a flag, and spaces around words and numbers do not count.
            words += [f"--{name}", *(" " * one.startswith("-") + one for one in values)]
    return shlex.join(words)


def reading_flags(settings: Mapping[str, object]) -> dict[str, object]:
    """Return the settings for reading rows that are not at their defaults."""
    given = {found.name: settings[found.name] for found in fields(Reading) if found.name in settings}
    return {name: value for name, value in given.items() if value != getattr(Reading(), name)}


def free_folder(path: Path, ending: str = "") -> Path:
    """Return this path with an ending, and with a number too if something lies there already."""
    path = path if path.name not in ("", "..") else path.resolve()
    paths = (path.with_name(f"{path.name}{ending}{f'-{n}' * (n > 1)}") for n in count(1))
    return next(one for one in paths if not one.exists())


@dataclass(frozen=True)
class Adviser:
    """Advises on the model in a run's `model/`."""

    quality: Quality
    folder: RunFolder

    @property
    def advice(self) -> str:
        """What the labels call for, with no word of commands. It is empty for a run that takes no labels."""
        quality, choice = self.quality, self.quality.choice
        if not quality.results.pooled or (quality.results.selections and choice is None):
            return ""
        if choice and choice.rule == BY_ID and Role.SELECTION in quality.results.splits:
            return "With more labels, the last layer is chosen anew."
        if quality.results.has_later_target and not (choice and choice.current):
            return "Label a few dozen rows of the current target."
        if choice is None or not choice.rows:
            return "Label a few dozen rows from where the model will be used."
        if choice.label_problem:
            return f"{_PROBLEMS[choice.label_problem]} Check them: a later label for a row replaces the earlier one."
        if self._fine_tune():
            return f"Finishing will fine-tune your classifier on a teacher's answers, which gains more.{self._expected}"
        if self._has_enough_labels:
            return "More labels will add little."
        if choice.label_more:
            return "More labels are worth giving."
        unsure = choice.rule in RULES and choice.chance_better < NEEDED_PROBABILITY
        unproven = quality.main is not None and not quality.beats_guessing
        return "More labels would make this surer." if unsure or unproven else "More labels may add to it."

    @property
    def step(self) -> Step | None:
        """The one thing to do next."""
        if not self.quality.results.pooled:
            return self._train_plainly() or self._audit()
        return self._check_labels() or self._fine_tune() or self._go_back() or self._ignore() or self._label()

    @property
    def _has_enough_labels(self) -> bool:
        choice = self.quality.choice
        return choice is not None and choice.label_more is False and self.quality.beats_guessing

    @property
    def _ignorable(self) -> dict[str, list | str]:
        """The flags that name the shortcut, unless a cue was named or the model is mostly the head that ignores it."""
        heads, head, settings = self.quality.results.candidates, self.quality.head, self._settings
        shares = heads[head].details.get("of", {}) if heads[head].kind == "adapted" else {head: 1}
        blind = sum(shares.get(name, 0) for name in heads if heads[name].kind == "words") > 0.5
        named = any(map(settings.get, IGNORING)) or self.quality.is_blind
        results = self.quality.results
        outdated = results.has_later_target or results.new_classes  # The recipe has neither.
        if blind or named or outdated or settings.get("backbone_training") == "joint":
            return {}
        found = ignorable(culprits(results))
        if any(one.kind != "words" for one in found) and all(one.number for one in found):
            return {"ignore_findings": sorted(one.number for one in found), "audit_file": str(self.folder.audit)}
        return {"ignore_words": words} if (words := ignorable_words(found)) else {}

    @cached_property
    def _settings(self) -> Values:
        return self.folder.stored_settings()

    def _check_labels(self) -> Step | None:
        if not (choice := self.quality.choice) or not choice.label_problem:
            return None
        if self.quality.results.target is None:
            return Step(self.advice)
        return Step(self.advice, command_line("label", self.folder.path), "run.label()")

    def _fine_tune(self) -> Step | None:
        teaching = self.quality.choice.teaching if self.quality.choice else None
        if teaching is None or not teaching.ahead or teaching.done:
            return None
        text = "Fine-tune your classifier on the answers of a teacher, which gains more from these labels."
        return Step(text + self._expected, command_line("select", self.folder.path), "run.select()")

    @property
    def _expected(self) -> str:
        choice = self.quality.choice
        found = choice.teaching.estimate if choice and choice.teaching else None
        return f" The teacher's estimate is {Figure(found.value, found.low, found.high, decimals=0)}." if found else ""

    def _ignore(self) -> Step | None:
        """Offer the repair by name, unless the labels have only begun or are mending the model."""
        quality, flags = self.quality, self._ignorable
        labels = quality.choice.current if quality.choice else 0
        worth_trying = self._has_enough_labels and "ignore_words" in flags  # Blindness to other cues is less sure.
        mending = labels < LEAST_LABELS or (quality.outcome == Outcome.BETTER and not worth_trying)
        if not flags or (labels and mending):
            return None
        text = "Train" if culprits(quality.results)[0].status == "shown" else "If the cue is a shortcut, train"
        words = flags.get("ignore_words", [])
        text += f" a model that ignores {'these words' if words[1:] else f'“{words[0]}”' if words else 'it'}"
        text += (
            ", and compare the two." if labels else ". That needs no labels. To give some instead, run hf-divbias ask."
        )
        return self._train_again(text, "-blind", **flags)

    def _go_back(self) -> Step | None:
        choice = self.quality.choice
        if self.quality.outcome != Outcome.WORSE or choice is None or not (choice.rows or choice.rule == BY_ID):
            return None
        command = command_line("select", self.folder.path, head="control")
        return Step(f"Go back to {self.quality.control}. Any labels are kept.", command, 'run.select(head="control")')

    def _label(self) -> Step | None:
        if not self.advice or self._has_enough_labels:
            return Step(f"{self.advice} {self._readiness}") if self.advice else None
        if self.quality.results.target is None:
            text = f"{self.advice} To pick them, run hf-divbias ask with your unlabelled rows as --target_file."
            return Step(text, None, "run.select(run.ask(target=YOUR_ROWS).assign(label=YOUR_LABELS))")
        python = "run.select(run.ask().assign(label=YOUR_LABELS))"
        other = "".join(f" Or train again with --{flag}, which needs none." for flag in [*self._ignorable][:1])
        return Step(self.advice + other, command_line("ask", self.folder.path), python)

    @property
    def _readiness(self) -> str:
        """A fine-tuned model's estimate is made on rows that it was taught on."""
        quality = self.quality
        if quality.choice and quality.choice.fine_tuned and not (quality.main and quality.main.split):
            return "Before you use the model, check it on other labelled rows with hf-divbias evaluate."
        return "The model is ready to use."

    def _train_plainly(self) -> Step | None:
        quality = self.quality
        if quality.outcome == Outcome.WORSE:
            text = "Unless the worst group matters most to you, keep to plain training."
        elif not quality.results.controlled and not quality.is_control:
            text = "Train a plain control, to see what the method changed."
        else:
            return None
        uneven = {"sampling": "shuffled"} if self._settings.get("sampling") == "groups" else {}
        return self._train_again(text, "-plain", method="erm", **uneven)

    def _audit(self) -> Step | None:
        text = "Audit the model, since its scores do not show which shortcuts it takes."
        files = {f"{split}_file": self._settings.get(f"{split}_file") for split in ("train", "target", "test")}
        if not files["train_file"]:
            return (
                None if self._settings.get("dataset") else Step(text, None, "audit(run, YOUR_TRAIN)", from_memory=True)
            )
        flags = {name: path for name, path in files.items() if path} | reading_flags(self._settings)
        flags.pop("environment_column", None)
        flags["output_dir"] = str(free_folder(self.folder.path, "-audit"))
        keywords = {name.removesuffix("_file"): value for name, value in flags.items()}
        return Step(text, command_line("audit", self.folder.path, **flags), f"audit(run, {python_keywords(keywords)})")

    def _train_again(self, text: str, ending: str, **changes: object) -> Step:
        """Repeat the run from its run.yaml, which holds the user's files and settings, but not rows from memory."""
        settings, recipe = self._settings, self.folder.recipe
        changes |= {"push_to_hub": False} if settings.get("push_to_hub") else {}
        changes["output_dir"] = str(free_folder(self.folder.path, ending))
        splits = [split for split in FILE_SPLITS if split in self.quality.results.data.rows]
        lacking = [] if settings.get("dataset") else [split for split in splits if not settings.get(f"{split}_file")]
        rows = "".join(f"{split}=YOUR_{split.upper()}, " for split in lacking)
        python = f"Run.train({str(recipe)!r}, {rows}{python_keywords(changes)})"
        return Step(text, None if lacking else command_line("train", recipe, **changes), python, bool(lacking))


def python_keywords(values: Mapping[str, object]) -> str:
    """Return flags as the keywords of a call."""
    return ", ".join(f"{name}={value!r}" for name, value in values.items())
