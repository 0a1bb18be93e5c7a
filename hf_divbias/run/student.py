"""Fine-tune the user's own classifier on its teacher's answers, where that clearly beats a new last layer."""

import logging
import time
from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_divbias.adaptation.adapter import Adapter
from hf_divbias.adaptation.estimate import LEAST_LABELS, Gain, Rival, SourceScores
from hf_divbias.adaptation.source import source_scores, split_source
from hf_divbias.data.images import Stored
from hf_divbias.data.roles import Role
from hf_divbias.data.rows import RawRows, as_dataset, sample_indices
from hf_divbias.features.inference import BATCH_SIZE, Inference
from hf_divbias.labelling.answers import inputs_of
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.run.state import RunState
from hf_divbias.selection.rules import ADAPT, Teaching
from hf_divbias.storage.inputs import load_inputs
from hf_divbias.storage.ledger import Answers
from hf_divbias.storage.rows import Split
from hf_divbias.training.distillation import Progress, distil

logger = logging.getLogger(__name__)

Inputs = list[list[str | Stored]]

_CLEAR_LEAD = 0.02  # Of the teacher's estimate over the last layer's.
_MOST_TARGET_ROWS = 800
_LEAST_REPLAYED = 200  # Training rows. With more target rows, there are a third as many as those.
_MOST_HELD_OUT = 200  # Training rows that are not replayed, and show what is forgotten.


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
    if "target" not in run.teacher.rows.splits:  # The target came after the training.
        run.teacher.take_target(run.own_target())
    return run.teacher


def teach(run: RunState, answers: Answers, fine_tune: bool, progress: Progress | None = None) -> Student | None:
    """Set the teacher beside the last layer that was just adapted, and fine-tune if that is wanted and worth it."""
    choice = run.results.choices.get("selection")
    if not (choice and choice.rule == ADAPT and choice.rows >= LEAST_LABELS):
        return None
    if (teacher := teacher_of(run)) is None:
        if fine_tune and run.results.has_own_control and run.pool.base == CONTROL:
            logger.info("Only the last layer is changed. Fine-tuning needs a target, and a run with a teacher.")
        return None
    labelled, adapter, layer = teacher.labelled_split(answers), teacher.selector.adapter, run.selector.adapter
    assert labelled.labels is not None and adapter and layer
    adapter.set_params(metric=run.results.metric).update(labelled.values, labelled.labels, forget=True)
    sample, own = run.rows.splits["target"].values[adapter.graph_.indices], run.rows.splits["selection"].values
    control = Rival(*(run.pool.logits_of_rows(CONTROL, rows) for rows in (sample, own)))
    last_layer = Rival(layer.decision_function(sample), layer.held_out_)
    estimate, gain = adapter.compare(control)
    backbone = str(teacher.pool.model.config.base_model or "a local model")
    teaching = Teaching(backbone, estimate, gain, ahead=_is_clear(adapter.compare(last_layer)[1]))
    choice = replace(choice, teaching=teaching)
    run.adopt("selection", replace(choice, label_more=adapter.is_learning()) if teaching.ahead else choice)
    if not (teaching.ahead and fine_tune):
        return None
    logger.info(f"A teacher on {backbone} is clearly better than a new last layer, so your model learns its answers.")
    began = time.perf_counter()
    student, on_sample = _fine_tuned(run, adapter, answers, progress)
    if adapter.compare(last_layer, on_sample)[1].value <= 0:
        logger.warning("Warning: the fine-tuned model did not learn the teacher's answers. The last layer is kept.")
        run.adopt("selection", replace(choice, teaching=replace(teaching, ahead=False)))
        return None
    estimate, gain = adapter.compare(control, on_sample)
    teaching = replace(teaching, done=True, seconds=time.perf_counter() - began)
    facts = {"estimate": estimate, "gain": gain, "source": _source(run, student), "teaching": teaching}
    run.adopt("selection", replace(run.results.choices["selection"], label_problem=adapter.label_problem(), **facts))
    return student


def _logits(run: RunState, model: PreTrainedModel, inputs: Inputs, name: str) -> np.ndarray:
    """Return a classifier's logits, (rows, classes)."""
    inference = Inference(lambda **batch: model(**batch).logits, (len(run.results.classes),), model.device, BATCH_SIZE)
    return torch.cat(list(inference.blocks(_rows(run, inputs), f"Scoring {name}"))).numpy()


def _is_clear(lead: Gain) -> bool:
    return lead.value >= _CLEAR_LEAD


def _fine_tuned(
    run: RunState, teacher: Adapter, answers: Answers, progress: Progress | None
) -> tuple[Student, np.ndarray]:
    """Train on target rows, the labels and some training rows. Return also the answers on the teacher's sample."""
    kept = {path.stem: load_inputs(path) for path in sorted(run.folder.teacher.glob("*.parquet"))}
    ids, one_hot = run.rows.splits["target"].keys[teacher.graph_.indices], np.eye(len(run.results.classes))
    target = run.own_target().inputs(run.own_target().positions(ids))
    unlabelled = np.flatnonzero(~np.isin(ids, list(answers.labels)))
    taught = unlabelled[sample_indices(len(unlabelled), _MOST_TARGET_ROWS)]
    labelled = [inputs_of(run.folder, entry.inputs or (), run.layout.modality) for entry in answers.labels.values()]
    indices, train = kept["train"]
    replayed, held_out = split_source(run.labelled("train").labels[indices])
    replayed, held_out = replayed[: max(_LEAST_REPLAYED, len(taught) // 3)], held_out[:_MOST_HELD_OUT]
    scored = held_out if len(held_out) else replayed
    inputs = [
        *(target[index] for index in taught),
        *labelled,
        *(train[index] for index in replayed),
    ]
    probabilities = [
        teacher.predict_proba(teacher.graph_.rows)[taught],
        one_hot[run.labelled("selection").labels],
        one_hot[run.labelled("train").labels[indices[replayed]]],
    ]
    given = run.pool.model.single_head(CONTROL).to(run.pool.model.device)
    model = distil(given, _rows(run, inputs), np.vstack(probabilities), run.results.seed, progress)
    kept["train"] = indices[scored], [train[index] for index in scored]
    rows = {name: run.rows.splits[name].take(own) for name, (own, _) in kept.items()}
    rows["train"] = replace(rows["train"], facts={"sampled_from": len(run.rows.training_keys)})
    rows["selection"], kept["selection"] = run.rows.splits["selection"], (indices, labelled)
    logits = {name: _logits(run, model, cells, name) for name, (_, cells) in kept.items()}
    examples = _logits(run, model, run.rows.examples.cells(), "examples").argmax(1)
    return Student(model, rows, logits, examples), _logits(run, model, target, "target").argmax(1)


def _source(run: RunState, student: Student) -> SourceScores:
    name = next(iter(Role.VALIDATION.among(student.rows)), "train")
    rows = student.rows[name]
    assert rows.labels is not None
    answers = run.pool.answers_of(CONTROL, rows.values), student.logits[name].argmax(1)
    return source_scores(*answers, rows.labels, run.results.metric, unseen_by_control=name != "train")


def _rows(run: RunState, inputs: Inputs) -> RawRows:
    return RawRows(as_dataset(inputs, run.layout.inputs), run.preprocessor)
