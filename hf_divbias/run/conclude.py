"""Score a run whose choices are made, and write all that follows from them."""

import io
import shutil
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from hf_divbias import __version__
from hf_divbias.data.roles import Role
from hf_divbias.data.rows import Batch
from hf_divbias.hub.export import ExportedModel, save_model
from hf_divbias.metrics import scores as scoring
from hf_divbias.metrics.scores import SplitScores, score_logits, score_model
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.reporting.cards import model_facts
from hf_divbias.reporting.diagnosis import culprits, ignorable_words
from hf_divbias.reporting.page import report_page
from hf_divbias.reporting.views import look_inside
from hf_divbias.run.state import RunState
from hf_divbias.run.student import Student
from hf_divbias.selection.rules import main_selection, selection_for
from hf_divbias.storage.ledger import Entry
from hf_divbias.storage.results import TargetScores
from hf_divbias.storage.rows import Split
from hf_divbias.storage.target import Target
from hf_divbias.storage.versions import Recorder, write_fitted_ids

_CHECKED_ROWS, _FEW_INPUTS = 2, 100
_ALL = slice(None)


def conclude(
    run: RunState,
    selections: list[str],
    changed: Collection[str],
    entries: Sequence[Entry],
    began: float | None = None,
    student: Student | None = None,
) -> None:
    """Write `model/`, the models of these selection splits, the heads, the rows, the report and the results.

    Args:
        changed: The splits whose features are new.
        entries: What is added to the ledger along with them.
        began: The `perf_counter` at the start of training.
        student: What stands in for the head that the split `selection` chose.
    """
    results, model, example = run.results, run.pool.model, _example_batch(run)
    _score(run, student)
    main = main_selection(results.selections)
    with run.folder.update() as new:
        for selection in dict.fromkeys([*selections, main]):
            facts = model_facts(results, selection)
            own = student.model if student and selection == "selection" else model
            ExportedModel.of(own, run.processor, facts, example, facts.head).write(new.model(selection))
        if new.model(main) != new.model():
            shutil.copytree(new.model(main), new.model())
        if results.pooled:
            model.config.selected_head = results.head
            save_model(model, run.processor, new.heads)
            run.rows.save(new.rows, changed)
            new.ledger.append(entries)
            if run.audit:
                new.audit.write_text(run.audit.model_dump_json(indent=1) + "\n", encoding="utf-8")
        else:
            write_fitted_ids(new, run.rows, results.fitted_on)
        if recorder := Recorder(run.folder, new) if results.pooled else None:
            results.model_version = recorder.number()
        new.report.write_text(report_of(run, student), encoding="utf-8")
        if began is not None:
            results.seconds["total"] = time.perf_counter() - began
        results.write(new.results)
        if recorder:
            recorder.write(results, run.rows)


def report_of(run: RunState, student: Student | None = None) -> str:
    """Return report.html. If a fine-tuned model is not at hand, no rows are shown on which it differs."""
    results, examples, answers = run.results, run.rows.examples, student.examples if student else None
    if student is None and results.choice and results.choice.fine_tuned:
        answers = run.pool.answers_of(CONTROL, run.rows.splits[examples.split].values[examples.indices])
    cue = ignorable_words(culprits(results))
    views = look_inside(run.pool, run.rows, results.classes, results.head, answers, run.preprocessor, cue)
    return report_page(results, views, run.folder.path, run.audit, run.environments)


def target_scores(run: RunState) -> TargetScores:
    """Describe the current target, and keep what `results.target` says of its place among the others."""
    results, values = run.results, run.rows.splits["target"].values
    scores = results.target or TargetScores(rows=0, agreement_with_control={})
    scores.rows = len(values)
    scores.agreement_with_control = scoring.agreement_with_control(run.pool.predict(values), run.pool.ids)
    if own := run.target or (None if scores.name else Target.load(run.folder.target)):
        scores.name = own.index.name
    if results.selecting and results.selecting.adapts(run.pool) and not results.start and run.selector.adapter:
        scores.shifted = run.selector.adapter.shift_.found
    return scores


