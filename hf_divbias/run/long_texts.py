"""Choose whether long texts keep their beginning or their end."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from datasets import Dataset

from hf_divbias import processes
from hf_divbias.data.languages import are_many
from hf_divbias.data.rows import Preprocessor, RawRows, row_keys, subset
from hf_divbias.data.task import LABELS, Task
from hf_divbias.data.truncation import KEPT_PART, CutRows
from hf_divbias.features.store import FeatureStore
from hf_divbias.heads.control import fit_logistic, ranks_in_class, rare_classes_first

_CHECKED_ROWS, _MOST_ROWS, _FEWEST_ROWS, _MOST_TOKENS, _MOST_CLASSES = 1000, 200, 40, 200 * 512, 10
_FOLDS, _STRENGTH = 5, 0.3
_LEAST_GAIN, _STANDARD_ERRORS = 0.05, 2


@dataclass(frozen=True)
class Side:
    """A tokenizer's `truncation_side`, and a sentence on how it was chosen."""

    name: str
    reason: str = ""


def choose_side(task: Task, preprocessor: Preprocessor, make_store: Callable[[], FeatureStore]) -> Side:
    """Return the tokenizer's own side, unless the other is clearly better. Every process must call this.

    The tokenizer is left on either side.

    Args:
        make_store: Gives the backbone's features. It is called only if many training rows are cut.
    """
    own = preprocessor.processor.truncation_side
    other = "left" if own == "right" else "right"
    for split in (split for split in ("train", "target") if split in task.splits):
        cut = CutRows.of(preprocessor.processor, task.splits[split], task.inputs, _CHECKED_ROWS)
        if not cut.count or not are_many(cut.count, cut.total):
            continue
        rows = subset(task.splits[split], cut.indices)
        rows = subset(rows, np.sort(np.unique(row_keys(rows, task.inputs), return_index=True)[1]))
        if _all_alike(rows, preprocessor, own) and not _all_alike(rows, preprocessor, other):
            return Side(other, f"The long texts of {split} all have the same {KEPT_PART[own]}.")
        if split == "train":
            return _cross_validated(rows, preprocessor, make_store, own, other)
    return Side(own)


def _all_alike(rows: Dataset, preprocessor: Preprocessor, side: str) -> bool:
    """Say whether some rows, once they are cut on this side, are all the same tokens."""
    preprocessor.processor.truncation_side = side
    ids = RawRows(rows, preprocessor).inputs(range(min(len(rows), _FEWEST_ROWS)))["input_ids"]
    return bool((ids == ids[0]).all())


def _cross_validated(
    rows: Dataset, preprocessor: Preprocessor, make_store: Callable[[], FeatureStore], own: str, other: str
) -> Side:
    labels = rows.with_format("arrow")[LABELS].to_numpy()
    indices = _sample(labels, preprocessor.processor.model_max_length)
    classes, labels = np.unique(labels[indices], return_inverse=True)
    if len(classes) < 2:
        return Side(own)
    store, sample = make_store(), subset(rows, indices)

    def correct(side: str) -> np.ndarray:
        preprocessor.processor.truncation_side = side
        features = store.features(RawRows(sample, preprocessor), f"the {KEPT_PART[side]} of long texts")
        return processes.on_main(lambda: _held_out_correct(features, labels))

    first = correct(own)
    reason = (
        f"On {len(labels)} training rows, cross-validation gave {first.mean():.0%} accuracy from the {KEPT_PART[own]}"
    )
    if first.mean() > 1 - _LEAST_GAIN:
        return Side(own, f"{reason}.")
    gains = (second := correct(other)) - first
    clear = gains.mean() >= max(_LEAST_GAIN, _STANDARD_ERRORS * gains.std(ddof=1) / len(gains) ** 0.5)
    return Side(other if clear else own, f"{reason}, and {second.mean():.0%} from the {KEPT_PART[other]}.")


def _sample(labels: np.ndarray, tokens: int) -> np.ndarray:
    """Return a class-balanced sample of the commonest classes. It is smaller if each row has many tokens."""
    counts = np.bincount(labels)
    commonest = np.argsort(-counts, kind="stable")[:_MOST_CLASSES]
    usable = np.flatnonzero(np.isin(labels, commonest[counts[commonest] > 1]))
    most = min(_MOST_ROWS, max(_FEWEST_ROWS, _MOST_TOKENS // tokens))
    return usable[rare_classes_first(labels[usable])[:most]]


def _held_out_correct(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return 1 for each row that a logistic regression on the other folds gets right, and else 0, (rows,)."""
    folds, correct = ranks_in_class(labels) % _FOLDS, np.zeros(len(labels))
    for fold in np.unique(folds):
        held = folds == fold
        head = fit_logistic(features[~held], labels[~held], labels.max() + 1, _STRENGTH)
        correct[held] = head(features[held]).argmax(1) == labels[held]
    return correct
