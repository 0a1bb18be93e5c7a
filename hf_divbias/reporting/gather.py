"""Run the trained model over the data once, and keep what all later steps need."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from datasets import Dataset

from hf_divbias.auditing.words import strongest_words
from hf_divbias.data.roles import Role
from hf_divbias.data.rows import sample_indices, stored_rows, subset
from hf_divbias.data.task import Task
from hf_divbias.data.words import WORD
from hf_divbias.heads.pool import Pool
from hf_divbias.reporting.examples import pick_examples
from hf_divbias.storage.rows import Examples, Split, StoredRows, WordProbes
from hf_divbias.training.adapt import AdaptTrainer
from hf_divbias.training.data import TrainerData

_PROBED_WORDS, _ROWS_PER_WORD, _SEARCHED_ROWS = 40, 3, 4000


def gather(
    data: TrainerData, pool: Pool, task: Task, keys: Mapping[str, np.ndarray], most_train_rows: int
) -> tuple[StoredRows, dict[str, Dataset]]:
    """Return what is kept, and the rows of each split that it stands for. Every process must call this."""
    splits, scored = {}, {}
    for name, rows in task.splits.items():
        if name == "target" and not isinstance(data.trainer, AdaptTrainer):  # No other method reads unlabelled rows.
            continue
        facts: dict[str, Any] = {"left_out": task.left_out[name]} if name in task.left_out else {}
        facts |= {"disputed": True} if name in task.asked else {}
        own_keys = keys[name]
        if name == "train" and not data.cached and len(rows) > most_train_rows:
            facts["sampled_from"], indices = len(rows), sample_indices(len(rows), most_train_rows)
            rows, own_keys = subset(rows, indices), own_keys[indices]
        scored[name] = rows
        labels = None if name == "target" else data.labels(rows, name)
        groups = data.categories(rows, "group") if labels is None else data.groups(rows, labels)
        splits[name] = Split(
            data.values(rows, name), own_keys, labels, groups, data.categories(rows, "environment"), facts
        )
    probes = _probes(data, task, splits["train"].values.shape[1])
    return StoredRows(splits, _examples(pool, task, splits), probes, keys["train"]), scored


def _examples(pool: Pool, task: Task, splits: Mapping[str, Split]) -> Examples:
    """Take them from the split that is most like the data in use. The rows of `selection` change with the labels."""
    roles = Role.TARGET, Role.TEST, Role.SELECTION, Role.VALIDATION, Role.TRAIN
    name = next(name for role in roles for name in role.among(splits) if name != Role.SELECTION)
    values, rows = splits[name].values, task.splits[name]
    sampled = sample_indices(len(rows), len(values))
    return pick_examples(pool, name, values, lambda indices: stored_rows(rows, task.inputs, sampled[indices]))


def _probes(data: TrainerData, task: Task, width: int) -> WordProbes:
    """Take the words that go most with a label in training, and strike each from a few short texts that have it."""
    train, none = task.splits["train"], WordProbes([], np.zeros((0, 2, width), dtype=np.float32))
    if task.modality != "text" or type(data.trainer) is AdaptTrainer:  # There, the audit names the words.
        return none
    indices = sample_indices(len(train), _SEARCHED_ROWS)
    rows = stored_rows(train, task.inputs, indices)
    words = strongest_words(rows, data.labels(train, "train")[indices], _PROBED_WORDS)
    if not words:
        return none
    by_length = np.argsort([sum(map(len, row)) for row in rows], kind="stable")
    owners, texts = [], []
    for word, present in words.items():
        having = by_length[present[by_length]]
        for index in dict.fromkeys(having[np.linspace(0, (len(having) - 1) / 2, _ROWS_PER_WORD, dtype=int)]):
            owners.append(word)
            texts += [rows[index], [_without(word, text) for text in rows[index]]]
    probes = Dataset.from_dict(dict(zip(task.inputs, map(list, zip(*texts, strict=True)), strict=True)))
    return WordProbes(owners, data.fresh_values(data.rows(probes), "Probing words").reshape(len(owners), 2, width))


def _without(word: str, text: str) -> str:
    return re.sub(" +", " ", WORD.sub(lambda found: "" if found[0].lower() == word else found[0], text)).strip() or " "
