"""The audit itself, on rows and functions. It reads and writes no file."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from hf_divbias.auditing.correlations import SIGNIFICANCE, measure_correlation
from hf_divbias.auditing.cue import Cue
from hf_divbias.auditing.effects import BudgetedModel, Function, is_significant, measure_effect
from hf_divbias.auditing.examples import Examples
from hf_divbias.auditing.phrases import Phrase
from hf_divbias.auditing.pictures import Brightness, Mark, Saturation, Size, Tint
from hf_divbias.auditing.records import Audit, Effect, InUse, Shift, Shortcut, Status
from hf_divbias.auditing.regions import Region
from hf_divbias.auditing.sample import Sample
from hf_divbias.auditing.texts import Capitals, Length, OneSide, Overlap
from hf_divbias.auditing.topics import Topic
from hf_divbias.auditing.use import Candidate, compare, judge_with_labels, judge_without_labels
from hf_divbias.errors import UserError

KINDS: list[type[Cue]] = [Phrase, Topic, Length, Capitals, Overlap, OneSide]
KINDS += [Region, Mark, Tint, Brightness, Saturation, Size]
PASSES, FEWEST_ROWS, LEAST_BUDGET = 3, 20, 32  # Each cue gets at least that budget.


def find_shortcuts(
    train: Sample,
    classes: Sequence[str],
    logits: Function,
    *,
    target: Sample | None = None,
    test: Sample | None = None,
    features: Function | None = None,
    budget: int | None = None,
    seed: int = 0,
    split: str = "train",
) -> Audit:
    """Find the cues that a model leans on, and see whether they fail in the rows of use.

    Args:
        train: Needs labels. `target` and `test` are judged by theirs if they have any.
        features: Serves for images without labels. Failing it, the logits do.
        budget: The most rows that the two functions may be given together. Default: three times those given here.
        split: The name of the rows `train`, if others stand in for them.
    """
    labels = require_auditable(train)
    uses = {name: rows for name, rows in {"target": target, "test": test}.items() if rows}
    rows = {name: len(sample) for name, sample in {split: train, **uses}.items()}
    model = BudgetedModel(logits, features, PASSES * sum(rows.values()) if budget is None else budget)
    if model.budget < LEAST_BUDGET:
        raise UserError(f"An audit needs a budget of {LEAST_BUDGET} model rows or more, and has {model.budget}.")
    rng, kinds = np.random.default_rng(seed), [kind for kind in KINDS if kind.applies_to(train)]
    candidates, tried = correlated_cues(kinds, train, labels)
    others = (Examples(name, sample, classes) for name, sample in uses.items() if name != split)
    compared = {use.split: found for use in others if (found := compare(train, use, rng))}
    differs = {name: name not in compared or compared[name].detected for name in uses}
    findings = _probe(candidates, Examples(split, train, classes), uses, differs, model, seed)
    findings = _ranked(findings)
    shortcuts = _once_each([found for found in findings if found.status in ("shown", "suspected")])
    failed = any(use.verdict == "fails" for found in findings for use in found.in_use.values())
    detected = failed or any(found.detected for found in compared.values())
    return Audit(
        format_version=1,
        shift=Shift(detected=detected, tested=detected or bool(compared), splits=compared),
        shortcuts=shortcuts,
        cleared=[found for found in findings if found.status in ("holds", "unused")],
        kinds=[kind.checked for kind in kinds],
        cues_tried=tried,
        cues_unprobed=len(candidates) - len(findings),
        rows=rows,
        model_rows=model.spent,
        seed=seed,
        cues_from=split,
    )


def find_leanings(samples: Mapping[str, Sample], classes: Sequence[str], logits: Function, seed: int = 0) -> Audit:
    """Like `find_shortcuts`, with no training rows: find the cues that go with the model's own answers.

    Only the labels of `test` rows can show that such a cue does not go with the class.

    Args:
        samples: The rows `target`, `test` or both. The larger are given the model's answers.
    """
    rows = {name: len(sample) for name, sample in samples.items()}
    split = max(rows, key=lambda name: (rows[name], name == "target"))
    if rows[split] < FEWEST_ROWS:
        return Audit.without_cues(rows, seed, f"Shortcuts were not looked for: that takes {FEWEST_ROWS} rows or more.")
    model = BudgetedModel(logits, None, rows[split])
    answers = model.probabilities(map(samples[split].row, range(rows[split]))).argmax(1)
    if not np.ptp(answers):
        note = f"Shortcuts were not looked for: the model gives all {split} rows the class {classes[answers[0]]}."
        return Audit.without_cues(rows, seed, note).model_copy(update={"model_rows": model.spent})
    answered, budget = replace(samples[split], labels=answers), PASSES * sum(rows.values()) - model.spent
    found = find_shortcuts(answered, classes, logits, test=samples.get("test"), budget=budget, seed=seed, split=split)
    found.rows, found.model_rows = rows, found.model_rows + model.spent
    found.shift = Shift(detected=False, tested=False, splits={}, reference=None)
    return found


def require_auditable(train: Sample) -> np.ndarray:
    """Return the training labels, or stop if there are too few rows or classes."""
    if train.labels is None or len(train) < FEWEST_ROWS:
        raise UserError(f"An audit needs {FEWEST_ROWS} labelled training rows or more. Give a few hundred if you can.")
    if len(np.unique(train.labels)) < 2:
        raise UserError("The training rows that were read all have one class. An audit needs two or more.")
    return np.asarray(train.labels, dtype=int)


def correlated_cues(kinds: Sequence[type[Cue]], train: Sample, labels: np.ndarray) -> tuple[list[Candidate], int]:
    """Return the cues that are significant after Bonferroni's correction, strongest first, and the number tried."""
    proposals = [kind.propose(train, labels) for kind in kinds]
    tried, candidates = sum(count for _, count in proposals), []
    for cue in (cue for cues, _ in proposals for cue in cues):
        present, in_class = cue.present(train), labels == cue.label
        correlation = measure_correlation(present, in_class, tried)
        if (correlation.p_value or 0) <= SIGNIFICANCE:
            candidates.append(Candidate(cue, present, in_class, correlation))
    return sorted(candidates, key=lambda found: -found.correlation.strength), tried


