"""What a run comes to, in words. The terminal, a notebook and the report say the same."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from hf_divbias.adaptation.adapter import enough_labels
from hf_divbias.adaptation.estimate import LEAST_LABELS
from hf_divbias.metrics.functions import accuracy_interval, gain_interval
from hf_divbias.metrics.scores import METRICS, SplitScores
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.reporting.audit import leanings
from hf_divbias.selection.rules import ADAPT, BY_ID, BY_NAME, NEEDED_PROBABILITY, Choice, main_selection
from hf_divbias.storage.results import Results

_NAMED_CLASSES = 6
_USED = 0.02  # The least effect of a cue, as in an audit.


@dataclass(frozen=True)
class Verdict:
    """A headline, and sentences on what was wrong, what was done, how good the model is and what to do next."""

    headline: str
    problem: list[str]
    repair: list[str]
    quality: list[str]
    advice: list[str]
    commands: list[str]

    @property
    def sentences(self) -> list[str]:
        """All of them, in order."""
        return [*self.problem, *self.repair, *self.quality, *self.advice]

    def __str__(self) -> str:
        return "\n".join([self.headline, *self.sentences, *(f"  {command}" for command in self.commands)])


def verdict(results: Results, folder: Path) -> Verdict:
    """Judge a run by its test splits, where it has any, and else by the labels that it was given."""
    quality = [text for name, scores in results.tests.items() for text in _on_test(name, scores, results.metric)]
    quality += [
        f"All {rows:,} rows of {name} were also trained or chosen on, so it has no score. Give other rows."
        for name, rows in results.unscored.items()
    ]
    quality += estimate_sentences(results) or ["No test rows were given, so accuracy in use is not known."] * (
        not quality
    )
    return Verdict(_headline(results), _problem(results), _repair(results), quality, *_next_step(results, folder))


def _headline(results: Results) -> str:
    main = main_selection(results.selections)
    tests = [scores for scores in results.tests.values() if not main or scores.chosen_by(main)]
    if tests and all(_is_useless(scores, results.metric) for scores in tests):
        return "On the test rows, this model is no better than always answering the commonest class."
    if not results.pooled and not (tests and results.controlled):
        return f"One model, {results.describe(results.head)}."
    if results.pooled and not results.selections:
        return "No head is selected yet: the model holds the plain control, shortcuts and all."
    if results.pooled and not main:
        return "Each selection_X chose the head in model_X; model holds the plain control."
    if results.pooled and results.head == CONTROL:
        return "The plain control stands."
    intervals = [_gain(scores, results.metric) for scores in tests]
    better, worse = any(low > 0 for low, _ in intervals), any(high < 0 for _, high in intervals)
    if better and worse:
        return "The new model beats the plain control on some test splits and loses on others."
    if not results.pooled and not better and all(_gain(scores, "worst_group")[0] > 0 for scores in tests):
        return (
            f"The new model beats the plain control in the worst group of the test rows{', and loses overall' * worse}."
        )
    if better or worse:
        return f"The new model {'beats' if better else 'does worse than'} the plain control on the test rows."
    if tests or not main:
        return "The new model is not clearly better or worse than the plain control on the test rows."
    if results.choices[main].rule == BY_NAME and results.candidates[results.head].details["before"] < _USED:
        return "The plain control hardly used the cue that you named, so ignoring it changes little."
    done = {
        ADAPT: "The model is adapted to the target rows.",
        BY_NAME: "The model is refitted to ignore the cue that you named.",
    }
    return done.get(results.choices[main].rule, "A head is selected.")


def _problem(results: Results) -> list[str]:
    shifted, found = results.target and results.target.shifted, results.audit.shortcuts if results.audit else []
    shift = ["The target rows differ from the training rows: there is a distribution shift."] * bool(shifted)
    if shown := [one for one in found if one.status == "shown"]:
        fails = "That works in the training rows, and fails in the target rows."
        return [f"The plain control takes a shortcut. {leanings(shown)} {fails}", *shift]
    if shifted is False:
        alike = "The target rows cannot be told from the training rows: there is no sign of a distribution shift."
        return [alike, *["No shortcut was shown."] * bool(results.audit)]
    if found:
        doubt = "That may be real evidence, so it is only suspected"
        doubt += "." if results.target else ": it takes target rows to show a shortcut."
        return [*shift, f"No shortcut was shown in the plain control. {leanings(found)} {doubt}"]
    return [*shift, *["The audit of the plain control found no shortcut of the kinds it checks."] * bool(results.audit)]


def _repair(results: Results) -> list[str]:
    if not results.pooled:
        return _single_repair(results)
    details, sentences = results.candidates[CONTROL].details, []
    if details.get("shares_backbone"):
        sentences.append("The control shared its backbone with the other heads. --method erm gives an independent one.")
    if results.has_own_control:
        sentences.append("The control is the classifier that you gave, untouched.")
    if results.choice is None:
        return sentences + [f"{name}: {choice}" for name, choice in results.choices.items()]
    sentences, main = [*sentences, str(results.choice)], main_selection(results.selections)
    base = results.candidates[results.head].details.get("base")
    # The parts of a head that was made of others are in the report's details.
    if base or (results.head != CONTROL and not results.candidates[results.head].fitted_on):
        sentences.append(f"How {'its start' if base else 'it'} was made: {results.describe(base or results.head)}.")
    return sentences + [
        f"{name} is not paired with {main}, so its score is not that of the head in model/."
        for name, scores in results.tests.items()
        if scores.heads and results.head not in (CONTROL, scores.heads.selected_head)
    ]


def _single_repair(results: Results) -> list[str]:
    details, sentences = results.candidates[results.head].details, []
    if results.inference_problem:
        sentences.append(results.inference_problem + " The plain model was kept." * (results.head == CONTROL))
    if counts := [sum(own) for own in results.inferred_environments.values()]:
        sentences.append(
            f"Two environments were inferred: the simplest cue holds in {counts[0]:,} training rows, and fails in "
            f"{counts[1]:,}. The report shows some of each."
        )
    if results.controlled:
        how = (
            "the same model before the penalty refitted its last layer"
            if "reached" in details
            else "plain training on the same rows"
        )
        made = "trained on balanced batches" if results.head == CONTROL else results.describe(results.head)
        sentences.append(f"The model was {made}. The control is {how}.")
    elif results.head != CONTROL:
        sentences.append("This run has no control. Repeat it with --method erm to see what the method changed.")
    if details.get("reached") == 0:
        sentences.append(
            "The penalty found nothing to remove, so the layer was left as it was. Either the environments do not "
            "differ in how well the model does, or it knows the training rows by heart: try fewer epochs."
        )
    elif "reached" in details and details["reached"] < details["weight"]:
        sentences.append(
            f"The penalty's weight was held at {details['reached']:g} of {details['weight']:g}, since at a higher one "
            "the model all but stopped telling the classes apart."
        )
    return sentences


def estimate_sentences(results: Results) -> list[str]:
    """Say how good the labels show the model to be."""
    choice, name = results.choice, METRICS[results.metric]
    if choice is None or choice.rule != ADAPT or not choice.rows:
        return []
    if (found := choice.estimate) is None:
        wait = f"The {name} in use is not known yet: an estimate needs {LEAST_LABELS} labels."
        return [wait] * (choice.rows < LEAST_LABELS)
    text = (
        f"From the labels, the {name} in use is estimated at {found.value:.0%} (90% interval {100 * found.low:.0f} to "
        f"{100 * found.high:.0f}). Always answering the commonest class would give {found.baseline:.0%}."
    )
    doubt = " The labels do not yet show that the model is any better than that." * (found.low <= found.baseline)
    return [text + doubt, f"Estimated recall: {_recalls(dict(zip(results.classes, found.recalls, strict=True)))}."]


def _next_step(results: Results, folder: Path) -> tuple[list[str], list[str]]:
    run, choice = shlex.quote(str(folder)), results.choice
    ask = [f"hf-divbias ask {run}" + " --target_file NEW_ROWS" * (results.target is None)]
    if not results.pooled and results.controlled:
        audit = f"hf-divbias audit {shlex.quote(str(folder / 'model'))} --train_file TRAINING_ROWS --output_dir audit"
        return ["These scores do not show whether the shortcut is gone. To see what the model still leans on:"], [audit]
    if not results.pooled or (results.selections and choice is None):
        return [], []
    if choice is None or (choice.rule != BY_ID and not choice.rows):
        return ["Next, label a few dozen rows from where the model will be used:"], ask
    if choice.label_more:
        few = choice.rows < enough_labels(len(results.classes))
        why = (
            "These labels are too few to be sure of it" if few else "The latest half of the labels changed many answers"
        )
        return [f"{why}, so more are worth giving:"], ask
    if choice.label_more is False:
        return ["The latest half of the labels hardly changed the answers, so more will add little."], []
    unsure = _is_unsure(choice)
    return ["More labels would make this surer. select --head control goes back to the plain model."] * unsure, []


def _is_unsure(choice: Choice) -> bool:
    return choice.head != CONTROL and choice.rule != BY_ID and choice.chance_better < NEEDED_PROBABILITY


def _gain(scores: SplitScores, metric: str) -> tuple[float, float]:
    found = scores.against_control
    assert found is not None
    return found.gain_intervals.get(metric) or gain_interval(found.gained, found.lost, scores.rows)


def _is_useless(scores: SplitScores, metric: str) -> bool:
    several = sum(own.rows > 0 for own in scores.classes.values()) > 1
    return several and scores.value(metric) <= scores.majority_baseline(metric)


def _on_test(name: str, scores: SplitScores, metric: str) -> list[str]:
    value, who = scores.value(metric), "control" if scores.heads and scores.heads.selected_head == CONTROL else "model"
    text = f"On {name} ({scores.rows:,} rows) the {who}'s {METRICS[metric]} is {value:.1%}"
    if scores.control and who == "model":
        (low, high), control = _gain(scores, metric), scores.control.value(metric)
        text += (
            f", and the control's {control:.1%}: {100 * (value - control):+.1f} points (95% interval {100 * low:+.1f} "
            f"to {100 * high:+.1f})."
        )
        if not scores.heads:
            own, other = scores.worst_group_accuracy, scores.control.worst_group_accuracy
            part = "class" if scores.groups.keys() <= scores.classes.keys() else "group"
            text += f" In its worst {part} it has {own:.1%}, and the control {other:.1%}."
    else:
        low, high = accuracy_interval(scores.accuracy, scores.rows)
        text += "" if metric == "accuracy" else f". Its accuracy is {scores.accuracy:.1%}"
        text += f" (95% interval {100 * low:.1f} to {100 * high:.1f})"
        text += f", and {scores.worst_group_accuracy:.1%} in its worst group."
    return [text, *baseline_sentences(scores, metric), *seen_sentences(name, scores)]


def baseline_sentences(scores: SplitScores, metric: str) -> list[str]:
    """Set a score beside the majority-class baseline, and give each class's recall."""
    if not scores.classes:
        return []
    baseline = f"Always answering the commonest class gives {scores.majority_baseline(metric):.1%}"
    baseline += f" {METRICS[metric]}" + ", so the model is no better than that" * _is_useless(scores, metric)
    return [f"{baseline}. Recall: {_recalls({name: own.recall for name, own in scores.classes.items() if own.rows})}."]


def seen_sentences(name: str, scores: SplitScores) -> list[str]:
    """Say what became of test rows that the model has seen."""
    uses = {"trained": scores.rows_seen_in_training, "chosen": scores.rows_seen_in_selection}
    if not any(uses.values()):
        return []
    seen = (
        f"{sum(uses.values()):,} rows of {name} that the model was {' or '.join(use for use in uses if uses[use])} on"
    )
    return [
        f"The score leaves out {seen}." if scores.seen_rows_left_out else f"The score counts {seen}, so it is too high."
    ]


def _recalls(recalls: dict[str, float]) -> str:
    lowest = sorted(sorted(recalls, key=recalls.__getitem__)[:_NAMED_CLASSES], key=list(recalls).index)
    others = f", and more for the other {len(recalls) - len(lowest)} classes" * (len(recalls) > len(lowest))
    return ", ".join(f"{name} {recalls[name]:.0%}" for name in lowest) + others
