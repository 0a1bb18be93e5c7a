"""What a built-in data set is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from datasets import DatasetDict

from hf_divbias.builders.sources import Source
from hf_divbias.coercion import require_range, require_ranges


@dataclass
class Options:
    """The base of a data set's options. Each of several training environments needs a row of every size."""

    def __post_init__(self) -> None:
        require_ranges(self)
        for name in ("size", "validation_size"):
            if getattr(self, name, None) is not None:
                require_range(name, getattr(self, name), len(getattr(self, "strengths", "1")))


@dataclass(frozen=True)
class BiasModel:
    """A model that sees only the shortcut, and how its folds are trained. None stands for the usual value.

    Attributes:
        bias: `hypothesis` or `overlap`.
        name: For `hypothesis`, `ngrams` or a model to fine-tune. For `overlap`, the frozen encoder.
    """

    bias: str
    name: str
    num_labels: int
    folds: int = 4
    seed: int = 0
    epochs: int | None = None
    batch_size: int = 512
    learning_rate: float | None = None


BiasScorer = Callable[[BiasModel, Mapping[str, Mapping[str, np.ndarray]]], Mapping[str, np.ndarray]]
"""Takes the columns of `train` and other splits, and gives each split's probabilities, (rows, classes)."""


@dataclass(frozen=True)
class Context:
    """What a builder is given besides its options. Builders do not train, so `score_bias` is handed to them."""

    data_root: Path | None = None
    seed: int = 42
    score_bias: BiasScorer | None = None


@dataclass(frozen=True)
class Built:
    """A built data set.

    Attributes:
        splits: The rows, under the split names that `train` reads.
        facts: For each split, figures measured on it, such as `{"p": 0.7}`. The card shows them as a table.
        notes: Sentences for the log and the card, such as how many source rows were left out, and why.
    """

    splits: DatasetDict
    facts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Builder:
    """A built-in data set.

    Attributes:
        description: A paragraph for the card.
        task: `image-classification` or `text-classification`.
        options: A dataclass whose fields are each a `setting`. They are the keys of
            `--dataset_options` and the flags of the data set's script.
        build: Takes an instance of `options` and a `Context`.
        preset: The model that suits the data, and plain settings of its training; never a method's own. Those
            under the key `joint` hold only where the whole model is trained.
    """

    name: str
    description: str
    task: str
    options: type
    build: Callable[[Any, Context], Built]
    sources: tuple[Source, ...] = ()
    preset: Mapping[str, Any] = field(default_factory=dict)
