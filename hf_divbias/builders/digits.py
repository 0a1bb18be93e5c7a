"""The demo: handwritten digits beside a mark that gives their label away. It needs no download."""

from dataclasses import dataclass

import numpy as np
from datasets import Dataset, DatasetDict
from sklearn.datasets import load_digits

from hf_divbias.builders.base import Builder, Built, Context
from hf_divbias.builders.pictures import independent_bits, picture_rows
from hf_divbias.builders.sources import DIGITS
from hf_divbias.coercion import setting
from hf_divbias.errors import UserError

MARKS = ("horizontal", "vertical")

# Each split's share of the source's images, which no two splits have in common.
_SHARES = {"train": 0.5, "validation": 0.05, "selection": 0.15, "target": 0.05, "test": 0.25}


@dataclass
class DigitsOptions:
    """The options of `digits`."""

    digits: list[int] = setting([3, 8], "The two digits to tell apart.")

    def __post_init__(self) -> None:
        if len(self.digits) != 2 or len(set(self.digits) & set(range(10))) != 2:
            raise UserError(f"digits is {self.digits}, but must be two different digits, such as [3, 8].")


def build(options: DigitsOptions, context: Context) -> Built:
    """Put a bar beside each digit: by its label in `train` and `validation`, and at random elsewhere."""
    rng, source = np.random.default_rng(context.seed), load_digits()
    cuts = np.cumsum(list(_SHARES.values()))[:-1]
    pools = [rng.permutation(source.images[source.target == digit]) for digit in options.digits]
    parts = zip(*(np.split(pool, (cuts * len(pool)).astype(int)) for pool in pools), strict=True)
    names = [str(digit) for digit in options.digits]
    splits = {name: _split(name, pair, names, rng) for name, pair in zip(_SHARES, parts, strict=True)}
    return Built(DatasetDict(splits))


def _split(name: str, pair: tuple[np.ndarray, ...], names: list[str], rng: np.random.Generator) -> Dataset:
    labels = np.repeat([0, 1], [len(images) for images in pair])
    digits = (np.concatenate(pair) * 255 / 16).round().astype(np.uint8)
    if name == "test":  # Each digit with either mark, so that the mark alone scores exactly a half.
        marks, labels, digits = np.repeat([0, 1], len(labels)), np.tile(labels, 2), np.tile(digits, (2, 1, 1))
    else:
        marks = labels if name in ("train", "validation") else independent_bits(labels, rng)
    bar = np.zeros((8, 8), dtype=np.uint8)
    bar[3:5] = 255
    order = rng.permutation(len(labels))
    pictures = np.concatenate([digits, np.stack([bar, bar.T])[marks]], axis=2)[order]
    shown = np.full_like(labels, -1) if name == "target" else labels[order]
    return picture_rows(pictures, {"label": (shown, names), "group": (marks[order], MARKS)})


BUILDER = Builder(
    name="digits",
    description=(
        "Two handwritten digits of 8 × 8 pixels, each beside a horizontal or vertical bar. In `train` and `validation` "
        "the bar gives the label away; elsewhere it tells nothing. The column `group` names the bar."
    ),
    task="image-classification",
    options=DigitsOptions,
    build=build,
    sources=(DIGITS,),
    preset={"model_name_or_path": "none"},
)
