"""Choose heads on the selection rows, and score every head on every split."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_divbias.data.task import Task
from hf_divbias.evaluation.scoring import Predictions, agreement_with_control, only_class, score_heads, score_model
from hf_divbias.evaluation.selection import choose_head, selection_for
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.training.base import BaseTrainer
from hf_divbias.workflows.settings import Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assessment:
    """The parts of results.json that come from the trained model.

    Attributes:
        choices: The head that each selection split chose.
    """

    candidates: dict[str, dict[str, Any]]
    choices: dict[str, str]
    splits: dict[str, dict[str, Any]]


def assess(trainer: BaseTrainer, task: Task, settings: Settings) -> Assessment:
    """Make all choices first, so that no other split can have a part in them, and then score."""
    feed, candidates = trainer.feed, _candidates(trainer, settings)
    ids, choices = list(candidates), {}
    for name in task.selections if len(ids) > 1 else ():
        rows = task.splits[name]
        choices[name] = ids[choose_head(feed.logits(rows, name), feed.labels(rows, name))]
    splits = {}
    for name, rows in task.splits.items():
        if name != "target":
            limit = settings.run.max_scored_train_rows if name == "train" and not feed.cached else len(rows)
            splits[name] = _score(trainer, _sample(rows, limit), name, ids, choices)
            splits[name] |= {"sampled_from": len(rows)} if limit < len(rows) else {}
            splits[name] |= {"left_out": task.left_out[name]} if name in task.left_out else {}
    return Assessment(candidates, choices, splits)


def describe_target(trainer: BaseTrainer, task: Task, ids: list[str]) -> dict[str, Any]:
    """Return the entry `target` of results.json, for a run that has such rows and several heads."""
    if "target" not in task.splits or len(ids) < 2:
        return {}
    predictions = Predictions.from_logits(trainer.feed.logits(task.splits["target"], "target"))
    agreement = agreement_with_control(predictions, ids)
    return {"target": {"rows": len(task.splits["target"]), "agreement_with_control": agreement}}


def _candidates(trainer: BaseTrainer, settings: Settings) -> dict[str, dict[str, Any]]:
    args, method = settings.args, settings.run.method
    if method == "irm":
        return {"irm": {"kind": "irm", "weight": args.penalty_weight, "form": args.penalty_form}}
    if method == "erm":
        return {CONTROL: {"kind": "plain"}}
    made = {"weight": args.diversity_weight, "score": args.diversity_score, "similarity": args.diversity_similarity}
    diverse = {name: {"kind": "diverse", **made} for name in trainer.feed.model.head_ids[1:]}
    return {CONTROL: {"kind": "plain"} | ({} if trainer.feed.cached else {"shares_backbone": True}), **diverse}


def _sample(rows: Any, limit: int) -> Any:
    if limit >= len(rows):
        return rows
    return rows.select(np.sort(np.random.default_rng(0).choice(len(rows), limit, replace=False)), keep_in_memory=True)


def _score(trainer: BaseTrainer, rows: Any, name: str, ids: list[str], choices: dict[str, str]) -> dict[str, Any]:
    feed = trainer.feed
    labels, predictions = feed.labels(rows, name), Predictions.from_logits(feed.logits(rows, name))
    selected_on = selection_for(name, choices)
    head = choices[selected_on] if selected_on else ids[0]
    chosen, groups = predictions.heads[ids.index(head)], feed.groups(rows, labels)
    if (lone := only_class(chosen, labels)) is not None:
        logger.warning(
            f"Warning: on {name}, {head} predicts only the class {feed.classes[lone]!r}. The penalty's weight may be "
            "too high, or training too short."
        )
    scores = {"rows": len(rows), **score_model(chosen, labels, groups)}
    environments = feed.categories(rows, "environment")
    if environments is not None and environments.codes.min() >= 0:
        scores["environments"] = score_model(chosen, labels, environments)["groups"]
    if len(ids) > 1:
        scores["control"] = score_model(predictions.heads[0], labels, groups)
        scores["heads"] = score_heads(predictions, labels, ids) | {"selected_head": head, "selected_on": selected_on}
    return scores
