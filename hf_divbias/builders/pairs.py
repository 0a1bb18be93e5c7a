"""Read the usable sentence pairs of an inference data set."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from datasets import Dataset

from hf_divbias.builders.injection import number_labels, read_columns
from hf_divbias.builders.rows import Rows, count, strings, take
from hf_divbias.builders.sources import Source
from hf_divbias.errors import UserError

TEXTS = ("premise", "hypothesis")
LABELS = ("entailment", "neutral", "contradiction")
PARSE = "premise_binary_parse"
LONG_PREMISE = 80
CPU_MODEL = "google/bert_uncased_L-2_H-128_A-2"
CPU_PRESET = {
    "method": "irm",
    "model_name_or_path": CPU_MODEL,
    "max_length": 40,
    "sampling": "environments",
    "joint": {
        "per_device_train_batch_size": 256,
        "learning_rate": 3e-4,
        "lr_scheduler_type": "constant",
        "adam_epsilon": 1e-6,
        "max_grad_norm": 0.0,
        "max_steps": 800,
    },
}


def read_pairs(
    source: Source, data_root: Path | None, splits: Mapping[str, str], extra: Sequence[str] = ()
) -> tuple[dict[str, Rows], list[str]]:
    """Return a source's usable rows, and a note for each split that counts the rest.

    Args:
        splits: For each name to return, the source's name for that split.
        extra: Further text columns, kept where the source has them.
    """
    opened = source.load(data_root)
    pairs, notes = {}, []
    for name, split in splits.items():
        if split not in opened:
            raise UserError(f"{source.title} has no split {split!r}, only: {', '.join(opened)}.")
        pairs[name], note = keep_usable(_read(opened[split], extra), TEXTS, f"{source.title} {split}")
        notes.append(note)
    return pairs, notes


def _read(dataset: Dataset, extra: Sequence[str]) -> Rows:
    texts = [*TEXTS, *(name for name in extra if name in dataset.column_names)]
    columns = read_columns(dataset, texts, "label")
    labels = number_labels(columns["label"], range(len(LABELS)))
    return {**{name: strings([text or "" for text in columns[name]]) for name in texts}, "label": labels}


def keep_usable(rows: Rows, texts: Sequence[str], title: str) -> tuple[Rows, str]:
    """Return the rows with a label, all their texts and no long premise, and a sentence that counts the others."""
    faults = {
        "without a label": rows["label"] < 0,
        "with an empty text": np.any([[not text.strip() for text in rows[name]] for name in texts], axis=0),
    }
    if "premise" in texts:
        long = [len(text.split()) >= LONG_PREMISE for text in rows["premise"]]
        faults[f"with a premise of {LONG_PREMISE} words or more"] = np.array(long, dtype=bool)
    usable, counts = np.ones(count(rows), dtype=bool), []
    for fault, found in faults.items():
        counts.append(f"{np.sum(usable & found):,} {fault}")
        usable &= ~found
    return take(
        rows, usable
    ), f"{title}: {usable.sum():,} of {len(usable):,} rows are usable; left out {', '.join(counts)}."
