"""Divide labelled images class by class."""

from dataclasses import dataclass, field

import numpy as np
from datasets import Dataset

from hf_divbias.errors import UserError


@dataclass
class ShiftedOptions:
    """The option of data sets whose selection rows come out of their test images."""

    selection_per_class: int = field(
        default=10, metadata={"help": "Test images of each class that go into selection_shifted."}
    )

    def __post_init__(self) -> None:
        if self.selection_per_class < 1:
            raise UserError(f"selection_per_class is {self.selection_per_class}, but must be 1 or more.")


def shifted_splits(test: Dataset, options: ShiftedOptions, seed: int) -> dict[str, Dataset]:
    """Return `test`, and its images once more, divided into `selection_shifted` and `test_shifted`."""
    labels, rng = np.array(test["label"][:]), np.random.default_rng(seed)
    rarest = np.unique(labels, return_counts=True)[1].min()
    if options.selection_per_class >= rarest:
        raise UserError(f"selection_per_class must be {rarest - 1} or less: the rarest class has {rarest} test images.")
    chosen = np.zeros(len(test), dtype=bool)
    for label in np.unique(labels):
        chosen[rng.choice(np.flatnonzero(labels == label), options.selection_per_class, replace=False)] = True
    return {"test": test, "selection_shifted": part(test, chosen), "test_shifted": part(test, ~chosen)}


def part(rows: Dataset, mask: np.ndarray) -> Dataset:
    """Return the rows where `mask` is true, and write nothing beside the source."""
    return rows.select(np.flatnonzero(mask), keep_in_memory=True)