def _probe(
    candidates: Sequence[Candidate],
    train: Examples,
    uses: Mapping[str, Sample],
    differs: Mapping[str, bool],
    model: BudgetedModel,
    seed: int,
) -> list[Shortcut]:
    """Test as many cues as the budget allows, on the model and in the target and test rows."""
    labelled = {name: rows for name, rows in uses.items() if rows.labels is not None}
    judged = {
        found.cue: {
            name: judge_with_labels(found, rows, differs[name], len(candidates)) for name, rows in labelled.items()
        }
        for found in candidates
    }
    hidable = any(found.cue.hidable for found in candidates)
    needs_features = train.sample.form == "image" and len(labelled) < len(uses) and hidable
    allowed = max(LEAST_BUDGET, model.left * 2 // 3) if needs_features else model.left
    wanted = _choose(candidates, judged)
    chosen = wanted[: allowed // LEAST_BUDGET]
    effects = [
        measure_effect(found.cue, found.present, train, model, pairs, len(chosen), seed)
        for found, pairs in zip(chosen, _allocate(allowed // 2, [one.cue.pairs for one in chosen]), strict=True)
    ]
    rng = np.random.default_rng(seed)
    narrow = [found for found in wanted if not found.cue.hides_much]
    for name in (name for name in uses if name not in labelled):
        # Also those that the budget left out: left in view, a shortcut would make real evidence seem to fail.
        for hidden in (narrow, wanted)[: 1 + (len(narrow) < len(wanted))]:
            verdicts = judge_without_labels(hidden, train.sample, uses[name], differs[name], model, rng)
            for found, verdict in zip(hidden, verdicts, strict=True):
                judged[found.cue].setdefault(name, verdict)
    return [_finding(one, effect, judged[one.cue], train, rng) for one, effect in zip(chosen, effects, strict=True)]


def _allocate(pairs: int, wanted: Sequence[int]) -> list[int]:
    """Divide a budget of pairs among the cues: each gets what it asks for, up to a common limit."""
    limits = range(max(wanted, default=0), -1, -1)
    limit = next(limit for limit in limits if sum(min(one, limit) for one in wanted) <= pairs)
    return [min(one, limit) for one in wanted]


def _choose(candidates: Sequence[Candidate], judged: Mapping[Cue, Mapping[str, InUse]]) -> list[Candidate]:
    """Return the most correlated cues of each kind. A correlation that is known to fail counts three times."""

    def priority(found: Candidate) -> float:
        return found.correlation.strength * (
            3 if any(use.verdict == "fails" for use in judged[found.cue].values()) else 1
        )

    counts: Counter[str] = Counter()
    chosen = []
    for found in sorted(candidates, key=priority, reverse=True):
        counts[found.cue.kind] += 1
        if counts[found.cue.kind] <= found.cue.most:
            chosen.append(found)
    return chosen


def _finding(
    found: Candidate, effect: Effect, in_use: dict[str, InUse], train: Examples, rng: np.random.Generator
) -> Shortcut:
    cue, sample = found.cue, train.sample
    return Shortcut(
        cue=cue.name,
        kind=cue.kind,
        column=sample.columns[cue.column] if sample.form == "pair" and cue.column is not None else None,
        class_name=train.classes[cue.label],
        status=_status(effect, {use.verdict for use in in_use.values()}),
        strength=found.correlation.strength**2 * effect.change,
        tie=found.correlation,
        effect=effect,
        in_use=in_use,
        examples=train.several(rng.permutation(np.flatnonzero(found.present & found.in_class)).tolist(), cue),
        definition={"kind": cue.kind, "name": cue.name, **cue.stored()},
    )


def _ranked(findings: Sequence[Shortcut]) -> list[Shortcut]:
    """Put the shown findings first, and the strongest first. Regions but each class's first background come last.

    One scene is often several regions, such as a pitch's grass and its sand, and an object is often real evidence.
    """
    ordered = sorted(findings, key=lambda found: -found.strength)
    first = {(one.class_name, one.status): one for one in reversed(ordered) if one.definition.get("is_background")}

    def is_further(found: Shortcut) -> bool:
        return found.kind == Region.kind and found is not first.get((found.class_name, found.status))

    return sorted(ordered, key=lambda found: (found.status != "shown", is_further(found)))


def _once_each(findings: Sequence[Shortcut]) -> list[Shortcut]:
    """Keep the first finding on a cue that stands for several classes."""
    first: dict[tuple[str, str | None], Shortcut] = {}
    for found in findings:
        first.setdefault((found.cue, found.column), found)
    return list(first.values())


def _status(effect: Effect, verdicts: set[str]) -> Status:
    if not is_significant(effect):
        return "unused"
    return "shown" if "fails" in verdicts else "holds" if verdicts == {"holds"} else "suspected"
