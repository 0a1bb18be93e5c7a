"""What a run comes to, in words. The terminal and the report say the same."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_divbias.diagnostics.intervals import accuracy_interval, gain_interval
from hf_divbias.selection.rules import BY_ID, NEEDED_PROBABILITY, Choice, main_selection

_ORIGINS = {
    "plain": "trained plainly",
    "diverse": "trained to look at other features than its fellows (weight {weight:.3g})",
    "refit": "trained without the penalty on {features:,} of the features, which {of} claimed",
    "target": "fitted with the unlabelled target rows, to one of {parts} independent parts of the training signal",
    "offset": "fitted on the training rows, and shifted to where the unlabelled target rows lie",
    "words": "fitted on training texts whose give-away words and phrases ({phrases:,}) were dealt out at random",
    "labels": "fitted on the selection rows alone (DFR)",
    "blend": "fitted on the selection rows and on the training set, which counts as {training_worth} of them",
    "average": "the weighted average of {members}",
    "irm": "trained with the IRM penalty",
    "group_dro": "trained with GroupDRO",
    "dfr": "fitted on balanced rows (DFR)",
}


@dataclass(frozen=True)
class Verdict:
    """A headline, the sentences behind it, and the commands to run next."""

    headline: str
    sentences: list[str]
    commands: list[str]


def origin(candidate: Mapping[str, Any]) -> str:
    """Say how a candidate was made."""
    shares = candidate["of"] if candidate["kind"] == "average" else {}
    members = ", ".join(f"{name} ({share:.0%})" for name, share in shares.items())
    kind = "offset" if candidate.get("parts") == 1 else candidate["kind"]
    return _ORIGINS.get(kind, "trained with {kind}").format(**candidate, members=members)


def verdict(results: Mapping[str, Any], folder: Path) -> Verdict:
    """Judge a run by its test splits, where it has any."""
    tests = {name: scores for name, scores in results["splits"].items() if name.startswith("test")}
    sentences = [_test_sentence(name, scores) for name, scores in tests.items()]
    sentences = sentences or ["No test rows were given, so accuracy in use is not known."]
    if len(results["candidates"]) == 1:
        (provenance,) = results["candidates"].values()
        sentences += ["This run has no control. Repeat it with --method erm to see what the method changed."] * (
            provenance["kind"] != "plain"
        )
        return Verdict(f"One model, {origin(provenance)}.", sentences, [])
    if results["candidates"]["control"].get("shares_backbone"):
        sentences.append("The control shared its backbone with the other heads. --method erm gives an independent one.")
    if main := main_selection(results["selections"]):
        choice = Choice(**results["choices"][main])
        judged = [scores for scores in tests.values() if scores["heads"]["selected_on"] == main]
        provenance = [f"How it was made: {origin(results['candidates'][choice.head])}."] * (choice.head != "control")
        if choice.head != "control" and choice.rule != BY_ID and choice.chance_better < NEEDED_PROBABILITY:
            provenance.append("More labels would make this surer. select --head control goes back to the plain model.")
        if choice.head != "control":
            provenance += [
                f"{name} is not paired with {main}, so its score is not that of the head in model/."
                for name, scores in tests.items()
                if scores["heads"]["selected_head"] != choice.head
            ]
        return Verdict(_headline(choice.head, judged), [*sentences, str(choice), *provenance], [])
    if results["selections"]:
        choices = [f"{name}: {Choice(**choice)}" for name, choice in results["choices"].items()]
        headline = "Each selection_X chose the head in model_X; model holds the plain control."
        return Verdict(headline, [*sentences, *choices], [])
    run, target = shlex.quote(str(folder)), "" if "target" in results else " --target_file NEW_ROWS"
    return Verdict(
        "No head is selected yet: the model holds the plain control, shortcuts and all.",
        [*sentences, "To select one, label a few dozen rows from where the model will be used:"],
        [
            f"hf-divbias ask {run}{target} --output_file questions.csv",
            f"hf-divbias select {run} --selection_file questions.csv",
        ],
    )


def _headline(head: str, tests: list[Mapping[str, Any]]) -> str:
    if head == "control":
        return "The plain control stands."
    intervals = [gain_interval(**scores["against_control"], rows=scores["rows"]) for scores in tests]
    better, worse = any(low > 0 for low, _ in intervals), any(high < 0 for _, high in intervals)
    if better and worse:
        return f"The selected head ({head}) beats the control on some test splits and loses on others."
    if better or worse:
        return f"The selected head ({head}) {'beats' if better else 'does worse than'} the control on the test rows."
    if tests:
        return f"The selected head ({head}) is not clearly better or worse than the control on the test rows."
    return f"The head '{head}' is selected."


def _test_sentence(name: str, scores: Mapping[str, Any]) -> str:
    accuracy, rows = scores["accuracy"], scores["rows"]
    head = scores["heads"]["selected_head"] if "heads" in scores else None
    if head in (None, "control"):
        low, high = accuracy_interval(accuracy, rows)
        text = (
            f"On {name} the {head or 'model'} is right on {accuracy:.1%} of {rows:,} rows (95% interval "
            f"{100 * low:.1f} to {100 * high:.1f}), and on {scores['worst_group_accuracy']:.1%} of its worst group."
        )
    else:
        low, high = gain_interval(**scores["against_control"], rows=rows)
        control = scores["control"]["accuracy"]
        text = (
            f"On {name} the selected head is right on {accuracy:.1%} of {rows:,} rows and the control on "
            f"{control:.1%}: {100 * (accuracy - control):+.1f} points (95% interval {100 * low:+.1f} to "
            f"{100 * high:+.1f})."
        )
    if seen := scores.get("rows_seen_in_selection"):
        text += f" {seen:,} of these rows were also used to choose or fit it, so this is too high."
    return text
