"""Tasks with a natural shortcut and a rare class: a style, a genre or a language that goes with the label.

About 15% of the training rows are of the rare class, and 1 to 2% are of that class in the common class's style.
The settings of inferred environments were chosen on `DEVELOPMENT`, and not on `TESTS`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from datasets import ClassLabel, Dataset, DatasetDict, concatenate_datasets, load_dataset
from runs import RESNET, SENTENCES

TEST_ROWS = 100  # Of each group, at most.


@cache
def _rows(folder: str, style: str | None, root: Path) -> Dataset:
    """Return the inputs of a data set, with the columns `label` and `style` as words."""
    splits = load_dataset(str(root / folder))
    rows = concatenate_datasets([splits["train"]] + ([splits["test"]] if style and "test" in splits else []))

    def words(column: str) -> list[str]:
        feature, values = rows.features[column], rows[column][:]
        return feature.int2str(values) if isinstance(feature, ClassLabel) else values

    inputs = rows.select_columns("image" if "image" in rows.column_names else "text")
    inputs = inputs.add_column("label", [label.lower() for label in words("label")])
    return inputs.add_column("style", words(style) if style else [folder] * len(rows))


def _both(first: Callable[[Path], Dataset], second: Callable[[Path], Dataset], root: Path) -> Dataset:
    return concatenate_datasets([first(root), second(root)])


_PACS, _VLCS = partial(_rows, "pacs", "domain"), partial(_rows, "vlcs", "domain")
_TWEETS = partial(_rows, "tweets_languages", "language")
_OPINIONS = partial(_both, _TWEETS, partial(_rows, "cad_sentiment", None))


@dataclass(frozen=True)
class Task:
    """Two classes, each with the styles that it usually has.

    Attributes:
        sizes: The training rows of the common class in its own styles and in the other's, then those of the rare class.
    """

    source: Callable[[Path], Dataset]
    backbone: dict[str, Any]
    common: tuple[str, ...]
    rare: tuple[str, ...]
    sizes: tuple[int, int, int, int]

    def pools(self, root: Path) -> tuple[Dataset, list[np.ndarray]]:
        """Return the rows, and the indices that each group is drawn from. Few, so that features are computed once."""
        rows, rng = self.source(root), np.random.default_rng(0)
        labels, styles = np.array(rows["label"][:]), np.array(rows["style"][:])
        pairs = (self.common, self.common), (self.common, self.rare), (self.rare, self.rare), (self.rare, self.common)
        members = [np.flatnonzero((labels == own[0]) & np.isin(styles, other[1:])) for own, other in pairs]
        return rows, [rng.permutation(own)[: size + TEST_ROWS] for own, size in zip(members, self.sizes, strict=True)]

    def splits(self, root: Path, seed: int, told: bool) -> DatasetDict:
        """Return `train` and `test`, whose `group` says if the shortcut holds. `train` has it only if `told`."""
        (rows, pools), rng, found = self.pools(root), np.random.default_rng(seed), DatasetDict()
        drawn = [np.split(rng.permutation(pool), [size]) for pool, size in zip(pools, self.sizes, strict=True)]
        for name, parts in zip(("train", "test"), zip(*drawn, strict=True), strict=True):
            found[name] = rows.remove_columns("style").select(np.concatenate(parts))
            if told or name == "test":
                groups = np.repeat(["holds", "fails"] * 2, [len(part) for part in parts])
                found[name] = found[name].add_column("group", groups.tolist())
        return found


DEVELOPMENT = {
    "elephants": Task(_PACS, RESNET, ("elephant", "sketch"), ("giraffe", "cartoon"), (600, 35, 100, 10)),
    "giraffes": Task(_PACS, RESNET, ("giraffe", "photo", "art_painting"), ("elephant", "cartoon"), (380, 22, 64, 7)),
    "cars": Task(_VLCS, RESNET, ("car", "VOC2007"), ("bird", "Caltech101"), (600, 35, 100, 10)),
    "genre": Task(_OPINIONS, SENTENCES, ("positive", "cad_sentiment"), ("negative", "english"), (1200, 70, 200, 20)),
}
TESTS = {
    "photo": Task(_PACS, RESNET, ("person", "photo"), ("dog", "art_painting"), (300, 20, 52, 6)),
    "sketch": Task(_PACS, RESNET, ("horse", "sketch"), ("dog", "photo", "art_painting"), (680, 40, 110, 9)),
    "language": Task(_TWEETS, SENTENCES, ("positive", "english"), ("negative", "french"), (700, 40, 120, 12)),
}
