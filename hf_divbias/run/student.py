"""Fine-tune the user's own classifier on its teacher's answers, where that clearly beats a new last layer."""

import copy
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_softmax
from transformers import PreTrainedModel

from hf_divbias.adaptation.adapter import Adapter
from hf_divbias.adaptation.estimate import LEAST_LABELS, Rival, SourceScores
from hf_divbias.adaptation.source import source_scores
from hf_divbias.data.roles import Role
from hf_divbias.data.rows import RawRows, as_dataset
from hf_divbias.features.affine import TINY, Affine, centred
from hf_divbias.features.inference import classifier_logits
from hf_divbias.heads.control import fit_control
from hf_divbias.heads.kind import Candidate
from hf_divbias.hub.model_card import hub_id
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.progress import Progress
from hf_divbias.run.lesson import Inputs, Lesson
from hf_divbias.run.state import RunState
from hf_divbias.selection.rules import ADAPT, Choice, Teaching
from hf_divbias.storage.ledger import Answers
from hf_divbias.storage.rows import Split
from hf_divbias.training.distillation import distil

logger = logging.getLogger(__name__)

_CLEAR_LEAD = 0.02  # Of the teacher's estimate over the last layer's.
_LEAST_KEPT = 0.25  # The share of that lead which the student must keep.
_ATTEMPTS, _AGREED, _FAR_BEHIND = 3, 0.92, 0.8  # The last two are shares of the taught rows.
_WRECKED, _POOR_LAYER = 0.2, 0.05  # Gaps in the accuracy on training rows.
_NEW_MARGIN = 1.0  # In logits.
_START = "student"  # The id of its first last layer, which is in the pool only while it is copied.
_FACTORS = [0.8**power for power in range(8)]


@dataclass(frozen=True)
class Student:
    """A fine-tuned model.

    Attributes:
        rows: Those that it is scored on, by split.
        logits: (rows, classes) for each of these.
        examples: Its answers on the report's examples.
    """

    model: PreTrainedModel
    rows: dict[str, Split]
    logits: dict[str, np.ndarray]
    examples: np.ndarray


def teacher_of(run: RunState) -> RunState | None:
    """Return the run's teacher, if it has one and a target for it to work on."""
    if "target" not in run.rows.splits or run.teacher is None:
        return None
    own = run.teacher.rows.splits.get("target")
    if own is None or not np.array_equal(own.keys, run.rows.splits["target"].keys):  # It came after the training.
        run.teacher.take_target(run.own_target())
    return run.teacher


def teach(run: RunState, answers: Answers, fine_tune: bool, progress: Progress | None = None) -> Student | None:
    """Set the teacher beside the last layer that was just adapted, and fine-tune if that is wanted and worth it."""
    choice = run.results.choices.get("selection")
    if not (choice and choice.rule == ADAPT and choice.current >= LEAST_LABELS):
        return None
    if (teacher := teacher_of(run)) is None:
        if fine_tune and run.results.has_own_control and run.pool.base == CONTROL:
            logger.info("Only the last layer is changed. Fine-tuning needs a target, and a run with a teacher.")
        return None
    labelled = run.with_ages(teacher.labelled_split(answers), answers)
    adapter, layer = teacher.selector.adapter, run.selector.adapter
    assert adapter and layer
    teacher.selector.update(adapter.set_params(metric=run.results.metric), labelled)
    if adapter.estimate() is None:
        return None
    sample = run.rows.splits["target"].values[adapter.graph_.indices]
    own = run.with_ages(run.rows.splits["selection"], answers).current.features
    control = Rival(*(run.pool.logits_of_rows(CONTROL, rows) for rows in (sample, own)))
    last_layer = Rival(layer.decision_function(sample), layer.held_out_)
    backbone, lead = (
        hub_id(teacher.pool.model.config.base_model) or "a local model",
        adapter.compare(last_layer)[1].value,
    )
    teaching = Teaching(backbone, *adapter.compare(control), ahead=lead >= _CLEAR_LEAD)
    choice = replace(choice, teaching=teaching)
    if teaching.ahead:
        choice = _judged(choice, adapter, control, last_layer, must_change=bool(run.results.new_classes))
    run.adopt("selection", choice)
    if not (teaching.ahead and fine_tune):
        return None
    logger.info(f"A teacher on {backbone} is ahead of a new last layer, so your model learns its answers.")
    began, lesson = time.perf_counter(), Lesson.of(run, adapter, answers, labelled)
    model, logits = _fine_tuned(run, lesson, progress)
    taught = Rival(logits, adapter.held_out_)
    estimate, gain = adapter.compare(control, taught)
    assert teaching.gain and choice.gain
    if gain.value - choice.gain.value < _LEAST_KEPT * (teaching.gain.value - choice.gain.value):
        logger.warning("Warning: the fine-tuned model did not learn the teacher's answers, so it is not used.")
        run.adopt("selection", replace(choice, teaching=replace(teaching, ahead=False)))
        return None
    student = scored_student(run, model, lesson.scored)
    teaching = replace(teaching, done=True, seconds=time.perf_counter() - began)
    run.adopt(
        "selection",
        replace(choice, estimate=estimate, gain=gain, source=student_on_source(run, student), teaching=teaching),
    )
    return student


