"""What a run comes to, in words. The terminal and the report say the same."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from hf_divbias.diagnostics.metrics import accuracy_interval, gain_interval
from hf_divbias.diagnostics.scores import SplitScores
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.reporting.results import Results
from hf_divbias.selection.rules import BY_ID, NEEDED_PROBABILITY, main_selection


@dataclass(frozen=True)
class Verdict:
    """A headline, the sentences behind it, and the commands to run next."""

    headline: str
    sentences: list[str]
    commands: list[str]

    def __str__(self) -> str:
        return "\n".join([self.headline, *self.sentences, *(f"  {command}" for command in self.commands)])


def verdict(results: Results, folder: Path) -> Verdict:
    """Judge a run by its test splits, where it has any."""
    tests, head = results.tests, results.head
    sentences = [_test_sentence(name, scores) for name, scores in tests.items()]
    sentences = sentences or ["No test rows were given, so accuracy in use is not known."]
    if not results.pooled:
        if head != CONTROL:
            sentences.append("This run has no control. Repeat it with --method erm to see what the method changed.")
        return Verdict(f"One model, {results.describe(head)}.", sentences, [])
    if results.candidates[CONTROL].details.get("shares_backbone"):
        sentences.append("The control shared its backbone with the other heads. --method erm gives an independent one.")
    if main := main_selection(results.selections):
        choice = results.choices[main]
        if head == CONTROL:
            return Verdict("The plain control stands.", [*sentences, str(choice)], [])
        sentences += [str(choice), f"How it was made: {results.describe(head)}."]
        if choice.rule != BY_ID and choice.chance_better < NEEDED_PROBABILITY:
            sentences.append("More labels would make this surer. select --head control goes back to the plain model.")
        sentences += [
            f"{name} is not paired with {main}, so its score is not that of the head in model/."
            for name, scores in tests.items()
            if scores.heads and scores.heads.selected_head != head
        ]
        return Verdict(_headline(head, [scores for scores in tests.values() if scores.chosen_by(main)]), sentences, [])
    if results.selections:
        sentences += [f"{name}: {choice}" for name, choice in results.choices.items()]
        return Verdict("Each selection_X chose the head in model_X; model holds the plain control.", sentences, [])
    run, target = shlex.quote(str(folder)), "" if results.target else " --target_file NEW_ROWS"
    return Verdict(
        "No head is selected yet: the model holds the plain control, shortcuts and all.",
        [*sentences, "To select one, label a few dozen rows from where the model will be used:"],
        [
            f"hf-divbias ask {run}{target} --output_file questions.csv",
            f"hf-divbias select {run} --selection_file questions.csv",
        ],
    )


def _headline(head: str, tests: list[SplitScores]) -> str:
    intervals = list(map(_gain, tests))
    better, worse = any(low > 0 for low, _ in intervals), any(high < 0 for _, high in intervals)
    if better and worse:
        return f"The selected head ({head}) beats the control on some test splits and loses on others."
    if better or worse:
        return f"The selected head ({head}) {'beats' if better else 'does worse than'} the control on the test rows."
    if tests:
        return f"The selected head ({head}) is not clearly better or worse than the control on the test rows."
    return f"The head '{head}' is selected."


def _gain(scores: SplitScores) -> tuple[float, float]:
    assert scores.against_control is not None
    return gain_interval(scores.against_control.gained, scores.against_control.lost, scores.rows)


def _test_sentence(name: str, scores: SplitScores) -> str:
    accuracy, rows = scores.accuracy, scores.rows
    head = scores.heads.selected_head if scores.heads else None
    if scores.control is None or head == CONTROL:
        low, high = accuracy_interval(accuracy, rows)
        text = (
            f"On {name} the {head or 'model'} is right on {accuracy:.1%} of {rows:,} rows (95% interval "
            f"{100 * low:.1f} to {100 * high:.1f}), and on {scores.worst_group_accuracy:.1%} of its worst group."
        )
    else:
        (low, high), control = _gain(scores), scores.control.accuracy
        text = (
            f"On {name} the selected head is right on {accuracy:.1%} of {rows:,} rows and the control on "
            f"{control:.1%}: {100 * (accuracy - control):+.1f} points (95% interval {100 * low:+.1f} to "
            f"{100 * high:+.1f})."
        )
    if seen := scores.rows_seen_in_selection:
        text += f" {seen:,} of these rows were also used to choose or fit it, so this is too high."
    return text
