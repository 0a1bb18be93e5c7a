"""Give a run a stock classifier in place of a chosen head that reads tokens."""

import logging
from dataclasses import replace

import numpy as np

from hf_divbias.adaptation.estimate import Rival
from hf_divbias.data.rows import sample_indices
from hf_divbias.labelling.answers import inputs_of
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.progress import Progress
from hf_divbias.run.lesson import Inputs
from hf_divbias.run.state import RunState
from hf_divbias.run.student import Student, as_rows, logits_on, scored_student, student_on_source
from hf_divbias.storage.inputs import load_inputs
from hf_divbias.storage.ledger import Answers
from hf_divbias.training import stock_head

logger = logging.getLogger(__name__)


def is_due(run: RunState) -> bool:
    """Say whether `model/` has code of its own, which distillation would make needless."""
    choice = run.results.choices.get("selection")
    return bool(choice and not choice.fine_tuned and stock_head.lacks_stock_class(run.pool, choice.head))


def stock_student(run: RunState, answers: Answers, fine_tune: bool, progress: Progress | None = None) -> Student | None:
    """Take the token heads out of adapted heads that hardly use them. If the chosen head still has any, distil it."""
    if not run.results.pooled or not run.pool.model.config.token_heads:
        return None
    parts = [run.rows.splits[name].values for name in ("train", "target") if name in run.rows.splits]
    for head in run.results.selections.values():
        stock_head.drop_token_heads(run.pool, head, parts)
    if not is_due(run):
        return None
    if not fine_tune:
        logger.info(stock_head.NOT_DISTILLED)
        return None
    return _distilled(run, answers, progress)


def _distilled(run: RunState, answers: Answers, progress: Progress | None) -> Student:
    """Fine-tune the stock classifier on the head's probabilities for target and training rows."""
    choice, splits = run.results.choices["selection"], run.rows.splits
    scored = {path.stem: load_inputs(path) for path in sorted(run.folder.teacher.glob("*.parquet"))}
    count = stock_head.most_training_rows(len(splits["target"].keys) if "target" in splits else 0)
    scored["train"] = indices, inputs = scored["train"][0][:count], scored["train"][1][:count]
    parts = [splits["train"].values[indices]]
    if "target" in splits:
        sample = sample_indices(len(splits["target"].keys), stock_head.MOST_TARGET_ROWS)
        inputs, parts = inputs + _target_inputs(run, sample), [*parts, splits["target"].values[sample]]
    if "selection" in splits:
        labelled = [answers.labels[row].inputs or () for row in splits["selection"].keys.tolist()]
        labelled_inputs = [inputs_of(run.folder, row, run.layout.modality) for row in labelled]
        scored["selection"] = np.arange(len(labelled)), labelled_inputs
    model, agreement = stock_head.distil_head(
        run.pool, choice.head, parts, lambda at: as_rows(run, [inputs[n] for n in at]), run.results.seed, progress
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


def _target_inputs(run: RunState, indices: np.ndarray) -> Inputs:
    target = run.own_target()
    return target.inputs(target.positions(run.rows.splits["target"].keys[indices]))