def _judged(choice: Choice, teacher: Adapter, control: Rival, last_layer: Rival, must_change: bool) -> Choice:
    """Let the teacher, which sees more, judge the labels and the last layer. The control stays if that is no better."""
    choice = replace(choice, label_more=teacher.is_learning(), label_problem=teacher.label_problem())
    estimate, gain = teacher.compare(control, last_layer)
    if choice.head == CONTROL or (gain.value <= 0 and not must_change):
        (estimate, gain), choice = teacher.compare(control, control), replace(choice, head=CONTROL, source=None)
    return replace(choice, estimate=estimate, gain=gain)


def logits_on(run: RunState, model: PreTrainedModel, inputs: Inputs, name: str) -> np.ndarray:
    """Return a classifier's logits, (rows, classes)."""
    return classifier_logits(model, as_rows(run, inputs), f"Scoring {name}")


def _fine_tuned(run: RunState, lesson: Lesson, progress: Progress | None) -> tuple[PreTrainedModel, np.ndarray]:
    """Return the attempt that agrees most with the teacher, with its logits on the teacher's sample.

    No one learning rate suits every model. One that still disagrees goes on, at a higher rate if it is far behind. If
    it has lost even the training rows, it starts again at a lower one.
    """
    indices, train = lesson.scored["train"]
    labels, model, boost = run.labelled("train").labels[indices], None, 1.0
    known = np.mean(run.pool.answers_of(CONTROL, run.rows.splits["train"].values[indices]) == labels)
    best: list[tuple[float, PreTrainedModel, np.ndarray]] = []
    for attempt in range(_ATTEMPTS):
        if attempt:
            logger.info("The model does not agree with its teacher yet, so there is another round.")
        start = copy.deepcopy(model) if model else _start(run, lesson)
        model = distil(start, as_rows(run, lesson.inputs), lesson.probabilities, run.results.seed, boost, progress)
        logits = logits_on(run, model, lesson.sample, "target")
        agreement = 1 - (logits.argmax(1) != lesson.wanted.argmax(1))[lesson.taught].sum() / max(1, len(lesson.taught))
        best = [max([*best, (agreement, model, logits)], key=lambda own: own[0])]
        if agreement >= _AGREED:
            break
        if np.mean(logits_on(run, model, train, "train").argmax(1) == labels) < known - _WRECKED:
            model, boost = None, boost / 5
        elif agreement < _FAR_BEHIND:
            boost *= 3
    return _calibrated(run, *best[0][1:], lesson.wanted)


