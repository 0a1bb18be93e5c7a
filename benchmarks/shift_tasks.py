"""Ten natural distribution shifts, each as the splits `train`, `target` and `test`.

`target` keeps its labels, to answer questions from: `Run` never reads them. `test` is the same for every seed, so no
seed's target holds a row of any seed's test.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from datasets import Dataset, DatasetDict, concatenate_datasets, load_dataset

SET_ASIDE = ("stormfront", "cad_snli", "voc")
"""Nothing was scored on these tasks until the defaults were fixed."""

_COLUMNS = ("image", "text", "text_pair", "label")
_TEST_SEED = 0
# The most training rows, and the most target and test rows. Rows that cost more to encode are fewer.
_SHORT_TEXTS, _LONG_TEXTS, _IMAGES = (2000, 1000), (800, 500), (400, 400)
_SIZES = dict.fromkeys(["hatecheck", "stormfront"], _SHORT_TEXTS) | dict.fromkeys(
    ["bar", "office", "sketch", "voc"], _IMAGES
)


@dataclass(frozen=True)
class Shift:
    """All rows of a task.

    Attributes:
        test: The data set's own shifted test rows. If it has none, they are cut from `shifted`.
    """

    source: Dataset
    shifted: Dataset
    test: Dataset | None = None


def _open(root: Path, folder: str) -> DatasetDict:
    return load_dataset(str(root / folder))


def _where(rows: Dataset, column: str, *values: str) -> Dataset:
    return rows.select(np.flatnonzero(np.isin(rows[column][:], values)))


def _train_to_test(folder: str, root: Path) -> Shift:
    splits = _open(root, folder)
    return Shift(splits["train"], splits["test"])


def _with_own_target(folder: str, root: Path) -> Shift:
    splits = _open(root, folder)
    return Shift(splits["train"], splits["target"], splits["test"])


def _between_domains(folder: str, sources: tuple[str, ...], shifted: str, root: Path) -> Shift:
    rows = _open(root, folder)["train"]
    return Shift(_where(rows, "domain", *sources), _where(rows, "domain", shifted))


def _stormfront(root: Path) -> Shift:
    forum = _open(root, "stormfront")
    return Shift(_open(root, "davidson")["train"], forum["train"], forum["test"])


def _revised(root: Path) -> Shift:
    """Leave out the revisions of training reviews: each is nearly a training row with the opposite label."""
    splits = _open(root, "cad_sentiment")
    unseen = concatenate_datasets([splits["validation"], splits["test"]])
    return Shift(_where(splits["train"], "variant", "original"), _where(unseen, "variant", "revised"))


TASKS: dict[str, Callable[[Path], Shift]] = {
    "hatecheck": partial(_train_to_test, "davidson"),
    "stormfront": _stormfront,
    "revised": _revised,
    "fever": partial(_with_own_target, "fever_symmetric"),
    "paws": partial(_with_own_target, "mrpc_paws"),
    "cad_snli": partial(_with_own_target, "cad_snli"),
    "bar": partial(_train_to_test, "bar"),
    "office": partial(_between_domains, "office31", ("dslr", "webcam"), "amazon"),
    "sketch": partial(_between_domains, "pacs", ("photo",), "sketch"),
    "voc": partial(_between_domains, "vlcs", ("Caltech101",), "VOC2007"),
}


def load_task(name: str, root: Path, seed: int = 0) -> DatasetDict:
    """Return one of `TASKS`, read from the data folder `root`. The seed draws every split but `test`."""
    shift, rng = TASKS[name](root), np.random.default_rng(seed)
    most_train, most_shifted = _SIZES.get(name, _LONG_TEXTS)
    shifted, test = _without_test(shift, most_shifted)
    splits = {
        "train": shift.source.select(rng.permutation(len(shift.source))[:most_train]),
        "target": shifted.select(rng.permutation(len(shifted))[:most_shifted]),
        "test": test,
    }
    columns = [column for column in _COLUMNS if column in test.column_names]
    return DatasetDict({split: rows.select_columns(columns) for split, rows in splits.items()})


def _without_test(shift: Shift, most: int) -> tuple[Dataset, Dataset]:
    """Return the shifted rows that a target may be drawn from, and the test rows."""
    rng = np.random.default_rng(_TEST_SEED)
    if shift.test is not None:
        return shift.shifted, shift.test.select(rng.permutation(len(shift.test))[:most])
    order = rng.permutation(len(shift.shifted))
    size = min(most, len(order) // 2)
    return shift.shifted.select(order[size:]), shift.shifted.select(order[:size])
