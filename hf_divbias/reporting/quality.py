"""How good one of a run's models is. Nothing here quotes a row or names a path, so a model card may say it all."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from hf_divbias.adaptation.estimate import LEAST_LABELS
from hf_divbias.data.roles import Role
from hf_divbias.heads.blind import BLIND
from hf_divbias.metrics.scores import METRICS, Comparison, SplitScores
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.reporting.diagnosis import start_sentences
from hf_divbias.reporting.standing import Figure, Outcome, Standing
from hf_divbias.selection.rules import ADAPT, BY_NAME, Choice
from hf_divbias.storage.results import Results

_NAMED_CLASSES = 6
_SET_ASIDE = 0.25  # Of how far earlier labels count.
_USED = 0.02  # The least effect of a cue, as in an audit.


@dataclass(frozen=True)
class Quality:
    """Judges the model that the split `selection` chose. With None, that is the control or a method's one model."""

    results: Results
    selection: str | None

    @property
    def choice(self) -> Choice | None:
        """How the model was chosen, if it was."""
        return self.results.choices.get(self.selection or "")

    @property
    def head(self) -> str:
        """The id of its head, or of the one that lost to fine-tuning."""
        return self.results.selections.get(self.selection or "", next(iter(self.results.candidates)))

    @property
    def control(self) -> str:
        """The control, as it stands in a sentence."""
        if self.results.start == "names":
            return "the zero-shot control"
        return "the original classifier" if self.results.has_own_control else "the plain control"

    @property
    def is_control(self) -> bool:
        """Whether the model is the very one that it would be compared with."""
        if self.results.pooled:
            return self.head == CONTROL and not (self.choice and self.choice.fine_tuned)
        return self.results.candidates[self.head].details.get("reached") == 0 or (
            self.head == CONTROL and not self.results.controlled
        )

    @property
    def is_blind(self) -> bool:
        """Whether the model is the head that ignores a named cue, or was adapted from it."""
        return BLIND in (self.head, self.results.candidates[self.head].details.get("base"))

    @cached_property
    def splits(self) -> dict[str, SplitScores]:
        """This model's scores. Another selection's test split may hold the rows that chose it, and is left out."""
        splits = self.results.fair_splits
        if self.results.pooled and not self.selection:
            return {name: _of_control(scores) for name, scores in splits.items()}
        return {name: own for name, own in splits.items() if not own.heads or own.chosen_by(self.selection)}

    @cached_property
    def tests(self) -> list[Standing]:
        """Its standing on each test split."""
        return [self._on(name) for name in Role.TEST.among(self.splits)]

    @cached_property
    def estimate(self) -> Standing | None:
        """Its standing as the labels estimate it."""
        found = Standing.estimated(self.choice, self.results.metric, self.results.classes)
        return replace(found, gain=Figure(0, 0, 0, is_gain=True)) if found and self.is_control else found

    @cached_property
    def main(self) -> Standing | None:
        """The figures to go by: those of the split `test`, or else the estimate, or else those of another test.

        Test rows were given for the first target, and say little about a later one.
        """
        if self.results.has_later_target:
            return self.estimate
        named = [one for one in self.tests if one.split == Role.TEST]
        return next(iter([*named, *filter(None, [self.estimate]), *self.tests]), None)

    @cached_property
    def on_source(self) -> Standing | None:
        """Its standing on the validation rows or, failing those, on the training rows."""
        names = [*Role.VALIDATION.among(self.splits), *Role.TRAIN.among(self.splits)]
        return self._on(names[0]) if names else None

    @property
    def cost(self) -> Standing | None:
        """Its standing on rows like the training ones, at best held-out ones, unless it is the control."""
        if self.is_control or not (source := self.choice and self.choice.source):
            return None if self.is_control else self.on_source
        scores = Figure(source.control), Figure(source.model)
        return Standing(METRICS[self.results.metric], "like train", source.rows, *scores, None, None, {})

    @property
    def lines(self) -> list[Standing]:
        """The figures for a table: the main ones, those of each other split, and the cost."""
        results, held_out = self.results, self.choice and self.choice.source and self.cost
        every = {name: Standing.measured(name, own, results.metric) for name, own in results.fair_splits.items()}
        lines = [*[self.main] * (self.main is self.estimate), *map(every.pop, results.tests), held_out]
        lines += [one for name, one in reversed(every.items()) if name != Role.TRAIN or not held_out]
        shown = [line for line in lines if line]
        return [] if self.choice and [line.split for line in shown] == [Role.TRAIN] else shown

    @property
    def outcome(self) -> Outcome:
        """How it compares with the control where it will be used."""
        return Outcome.UNCHANGED if self.is_control else self.main.outcome if self.main else Outcome.UNKNOWN

    @property
    def beats_guessing(self) -> bool:
        """Whether it is shown to, by the main figures and by any estimate."""
        return self.main is not None and all(one.beats_guessing for one in (self.main, self.estimate) if one)

    @property
    def headline(self) -> str:
        """The result in one sentence."""
        shown, joint = self.main or self.on_source, "but" if self.outcome == Outcome.BETTER else "and"
        if shown and shown.split and self.splits[shown.split].only_answer():
            return f"{self._comparison()}, {joint} it gives one class to all rows of {shown.split}."
        if shown is None or shown.beats_guessing:
            return f"{self._comparison()}."
        where = f" even on {shown.where}" * (shown is not self.main)
        return f"{self._comparison()}, {joint} it is not shown to beat guessing{where}."

    def _comparison(self) -> str:
        main, source, outcome = self.main, self.on_source, self.outcome
        where = f" on {main.split}" if main and main.split not in (None, Role.TEST) else ""
        if self.results.selections and not self.selection:
            return f"Each selection_X chose a model_X of its own, while the main model is still {self.control}"
        if self.is_control:
            plain = not self.results.pooled and self.results.method == "erm"
            return "The model is a plain one" if plain else f"Nothing has changed: the model is still {self.control}"
        if main and outcome == Outcome.UNCHANGED:
            return f"Nothing has changed on {main.where}: the model answers as {self.control} does"
        if outcome in (Outcome.BETTER, Outcome.WORSE):
            return f"The new model is {outcome} than {self.control}{where}"
        if outcome == Outcome.UNCLEAR:
            return f"The new model shows no clear gain or loss against {self.control}{where}"
        if main is None and source and source.outcome == Outcome.WORSE and not self.results.pooled:
            return f"The new model is untested in use, and loses to {self.control} on {source.where}"
        if main is None and self.results.has_later_target:
            return "The model is untested on the current target"
        return f"The new model is {f'not compared with {self.control}' if main else 'untested in use'}"

    @property
    def source_loss(self) -> str:
        """What the repair costs on rows like the training ones, or nothing if that is not known."""
        source, found = self.choice.source if self.choice else None, self.cost
        if found is None or found.before is None:
            return ""
        where = f"{source.rows:,} rows like the training ones" if source else found.where
        seen = not source.unseen_by_control if source else found.split == Role.TRAIN
        seen &= found.after.value < found.before.value
        doubt = f" The control was {'probably ' * bool(source)}trained on these rows, so the loss is overstated." * seen
        return f"On {where}, {_change(found.metric, found.before, found.after)}.{doubt}"

    @property
    def repair(self) -> list[str]:
        """What was done to the model."""
        results, choice = self.results, self.choice
        if not results.pooled:
            return self._training()
        if choice is None:
            return []
        sentences, details = [str(choice)], results.candidates[self.head].details
        if self.head not in (CONTROL, BLIND) and choice.rule != ADAPT and not choice.fine_tuned:
            sentences.append(f"It was {self._without_ids(results.describe(self.head))}.")
        if choice.carried is not None and choice.current >= LEAST_LABELS and choice.carried < _SET_ASIDE:
            sentences.append("The earlier labels do not seem to fit the current target, so they count for little.")
        if results.new_classes and not self.is_control:
            sentences.append(f"Added classes, which {self.control} lacks: {', '.join(results.new_classes)}.")
        cue = results.candidates[details.get("base") or self.head].details
        if "before" in cue and "after" in cue and not choice.fine_tuned:
            sentences.append(
                f"Changing the named cue moves the control's probabilities by {cue['before']:.1%} on average, and "
                f"those of the refitted layer by {cue['after']:.1%}."
            )
            if choice.rule == BY_NAME and cue["before"] < _USED:
                sentences.append("So the control hardly used the cue, and ignoring it changes little.")
            elif choice.rule == BY_NAME and cue["after"] > max(cue["before"] / 2, _USED):
                sentences.append("So over half of its effect remains. A few labels may do more.")
        return sentences

    def _without_ids(self, text: str) -> str:
        ids = "|".join(re.escape(name) for name in self.results.candidates if name != CONTROL)
        return re.sub(rf"the head (?:{ids})(?![\w-])|\b(?=\w+-\d)(?:{ids})(?![\w-])", "another head", text)

    def _training(self) -> list[str]:
        results, details = self.results, self.results.candidates[self.head].details
        if self.is_control and "reached" not in details:
            return []
        if details.get("reached") == 0:
            return [
                "The penalty found nothing to remove, so the layer was left as it was. Either the environments do not "
                "differ in how well the model does, or it knows the training rows by heart: try fewer epochs."
            ]
        made = "trained on balanced batches" if self.head == CONTROL else results.describe(self.head)
        control = "the same model before the penalty refitted its last layer"
        control = control if "reached" in details else "plain training on the same rows"
        sentences = [f"The model was {made}.", *[f"The control is {control}."] * results.controlled]
        if "reached" in details and details["reached"] < details["weight"]:
            sentences.append(
                f"The penalty's weight was held at {details['reached']:g} of {details['weight']:g}, since at a higher "
                "one the model all but stopped telling the classes apart."
            )
        return sentences

    @property
    def notes(self) -> list[str]:
        """Further figures, and what to know when reading them."""
        main, sentences = self.main, [*start_sentences(self.results), *self._one_class()]
        if main:
            sentences += [*baseline_sentences(main), *self._worst_group(main)]
        elif self.results.has_later_target and self.results.unused_labels:
            sentences.append("This version was not fitted to the current target, so it has no estimate there.")
        elif self.results.has_later_target:
            sentences.append(f"An estimate of how good it is now needs {LEAST_LABELS} labels of the current target.")
        elif self.choice and self.choice.rule == ADAPT and self.choice.rows > 0 and self.choice.current < LEAST_LABELS:
            sentences.append(f"An estimate of how good it is in use needs {LEAST_LABELS} labels.")
        elif not self.results.tests and not self.results.unscored:
            sentences.append("No test rows were given, so how good it is in use is not known.")
        for one in self.tests:
            sentences += [*[str(one)] * (one is not main), *_seen_rows(str(one.split), self.splits[str(one.split)])]
        for name in (name for name in self.results.tests if name not in self.splits):
            sentences.append(f"{name} is not paired with {self.selection}, so its score is not that of this model.")
        for name, rows in self.results.unscored.items():
            sentences.append(f"All {rows:,} rows of {name} were also trained or chosen on, so it has no score.")
        if self.results.pooled and self.results.candidates[CONTROL].details.get("shares_backbone"):
            sentences.append("The control shared its backbone with the other heads. The method erm trains one alone.")
        return sentences

    def _one_class(self) -> list[str]:
        """Blame a penalty only if the model was trained with one, and the control gives several classes."""
        shown = self.main or self.on_source
        if not shown or not shown.split or (answer := (scores := self.splits[shown.split]).only_answer()) is None:
            return []
        own, given = self.results.candidates[self.head], f"It always answers {answer}."
        if not self.is_control and scores.control and scores.control.only_answer():
            return [f"{given} The control gives one class too, so look at the rows and their labels first."]
        tuned = self.choice and self.choice.fine_tuned
        if own.details.get("reached", own.details.get("weight")) and not tuned:
            return [f"{given} The penalty's weight may be too high."]
        if self.choice and self.choice.rows and not self.is_control:
            return [f"{given} Check that the labels given cover several classes."]
        return [f"{given} Check that the inputs differ between the classes, and that training was long enough."]

    def _worst_group(self, main: Standing) -> list[str]:
        if main.split is None or self.results.metric == "worst_group":
            return []
        scores = self.splits[main.split]
        if scores.groups.keys() <= scores.classes.keys():  # The recalls say it already.
            return []
        worst = Standing.measured(main.split, scores, "worst_group")
        if worst.before is None or self.outcome == Outcome.UNCHANGED:
            return [f"In the worst group, accuracy is {worst.after.text}."]
        return [f"In the worst group, {_change('accuracy', worst.before, worst.after)}: {worst.gain}."]

    def _on(self, split: str) -> Standing:
        scores = self.splits[split]
        unchanged = self.is_control and scores.control
        return Standing.measured(split, _of_control(scores) if unchanged else scores, self.results.metric)


