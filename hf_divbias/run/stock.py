"""Bring a chosen head that reads tokens into the backbone's stock class, where its weights do not fit that."""

import copy
import logging
from dataclasses import replace

import numpy as np
import torch
from scipy.special import softmax
from transformers import PreTrainedModel

from hf_divbias.adaptation.estimate import Rival
from hf_divbias.data.rows import sample_indices
from hf_divbias.heads.imitation import imitation
from hf_divbias.heads.kind import Candidate
from hf_divbias.labelling.answers import inputs_of
from hf_divbias.models.bank import Head
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.models.no_bias import without_bias
from hf_divbias.progress import Progress
from hf_divbias.run.lesson import Inputs
from hf_divbias.run.state import RunState
from hf_divbias.run.student import Student, as_rows, logits_on, scored_student, student_on_source
from hf_divbias.storage.inputs import load_inputs
from hf_divbias.storage.ledger import Answers
from hf_divbias.training.distillation import distil

logger = logging.getLogger(__name__)

_SAME, _AGREED, _FAR_OFF = 0.99, 0.97, 0.9  # Shares of held-out rows on which a stand-in answers as the head does.
_MOST_ROWS, _FEWEST_TRAINING_ROWS, _MOST_IMITATED = 1000, 250, 2000
_HELD_OUT, _ROUNDS = 5, 2  # One row in so many is held out.


def is_due(run: RunState) -> bool:
    """Say whether `model/` has code of its own, which distillation would make needless."""
    choice = run.results.choices.get("selection")
    return bool(choice and not choice.fine_tuned and run.pool.model._needs_distilling(choice.head))


def stock_student(run: RunState, answers: Answers, fine_tune: bool, progress: Progress | None = None) -> Student | None:
    """Take the token heads out of adapted heads that hardly use them. If the chosen head still has any, distil it."""
    if not run.results.pooled or not run.pool.model.config.token_heads:
        return None
    for selection, name in run.results.selections.items():
        if run.pool.provenance[name].kind == "adapted" and run.pool.model._needs_distilling(name):
            layers, agreement = _on_pooled_features(run, name)
            if agreement >= _SAME:
                run.pool.add("adapted", {name: Candidate(layers, run.pool.provenance[name].details)}, selection)
    if not is_due(run):
        return None
    if not fine_tune:
        logger.info("The chosen head reads tokens, so the model needs trust_remote_code=True unless it is distilled.")
        return None
    return _distilled(run, answers, progress)


def _on_pooled_features(run: RunState, name: str) -> tuple[Head, float]:
    """Regress a head's part on tokens on the pooled features. Return the new head, and its held-out agreement."""
    model, splits = run.pool.model, run.rows.splits
    parts = [splits[one].values for one in ("train", "target") if one in splits]
    parts = [part[sample_indices(len(part), _MOST_IMITATED)] for part in parts]
    held = np.arange(len(parts[-1])) % _HELD_OUT == 0
    rows, judged, width = np.vstack([*parts[:-1], parts[-1][~held]]), parts[-1][held], model.config.pooled_features
    weight, bias = (one.cpu() for one in run.pool.head(name)[0])
    [(more, offset)] = imitation(rows[:, :width], rows[:, width:] @ weight[:, width:].numpy().T).head
    weight = torch.nn.functional.pad(weight[:, :width] + more, (0, weight.shape[1] - width))
    [(weight, bias)] = layers = without_bias([(weight, bias + offset)], model.config.constant_direction)
    own = (judged @ weight.numpy().T + bias.numpy()).argmax(1)
    return layers, float(np.mean(own == run.pool.answers_of(name, judged)))


def _distilled(run: RunState, answers: Answers, progress: Progress | None) -> Student:
    """Fine-tune the stock classifier on the head's probabilities for target and training rows."""
    choice, splits = run.results.choices["selection"], run.rows.splits
    scored = {path.stem: load_inputs(path) for path in sorted(run.folder.teacher.glob("*.parquet"))}
    indices, inputs = scored["train"]
    count = max(_FEWEST_TRAINING_ROWS, _MOST_ROWS - len(splits["target"].keys)) if "target" in splits else _MOST_ROWS
    inputs, values, first = inputs[:count], splits["train"].values[indices[:count]], 0
    scored["train"] = indices[:count], inputs
    if "target" in splits:
        sample, first = sample_indices(len(splits["target"].keys), _MOST_ROWS), len(inputs)
        inputs, values = inputs + _target_inputs(run, sample), np.vstack([values, splits["target"].values[sample]])
    if "selection" in splits:
        labelled = [answers.labels[row].inputs or () for row in splits["selection"].keys.tolist()]
        labelled_inputs = [inputs_of(run.folder, row, run.layout.modality) for row in labelled]
        scored["selection"] = np.arange(len(labelled)), labelled_inputs
    held = first + np.random.default_rng(0).permutation(len(inputs) - first)[::_HELD_OUT]
    logger.info(f"No stock class has the attention of {choice.head}, so a stock classifier learns its answers.")
    model, agreement = _fine_tuned(run, choice.head, inputs, values, held, progress)
    if agreement < _FAR_OFF:
        logger.warning(
            f"Warning: the distilled model answers as {choice.head} does on only {agreement:.0%} of held-out rows. "
            "With --fine_tune false the head is exported as it is, and needs trust_remote_code=True."
        )
    student, estimate, gain = scored_student(run, model, scored), None, None
    if choice.estimate and (adapter := run.selector.adapter):
        sample, own = adapter.graph_.indices, run.with_ages(splits["selection"], answers).current.features
        control = Rival(*(run.pool.logits_of_rows(CONTROL, rows) for rows in (splits["target"].values[sample], own)))
        taught = Rival(logits_on(run, model, _target_inputs(run, sample), "target"), adapter.held_out_)
        estimate, gain = adapter.compare(control, taught)
    source = student_on_source(run, student) if choice.source else None
    run.adopt("selection", replace(choice, distilled=agreement, estimate=estimate, gain=gain, source=source))
    return student


def _fine_tuned(
    run: RunState, head: str, inputs: Inputs, values: np.ndarray, held: np.ndarray, progress: Progress | None
) -> tuple[PreTrainedModel, float]:
    """Start from a new last layer. Return the round that agrees most with the head on the rows `held`, and how much."""
    wanted, taught = run.pool.logits_of_rows(head, values), np.setdiff1d(np.arange(len(inputs)), held)
    rows, device = as_rows(run, [inputs[index] for index in taught]), run.pool.model.device
    width = run.pool.model.config.pooled_features
    layers = imitation(values[taught, :width], wanted[taught]).head
    direction = run.pool.model.config.constant_direction
    model = run.pool.model._pooled_classifier(without_bias(layers, direction and direction[:width])).to(device)

    def judged(model: PreTrainedModel) -> tuple[PreTrainedModel, float]:
        own = logits_on(run, model, [inputs[index] for index in held], "held-out rows").argmax(1)
        return model, float(np.mean(own == wanted[held].argmax(1)))

    best = judged(model)
    for number in range(_ROUNDS):
        if best[1] >= _AGREED:
            break
        model = distil(
            copy.deepcopy(best[0]), rows, softmax(wanted[taught], 1), run.results.seed, 0.2**number, progress
        )
        best = max(best, judged(model), key=lambda own: own[1])
    return best


def _target_inputs(run: RunState, indices: np.ndarray) -> Inputs:
    target = run.own_target()
    return target.inputs(target.positions(run.rows.splits["target"].keys[indices]))