def _start(run: RunState, lesson: Lesson) -> PreTrainedModel:
    """Return a copy of the user's model.

    A few steps hardly move a last layer. So one that is poor even on the training rows, as after a short training on
    many or uneven classes, is first fitted to the lesson.
    """
    train, new = run.labelled("train"), lesson.sample_indices[lesson.taught]
    old, known = train.features[lesson.replayed], train.labels[lesson.replayed]
    features = np.vstack([old, run.rows.splits["target"].values[new]])
    labels = np.concatenate([known, lesson.wanted.argmax(1)[lesson.taught]])
    if run.results.new_classes:
        given = run.labelled("selection")
        added = given.labels >= len(run.results.trained_classes)
        features, labels = np.vstack([features, given.features[added]]), np.concatenate([labels, given.labels[added]])
    head = fit_control(features, labels, train.classes)[0]
    lead = np.mean(head(old).argmax(1) == known) - np.mean(run.pool.answers_of(CONTROL, old) == known)
    if lead < _POOR_LAYER and not run.results.new_classes:
        return run.pool.model.single_head(CONTROL).to(run.pool.model.device)
    if lead < _POOR_LAYER:
        head = _opened(Affine.of(run.pool.head(CONTROL)), len(run.results.trained_classes), features, labels)
    run.pool.add("adapted", {_START: Candidate(head.layers(), {})}, _START)
    try:
        return run.pool.model.single_head(_START).to(run.pool.model.device)
    finally:
        run.pool.drop(_START)


def _opened(control: Affine, known: int, features: np.ndarray, labels: np.ndarray) -> Affine:
    """Give each class from `known` on weights that point to the mean of its rows, and just let it win there.

    A regression on features that have lost all but the old task gets huge weights, which stall the fine-tuning.
    """
    weight, bias, mean = control.weight.copy(), control.bias.copy(), features[labels < known].mean(0)
    for new in range(known, len(bias)):
        own = features[labels == new]
        direction, needed = own.mean(0) - mean, centred(control(own)[:, :known]).max(1).mean() + _NEW_MARGIN
        direction *= needed / (direction @ direction + TINY)
        weight[:, new], bias[new] = weight[:, :known].mean(1) + direction, bias[:known].mean() - mean @ direction
    return Affine(weight, bias)


def _calibrated(
    run: RunState, model: PreTrainedModel, logits: np.ndarray, wanted: np.ndarray
) -> tuple[PreTrainedModel, np.ndarray]:
    """Undo the sharpening: scale the last layer so that the probabilities are nearest to the teacher's own."""
    factor = max(_FACTORS, key=lambda one: (wanted * log_softmax(one * logits, 1)).sum())
    for weight in model.get_submodule(run.pool.model.config.classifier_path).parameters():
        weight.data *= factor
    return model, factor * logits


def scored_student(run: RunState, model: PreTrainedModel, scored: Mapping[str, tuple[np.ndarray, Inputs]]) -> Student:
    """Run the model on some rows of each split, given as their indices and inputs."""
    rows = {name: run.rows.splits[name].take(indices) for name, (indices, _) in scored.items()}
    rows["train"] = replace(rows["train"], facts={"sampled_from": len(run.rows.training_keys)})
    logits = {name: logits_on(run, model, inputs, name) for name, (_, inputs) in scored.items()}
    return Student(model, rows, logits, logits_on(run, model, run.rows.examples.cells(), "examples").argmax(1))


def student_on_source(run: RunState, student: Student) -> SourceScores | None:
    """Score it and the control on rows like the training ones."""
    name = next(iter(Role.VALIDATION.among(student.rows)), "train")
    if name == "train" and run.results.start:
        return None
    rows = student.rows[name]
    assert rows.labels is not None
    answers = run.pool.answers_of(CONTROL, rows.values), student.logits[name].argmax(1)
    return source_scores(*answers, rows.labels, run.results.metric, unseen_by_control=name != "train")


def as_rows(run: RunState, inputs: Inputs) -> RawRows:
    """Return inputs as the run's model reads them."""
    return RawRows(as_dataset(inputs, run.layout.inputs), run.preprocessor)
