"""Results of runs that never ran, with real scores of made-up answers."""

from functools import cache

import numpy as np
import torch

from hf_divbias.adaptation.estimate import Estimate, Gain, LabelProblem, SourceScores
from hf_divbias.auditing.records import BriefFinding, Summary
from hf_divbias.auditing.survey import Survey
from hf_divbias.data.columns import Categories
from hf_divbias.heads.kind import Provenance
from hf_divbias.metrics.scores import METRICS, HeadScores, SplitScores, against_control, score_logits
from hf_divbias.selection.choose import Selecting
from hf_divbias.selection.rules import Choice, Teaching
from hf_divbias.storage.results import Results, RunFacts, TargetScores

CLASSES = ["billing", "<i>late delivery"]
CUE = "it's <b>via app"
CONSTANT, SAME = "one class", "as the control"
HEADS = {
    "control": Provenance(kind="plain"),
    "target-3": Provenance(kind="target", parts=4),
    "diverse-7": Provenance(kind="refit", features=12, of="target-3"),
    "blind": Provenance(kind="blind", before=0.31, after=0.012),
    "adapted": Provenance(kind="adapted", of={"target-3": 0.7, "corrected": 0.3}),
}


@cache
def scored(control, model, rows=400):
    """Score two classifiers that are right on about these shares of the rows."""
    rng = np.random.default_rng(rows)
    labels = (np.arange(rows) % 3 > 0).astype(int)
    groups = Categories(labels, tuple(CLASSES)).crossed(Categories(np.arange(rows) % 2, ("north", "south")))

    def answers(share):
        return 0 * labels if share == CONSTANT else np.where(rng.random(rows) < share, labels, 1 - labels)

    before = answers(control)
    after = before if model == SAME else answers(model)
    old, new = (score_logits([torch.eye(2)[own]], labels, groups, CLASSES) for own in (before, after))
    comparison = against_control(after, before, labels, groups.codes)
    return SplitScores(rows=rows, **new.stored(), control=old, against_control=comparison)


def finding(cue=CUE, status="suspected", in_class=0.95, kind="words"):
    return BriefFinding(
        cue=cue, kind=kind, column=None, class_name="billing", status=status, in_class=in_class, elsewhere=0.04
    )


def made_up(choice=None, splits=None, method="adapt", details=None, found=(), target=300, shifted=False, **more):
    pooled, splits = method == "adapt", {"train": scored(0.97, 0.9), **(splits or {})}
    if pooled:
        chosen = {"selected_head": choice.head if choice else "control", "selected_on": choice and "selection"}
        heads = HeadScores(each={}, control=0, **chosen)
        splits = {name: scores.model_copy(update={"heads": heads}) for name, scores in splits.items()}
    counts = {name: [100, 200] for name in splits}
    rows = dict.fromkeys(splits, 300)
    parts = {
        "data": Survey(columns={}, rows=rows, class_counts=counts, environment_counts={}, findings=[], bad_rows=[]),
        "candidates": HEADS if pooled else {method: Provenance(kind=method, **details or {})},
        "selecting": Selecting("adapt", "balanced_accuracy") if pooled else None,
        "selections": {"selection": choice.head} if choice else {},
        "choices": {"selection": choice} if choice else {},
        "card": RunFacts(settings={}, dataset=None, sources=[], command="", pair=False),
        "target": TargetScores(rows=target, agreement_with_control={}, shifted=shifted) if target and pooled else None,
        "audit": Summary(kinds=["words"], shortcuts=list(found)) if pooled else None,
    }
    facts = {"format_version": 3, "version": "0", "seed": 0, "processes": 1, "steps": 0, "rows_extracted": 0}
    return Results(**facts, method=method, classes=CLASSES, splits=splits, seconds={}, history=[], **parts | more)


def estimated(value=0.8, control=0.6, width=0.06, head="adapted", **more):
    estimate = Estimate(value, value - width, min(1, value + width), 0.5, [value, None], control)
    gain = Gain(value - control, value - control - width, value - control + width)
    return Choice(head, "adapt", 32, **{"estimate": estimate, "gain": gain} | more)


def at_random(rng):
    """Return results with any mix of a method, a choice, splits and findings."""

    def any_of(*options):
        return options[rng.integers(len(options))]

    def any_scores(same=False):
        shares = (0.5, 0.7, 0.95, CONSTANT)
        return scored(any_of(*shares), SAME if same else any_of(*shares, SAME), any_of(12, 400))

    def any_splits(same):
        names = any_of([], ["validation"], ["test"], ["test", "test_source"], ["test_a", "test_b"])
        return {name: any_scores(same) for name in ["train", *names]}

    if rng.random() < 0.25:
        method = any_of("irm", "irm", "group_dro")
        details = {"weight": 100.0} | any_of({}, *({"reached": n} for n in (0, 10.0, 100.0))) if method == "irm" else {}
        splits = any_splits(details.get("reached") == 0)
        if rng.random() < 0.2:
            bare = {"control": None, "against_control": None}
            splits = {name: scores.model_copy(update=bare) for name, scores in splits.items()}
        return made_up(None, splits, method, details)
    teacher = estimated(0.91)
    labelled = estimated(
        *rng.uniform(0.4, 0.99, 2),
        width=any_of(0.02, 0.15),
        head=any_of("adapted", "adapted", "control", "blind"),
        source=any_of(None, SourceScores(250, *rng.uniform(0.7, 1, 2), any_of(True, False))),
        label_more=any_of(None, True, False, False),
        label_problem=any_of(None, None, None, any_of(*LabelProblem)),
        teaching=any_of(None, None, Teaching("e5", teacher.estimate, teacher.gain, True, any_of(True, False))),
        **any_of({}, {}, {}, {"gain": None}, {"gain": None, "estimate": None}),
    )
    others = [Choice("adapted", "adapt"), Choice("adapted", "adapt", 8), Choice("blind", "name")]
    others += [Choice("target-3", "id"), Choice("diverse-7", "accuracy", 54, "diverse-7", chance_better=0.9)]
    choice = any_of(None, any_of(*others), labelled, labelled, labelled)
    found = any_of([], [finding()], [finding(in_class=0.2)], [finding("billing"), finding("-x", "shown"), finding()])
    return made_up(
        choice,
        any_splits(choice is None or (choice.head == "control" and not choice.fine_tuned)),
        found=found,
        target=any_of(0, 12, 300),
        shifted=any_of(None, True, False),
        selecting=Selecting("adapt", any_of(*METRICS)),
    )
