"""Natural distribution shifts, each as the splits `train`, `target`, `test` and `test_source`.

`target` keeps its labels, to answer questions from: `Run` never reads them. `test` is the same for every seed, so no
seed's target holds a row of any seed's test. `test_source` holds rows like the training ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import ClassLabel, Dataset, DatasetDict, concatenate_datasets, load_dataset

SET_ASIDE = ("stormfront", "cad_snli", "voc", "games", "french")
"""No setting was chosen on these tasks."""

_COLUMNS = ("image", "text", "text_pair", "label")
_TEST_SEED = 0
# The most training rows, target or test rows, and held-out source rows. Rows that cost more to encode are fewer.
_SHORT_TEXTS, _LONG_TEXTS, _ARTICLES, _IMAGES = (2000, 1000, 1000), (800, 500, 300), (400, 250, 150), (400, 400, 150)
_SIZES = dict.fromkeys(["hatecheck", "stormfront"], _SHORT_TEXTS) | {"outlets": _ARTICLES}
_SIZES |= dict.fromkeys(["bar", "office", "sketch", "voc"], _IMAGES)
_HELD_OUT = 5  # Where the source has no rows to spare, one in so many of each class is held out.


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


def _outlets(root: Path) -> Shift:
    files = {split: f"{split}.parquet" for split in ("train", "target", "test")}
    return Shift(*load_dataset(str(root / "outlets"), data_files=files).values())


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


def _bot(folder: str, root: Path) -> Shift:
    """Go from the rows that the bot's builders wrote to its users' rows, without those that fit no intent."""
    splits = _open(root, folder)
    names = splits["train"].features["label"].names
    kept = ClassLabel(names=[names[index] for index in sorted(set(splits["train"]["label"][:]))])

    def known(rows: Dataset) -> Dataset:
        pairs = [(text, names[label]) for text, label in zip(rows["text"][:], rows["label"][:], strict=True)]
        rows = Dataset.from_list([{"text": text, "label": label} for text, label in pairs if label in kept.names])
        return rows.cast_column("label", kept)

    return Shift(known(splits["train"]), known(splits["test"]))


def _from_english(language: str, root: Path) -> Shift:
    train, test = map(_open(root, "tweets_languages").get, ("train", "test"))
    return Shift(
        *(_where(rows, "language", own) for rows, own in ((train, "english"), (train, language), (test, language)))
    )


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
    "mattress": partial(_bot, "bot_mattress"),
    "games": partial(_bot, "bot_games"),
    **{language: partial(_from_english, language) for language in ("german", "arabic", "french")},
    "outlets": _outlets,
}
FIRST_TEN = tuple(TASKS)[:10]


def load_task(name: str, root: Path, seed: int = 0) -> DatasetDict:
    """Return one of `TASKS`, read from the data folder `root`. The seed draws every split but `test`."""
    shift, rng = TASKS[name](root), np.random.default_rng(seed)
    most_train, most_shifted, most_source = _SIZES.get(name, _LONG_TEXTS)
    shifted, test = _without_test(shift, most_shifted)
    order = rng.permutation(len(shift.source))
    train, source = np.split(order, [most_train]) if len(order) > most_train else _hold_out(shift.source, order)
    splits = {
        "train": shift.source.select(train),
        "target": shifted.select(rng.permutation(len(shifted))[:most_shifted]),
        "test": test,
        "test_source": shift.source.select(source[:most_source]),
    }
    columns = [column for column in _COLUMNS if column in test.column_names]
    return DatasetDict({split: rows.select_columns(columns) for split, rows in splits.items()})


def _hold_out(rows: Dataset, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split these indices so that the first part keeps every class."""
    labels = pd.Series(np.array(rows["label"][:])[order])
    held = (labels.groupby(labels).cumcount() % _HELD_OUT == _HELD_OUT - 1).to_numpy()
    return order[~held], order[held]


def _without_test(shift: Shift, most: int) -> tuple[Dataset, Dataset]:
    """Return the shifted rows that a target may be drawn from, and the test rows."""
    rng = np.random.default_rng(_TEST_SEED)
    if shift.test is not None:
        return shift.shifted, shift.test.select(rng.permutation(len(shift.test))[:most])
    order = rng.permutation(len(shift.shifted))
    size = min(most, len(order) // 2)
    return shift.shifted.select(order[size:]), shift.shifted.select(order[:size])
