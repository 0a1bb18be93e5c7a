"""The rows from which months_nightly.py draws its months, as features of a frozen backbone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from datasets import Dataset, concatenate_datasets, load_dataset
from runs import RESNET, opened
from shift_draws import QUIET

from hf_divbias import Run
from hf_divbias.data.rows import row_keys, stored_rows

DEVELOPMENT = ("intents", "sentiment", "signed_sentiment", "pacs")
"""The check's statistics and limits were chosen on these tasks, and on no others."""

_SIGNATURES = ("Sent from my phone.", "Posted on the web.")
_MOST_SOURCE, _MOST_FOREIGN = 2400, 400


@dataclass(frozen=True)
class Features:
    """A task's rows.

    Attributes:
        source: (versions, rows, features). In a signed task each row has two versions, one with each signature.
        foreign: Rows of the same classes from another source, (rows, features). There may be none.
    """

    source: np.ndarray
    labels: np.ndarray
    foreign: np.ndarray
    foreign_labels: np.ndarray


Rows = tuple[list[Dataset], Dataset | None]  # The versions of the source, and the foreign rows.


def _all(root: Path, folder: str) -> Dataset:
    return concatenate_datasets(list(load_dataset(str(root / folder)).values()))


def _some(rows: Dataset, column: str, values: object, most: int = 10_000) -> Dataset:
    indices = np.flatnonzero(np.isin(rows[column][:], values))
    return rows.select(np.random.default_rng(0).permutation(indices)[:most])


def _intents(first: int, count: int, root: Path) -> Rows:
    return [_some(_all(root, "banking77"), "label", np.random.default_rng(0).permutation(77)[first:][:count])], None


def _sentiment(root: Path) -> Rows:
    rows = _all(root, "tweets_languages")
    return [_some(rows, "language", "english", _MOST_SOURCE)], _some(rows, "language", "german", _MOST_FOREIGN)


def _hate(root: Path) -> Rows:
    splits = load_dataset(str(root / "davidson"))
    tweets = concatenate_datasets([_some(splits["train"], "label", label, 900) for label in (0, 1)])
    return [tweets], _some(splits["test"], "label", [0, 1], _MOST_FOREIGN)


def _signed(task: Callable[[Path], Rows], classes: tuple[int, int], root: Path) -> Rows:
    rows = _some(task(root)[0][0], "label", classes)
    texts = [[f"{text} {signature}" for text in rows["text"][:]] for signature in _SIGNATURES]
    return [Dataset.from_dict({"text": own, "label": rows["label"][:]}) for own in texts], None


def _domains(folder: str, source: list[str], foreign: str, root: Path) -> Rows:
    rows = _all(root, folder)
    return [_some(rows, "domain", source, 1800)], _some(rows, "domain", foreign, _MOST_FOREIGN // 2)


TASKS: dict[str, Callable[[Path], Rows]] = {
    "intents": partial(_intents, 0, 13),
    "sentiment": _sentiment,
    "signed_sentiment": partial(_signed, _sentiment, (0, 2)),
    "pacs": partial(_domains, "pacs", ["photo", "art_painting"], "cartoon"),
    "more_intents": partial(_intents, 13, 21),
    "hate": _hate,
    "signed_hate": partial(_signed, _hate, (0, 1)),
    "office": partial(_domains, "office31", ["amazon"], "webcam"),
}


def features_of(task: str, root: Path, folder: Path) -> Features:
    """Extract the features with a run's backbone, unless they lie in the folder: the default for texts, ResNet-18."""
    path = folder / f"{task}.npz"
    if not path.exists():
        versions, foreign = TASKS[task](root)
        column = "image" if "image" in versions[0].column_names else "text"
        if not (folder / column / "results.json").exists():
            few = Dataset.from_dict({column: versions[0][:20][column], "label": [0, 1] * 10})
            settings = QUIET | (RESNET if column == "image" else {})
            Run.train(train=few, output_dir=folder / column, resume_from_checkpoint=True, **settings)
        run = opened(folder / column)

        def extracted(rows: Dataset) -> np.ndarray:
            return run.features(row_keys(rows, [column]), partial(stored_rows, rows, [column]), task)

        distinct = np.sort(np.unique(row_keys(versions[0], [column]), return_index=True)[1])
        source = np.stack([extracted(rows)[distinct] for rows in versions])
        labels = np.unique(versions[0]["label"][:], return_inverse=True)[1][distinct]
        others = (extracted(foreign), np.array(foreign["label"][:])) if foreign else (source[0, :0], labels[:0])
        np.savez(path, source=source, labels=labels, foreign=others[0], foreign_labels=others[1])
    return Features(**np.load(path))
