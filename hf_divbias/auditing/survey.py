"""Count and check the data before training."""

from collections.abc import Mapping

import numpy as np

from hf_divbias.auditing.environments import compare_environments
from hf_divbias.auditing.words import Phrase, find_giveaways
from hf_divbias.data.columns import Categories, read_categories
from hf_divbias.data.roles import Role
from hf_divbias.data.rows import sample_indices, stored_rows
from hf_divbias.data.task import LABELS, Task
from hf_divbias.disk import Record
from hf_divbias.errors import suggestion

_SEARCHED_ROWS, _NAMED_PHRASES = 4000, 5


class Survey(Record):
    """What was understood of the data. Counts are by class, and `findings` are sentences for the user."""

    columns: dict[str, str]
    rows: dict[str, int]
    class_counts: dict[str, list[int]]
    environment_counts: dict[str, list[int]]
    findings: list[str]
    bad_rows: list[str]

    def counts(self) -> dict[str, list[int]]:
        """Return the rows of each class in each split and, after train, in each of its environments."""
        environments = {f"train: {name}": counts for name, counts in self.environment_counts.items()}
        train = {name: counts for name, counts in self.class_counts.items() if name == "train"}
        return train | environments | self.class_counts


def survey(task: Task, keys: Mapping[str, np.ndarray]) -> Survey:
    """Count and check the data. `keys` holds each split's `row_keys`."""
    labels = {name: _labels(task, name) for name in task.splits if name != "target"}
    column = task.columns.get("environment", "")
    environments, findings = None, _conflicts(task, keys, labels)
    if train := task.splits.get("train"):
        environments = read_categories(train, column) if column in train.column_names else None
        findings = [*_shared_with_training(keys), *findings, *_rare_classes(task, labels)]
        findings += _giveaway_notes(task, labels["train"])
    if environments is not None:
        findings += compare_environments(task, labels["train"], environments)
    return Survey(
        columns=task.columns,
        rows={name: len(rows) for name, rows in task.splits.items()},
        class_counts={name: _counts(ids, task) for name, ids in labels.items()},
        environment_counts=environment_counts(task, labels["train"], environments) if train else {},
        findings=findings,
        bad_rows=list(task.bad_rows),
    )


def _labels(task: Task, split: str) -> np.ndarray:
    return task.splits[split].with_format("arrow")[LABELS].to_numpy()


def _counts(labels: np.ndarray, task: Task) -> list[int]:
    return np.bincount(labels, minlength=len(task.classes)).tolist()


def environment_counts(task: Task, labels: np.ndarray, environments: Categories | None) -> dict[str, list[int]]:
    """Return the rows of each class in each of the largest environments."""
    if environments is None:
        return {}
    largest = np.sort(np.argsort(-np.bincount(environments.codes + 1)[1:], kind="stable")[:100])
    return {environments.names[code]: _counts(labels[environments.codes == code], task) for code in largest}


def _shared_with_training(keys: Mapping[str, np.ndarray]) -> list[str]:
    findings = []
    for name, own in keys.items():
        if name != "train" and (count := np.isin(own, keys["train"]).sum()):
            harmless = Role.TARGET.has(name) or Role.TEST.has(name)
            advice = "." if harmless else ", so scores there are too high. Remove them from one of the two."
            findings.append(f"{count:,} of the {len(own):,} rows of {name} also stand in train{advice}")
    return findings


def _conflicts(task: Task, keys: Mapping[str, np.ndarray], labels: Mapping[str, np.ndarray]) -> list[str]:
    """Note each split in which the same input has more than one label."""
    findings = []
    for split, own in labels.items():
        (inputs, classes), rows = np.unique([keys[split], own], axis=1, return_index=True)
        if not len(repeated := np.unique(inputs[1:][inputs[1:] == inputs[:-1]])):
            continue
        names = [repr(task.classes[label]) for label in np.unique(classes[np.isin(inputs, repeated)])]
        under = f"both {names[0]} and {names[1]}" if len(names) == 2 else f"several of {', '.join(names[:10])}"
        first, second = stored_rows(task.splits[split], task.inputs, rows[inputs == repeated[0]][:2])
        if task.modality == "image":
            kind, how = "image", ", byte for byte,"
            example = f", such as {first[0]['path']} and {second[0]['path']}" if first[0]["path"] else ""
        else:
            kind, how = "text" if len(first) == 1 else "pair", ""
            example = f", such as {first[0][:60]!r}"
        what = f"1 {kind} of {split} stands" if len(repeated) == 1 else f"{len(repeated):,} {kind}s of {split} stand"
        findings.append(f"{what}{how} under {under}{example}. Check their labels.")
    return findings


def _rare_classes(task: Task, labels: Mapping[str, np.ndarray]) -> list[str]:
    counts = {name: _counts(ids, task) for name, ids in labels.items()}
    common = [name for name, count in zip(task.classes, counts["train"], strict=True) if count > 2]
    findings = []
    for index, (name, count) in enumerate(zip(task.classes, counts["train"], strict=True)):
        others = [split for split in counts if counts[split][index]]
        if not count and others:
            findings.append(f"Training lacks the label {name!r}, which stands in {', '.join(others)}.")
        elif 0 < count <= 2 and common:
            findings.append(f"The class {name!r} has only {count} of the training rows.{suggestion(name, common)}")
        if len(findings) == 10:
            return [*findings, "Further classes may be as rare."]
    return findings


def _giveaway_notes(task: Task, labels: np.ndarray) -> list[str]:
    if task.modality != "text":
        return []
    indices = np.random.default_rng(0).permutation(sample_indices(len(labels), _SEARCHED_ROWS))
    named: list[Phrase] = []
    for texts in zip(*stored_rows(task.splits["train"], task.inputs, indices), strict=True):
        for phrase in find_giveaways(texts, labels[indices]):
            if len(named) < _NAMED_PHRASES and not any({*phrase} & {*other} for other in named):
                named.append(phrase)
    listing = ", ".join(repr(" ".join(phrase)) for phrase in named)
    return [f"These words go closely with a label in training, and may be shortcuts: {listing}."] * bool(named)