def baseline_sentences(standing: Standing) -> list[str]:
    """Give the score of guessing, and the recall of the weakest classes. Labels cannot rank many classes."""
    recalls, many = standing.recalls, len(standing.recalls) > _NAMED_CLASSES
    lowest = sorted(recalls, key=lambda name: recalls[name].value)[:_NAMED_CLASSES]
    listed = ", ".join(f"{recalls[name].text} for {name}" for name in (lowest if many else recalls))
    title = ("Lowest recalls" if many else "Recall") + " (estimated)" * (standing.split is None)
    guessing = [f"Guessing the commonest class gives {standing.guessing.text}."] if standing.guessing else []
    return [*guessing, *[f"{title}: {listed}."] * bool(recalls and (standing.split or not many))]


def _seen_rows(name: str, scores: SplitScores) -> list[str]:
    uses = {"trained": scores.rows_seen_in_training, "chosen": scores.rows_seen_in_selection}
    if not any(uses.values()):
        return []
    seen = " and ".join(f"{count:,} rows of {name} that the model was {use} on" for use, count in uses.items() if count)
    return [
        f"The score leaves out {seen}." if scores.seen_rows_left_out else f"The score counts {seen}, so it is too high."
    ]


def _change(metric: str, before: Figure, after: Figure) -> str:
    if before.text == after.text:
        return f"{metric} stays at {after.text}"
    return f"{metric} {'falls' if after.value < before.value else 'rises'} from {before.text} to {after.text}"


def _of_control(scores: SplitScores) -> SplitScores:
    same = Comparison(gained=0, lost=0, gain_intervals=dict.fromkeys(METRICS, (0.0, 0.0)))
    return scores.model_copy(update={**dict(scores.control or {}), "against_control": same})