def _score(run: RunState, student: Student | None) -> None:
    results = run.results
    results.unused_labels = 0
    results.version, results.splits, results.unscored = __version__, {}, {}
    for name, rows in run.rows.splits.items():
        if name == "target":
            results.target = target = target_scores(run)
            if results.choice and results.choice.is_adapted:
                target.adapted_to = target.number
            elif not (results.choice and results.choice.rows):
                target.adapted_to = None
            continue
        if name == "train" and results.start:  # Its labels are the control's own answers.
            continue
        selected_on = selection_for(name, results.selections)
        logits = student.logits.get(name) if student and selected_on == "selection" else None
        rows = rows if student is None or logits is None else student.rows[name]
        rows, kept = (
            _without_seen_rows(run, rows, results.fitted_on or selected_on) if Role.TEST.has(name) else (rows, _ALL)
        )
        if len(rows.keys):
            results.splits[name] = _score_split(run, rows, selected_on, None if logits is None else logits[kept])
        else:
            results.unscored[name] = len(run.rows.splits[name].keys)


def _without_seen_rows(run: RunState, rows: Split, chooser: str | None) -> tuple[Split, slice | np.ndarray]:
    """Leave out the test rows that the model was trained or chosen on, and count them. Say also which remain.

    Where the data have only a few different inputs, all of them recur in use too, and so they stay.
    """
    train, chosen_on = run.rows.training_keys, run.rows.splits.get(chooser or "")
    trained = np.isin(rows.keys, train) | np.isin(rows.keys, run.rows.inherited_keys)
    chosen = np.isin(rows.keys, chosen_on.keys if chosen_on else []) & ~trained
    seen = {"rows_seen_in_training": int(trained.sum()), "rows_seen_in_selection": int(chosen.sum())}
    rows = replace(rows, facts=rows.facts | {name: count for name, count in seen.items() if count})
    distinct = len(np.unique(train))
    if not any(seen.values()) or (distinct <= _FEW_INPUTS and 4 * distinct <= len(train)):
        return rows, _ALL
    kept = np.flatnonzero(~trained & ~chosen)
    return replace(rows.take(kept), facts=rows.facts | {"seen_rows_left_out": True}), kept


def _score_split(run: RunState, rows: Split, selected_on: str | None, student: np.ndarray | None) -> SplitScores:
    """Score the head that `selected_on` chose, or else the fine-tuned model that has the logits `student`."""
    results, pool, labels, groups = run.results, run.pool, rows.labels, rows.groups
    assert labels is not None and groups is not None
    head, predictions = results.selections[selected_on] if selected_on else pool.ids[0], pool.predict(rows.values)
    chosen = predictions.heads[pool.ids.index(head)] if student is None else student.argmax(1)
    logits = pool.logits_of(head, rows.values) if student is None else [torch.tensor(student)]
    own = score_logits(logits, labels, groups, results.classes)
    scores = SplitScores(rows=len(labels), **own.stored(), **rows.facts)
    if rows.environments is not None and rows.environments.codes.min() >= 0:
        scores.environments = score_model(chosen, labels, rows.environments).groups
        if rows.control is not None:
            scores.control_environments = score_model(rows.control.argmax(1), labels, rows.environments).groups
    if rows.control is not None:
        scores.control = score_logits([torch.tensor(rows.control)], labels, groups, results.classes)
        scores.against_control = scoring.against_control(chosen, rows.control.argmax(1), labels, groups.codes)
    if results.pooled:
        control = pool.logits_of(pool.ids[0], rows.values)
        is_control = head == pool.ids[0] and student is None
        scores.control = own if is_control else score_logits(control, labels, groups, results.classes)
        scores.against_control = scoring.against_control(chosen, predictions.heads[0], labels, groups.codes)
        scores.heads = scoring.score_heads(predictions, labels, pool.ids, head, selected_on)
        for other, provenance in results.candidates.items():
            if other != head and provenance.fitted_on not in (None, selected_on):  # It may have seen these very rows.
                del scores.heads.each[other]
    return scores


def _example_batch(run: RunState) -> Batch:
    rows = run.rows.examples.inputs[:_CHECKED_ROWS]
    rows = [[value if isinstance(value, str) else Image.open(io.BytesIO(value)) for value in row] for row in rows]
    return run.preprocessor([dict(zip(run.layout.inputs, row, strict=True)) for row in rows])
