"""Score a run whose choices are made, and write all that follows from them."""

import io
import logging
import shutil

import numpy as np
from PIL import Image

from hf_divbias.data.rows import Batch
from hf_divbias.diagnostics import scores as scoring
from hf_divbias.diagnostics.scores import Predictions, SplitScores, score_model
from hf_divbias.hub.export import ExportedModel, save_model
from hf_divbias.reporting.page import report_page
from hf_divbias.reporting.results import TargetScores
from hf_divbias.reporting.views import look_inside
from hf_divbias.run.cards import model_facts
from hf_divbias.run.state import RunState
from hf_divbias.selection.rules import main_selection, selection_for
from hf_divbias.storage import staged, write_text

logger = logging.getLogger(__name__)

_CHECKED_ROWS = 4


def conclude(run: RunState, selections: list[str]) -> None:
    """Write `model/`, the models of these selection splits, the heads, the rows and the report."""
    folder, results, model, example = run.folder, run.results, run.pool.model, _example_batch(run)
    _score(run)
    page = report_page(results, look_inside(run.pool, run.rows, results.classes, results.head, example), folder.path)
    main = main_selection(results.selections)
    for selection in dict.fromkeys([*selections, main]):
        facts = model_facts(results, selection)
        ExportedModel.of(model, run.processor, facts, example, facts.head).write(folder.model(selection))
    if folder.model(main) != folder.model():
        with staged(folder.model()) as draft:
            shutil.copytree(folder.model(main), draft)
    if results.pooled:
        model.config.selected_head = results.head
        with staged(folder.heads) as draft:
            save_model(model, run.processor, draft)
        run.rows.save(folder.rows)
    write_text(folder.report, page)


def _score(run: RunState) -> None:
    for name, rows in run.rows.splits.items():
        predictions = run.pool.predict(rows.values)
        if name == "target":
            agreement = scoring.agreement_with_control(predictions, run.pool.ids)
            run.results.target = TargetScores(rows=len(rows.values), agreement_with_control=agreement)
        else:
            run.results.splits[name] = _score_split(run, name, predictions)


def _score_split(run: RunState, name: str, predictions: Predictions) -> SplitScores:
    rows, results, ids = run.rows.splits[name], run.results, run.pool.ids
    labels, groups, control = rows.labels, rows.groups, predictions.heads[0]
    assert labels is not None and groups is not None
    selected_on = selection_for(name, results.selections)
    head = results.selections[selected_on] if selected_on else ids[0]
    chosen = predictions.heads[ids.index(head)]
    if (lone := scoring.only_class(chosen, labels)) is not None:
        logger.warning(
            f"Warning: on {name}, {head} predicts only the class {results.classes[lone]!r}. The penalty's "
            "weight may be too high, or training too short."
        )
    scores = SplitScores(rows=len(labels), **dict(score_model(chosen, labels, groups)), **rows.facts)
    if rows.environments is not None and rows.environments.codes.min() >= 0:
        scores.environments = score_model(chosen, labels, rows.environments).groups
    if results.pooled:
        scores.control = score_model(control, labels, groups)
        scores.against_control = scoring.against_control(chosen, control, labels)
        scores.heads = scoring.score_heads(predictions, labels, ids, head, selected_on)
        for other, provenance in results.candidates.items():
            if other != head and provenance.fitted_on not in (None, selected_on):  # It may have seen these very rows.
                del scores.heads.each[other]
    chooser = results.fitted_on or selected_on
    chosen_on = run.rows.splits.get(chooser or "") if name.startswith("test") and chooser != "train" else None
    if chosen_on and (seen := int(np.isin(rows.keys, chosen_on.keys).sum())):
        scores.rows_seen_in_selection = seen
    return scores


def _example_batch(run: RunState) -> Batch:
    rows = run.rows.examples.inputs[:_CHECKED_ROWS]
    rows = [[value if isinstance(value, str) else Image.open(io.BytesIO(value)) for value in row] for row in rows]
    return run.preprocessor([dict(zip(run.layout.inputs, row, strict=True)) for row in rows])
