"""Choose heads on the selection rows, and score every head on every split."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from hf_divbias.diagnostics.scores import (
    Predictions,
    against_control,
    agreement_with_control,
    only_class,
    score_heads,
    score_model,
)
from hf_divbias.features.stored import Split
from hf_divbias.heads.moments import Moments
from hf_divbias.models.values import logit_blocks
from hf_divbias.run.run import Run
from hf_divbias.selection.choose import Selecting, choose_from_pool
from hf_divbias.selection.rules import selection_for

logger = logging.getLogger(__name__)


def choose(run: Run, selections: Iterable[str], how: Selecting) -> None:
    """Choose a head on each of these splits, and on nothing else."""
    splits, results = run.stored.splits, run.results

    @cache
    def train() -> Moments:
        assert splits["train"].labels is not None
        return Moments.of(splits["train"].values, splits["train"].labels, len(results["classes"]))

    for name in selections:
        rows = splits[name]
        assert rows.labels is not None and rows.groups is not None
        choice = choose_from_pool(run.model, name, rows.values, rows.labels, rows.groups.codes, train, how)
        run.adopt(name, replace(choice, disputed=rows.facts.get("disputed", False)))
    provenance = results["candidates"] | run.model.added_origins
    results["candidates"] = {name: provenance[name] for name in run.ids}


def score(run: Run) -> dict[str, Any]:
    """Return the entries `splits` and `target` of results.json."""
    found: dict[str, Any] = {"splits": {}}
    for name, rows in run.stored.splits.items():
        predictions = Predictions.from_logits(logit_blocks(run.model, rows.values), run.num_diverse)
        if name != "target":
            found["splits"][name] = _score_split(run, name, predictions) | rows.facts
        elif len(run.ids) > 1:
            agreement = agreement_with_control(predictions, run.ids)
            found["target"] = {"rows": len(rows.values), "agreement_with_control": agreement}
    return found


def _score_split(run: Run, name: str, predictions: Predictions) -> dict[str, Any]:
    rows, selections = run.stored.splits[name], run.results["selections"]
    labels, groups, control = rows.labels, rows.groups, predictions.heads[0]
    assert labels is not None and groups is not None
    selected_on = selection_for(name, selections)
    head = selections[selected_on] if selected_on else run.ids[0]
    chosen = predictions.heads[run.ids.index(head)]
    if (lone := only_class(chosen, labels)) is not None:
        logger.warning(
            f"Warning: on {name}, {head} predicts only the class {run.results['classes'][lone]!r}. The penalty's "
            "weight may be too high, or training too short."
        )
    scores = {"rows": len(labels), **score_model(chosen, labels, groups)}
    if rows.environments is not None and rows.environments.codes.min() >= 0:
        scores["environments"] = score_model(chosen, labels, rows.environments)["groups"]
    if len(run.ids) > 1:
        scores["control"] = score_model(control, labels, groups)
        scores["against_control"] = against_control(chosen, control, labels)
        heads = score_heads(predictions, labels, run.ids)
        # This split may hold the rows that a head was fitted on for another.
        foreign = {
            n
            for n, provenance in run.results["candidates"].items()
            if provenance.get("fitted_on") not in (None, selected_on)
        }
        heads["each"] = {n: accuracy for n, accuracy in heads["each"].items() if n == head or n not in foreign}
        scores["heads"] = heads | {"selected_head": head, "selected_on": selected_on}
    return scores | _seen_rows(name, run.stored.splits, run.results.get("fitted_on") or selected_on)


def _seen_rows(name: str, splits: Mapping[str, Split], chooser: str | None) -> dict[str, int]:
    if not name.startswith("test") or chooser not in splits or chooser == "train":
        return {}
    count = int(np.isin(splits[name].keys, splits[str(chooser)].keys).sum())
    return {"rows_seen_in_selection": count} if count else {}
