"""The base classes of cues."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from PIL import Image

from hf_divbias.auditing.correlations import phi_coefficient
from hf_divbias.auditing.sample import Row, Sample

_QUANTILES = np.linspace(0, 1, 41)[1:-1]


@dataclass(frozen=True, eq=False, kw_only=True)
class Cue(ABC):
    """A property that a row has or lacks, and the class that it may be correlated with.

    Attributes:
        kind: Its name in `audit.json`.
        checked: Its name in a list of what was checked.
        forms: The forms of rows that can have it: `text`, `pair` and `image`.
        most: How many of this kind may be tried on the model.
        pairs: On how many rows one is tried, if the budget allows.
        hidable: Whether it can be hidden from a classifier that reads the rest of the row.
        hides_much: Whether hiding it takes so much from the rows that other cues are judged with it in view.
        needs_donor: Whether it is put into a row by copying from another.
        repair: How a head is made blind to it. `removal`: it is taken out of the rows, which keep their class.
            `penalty`: only by the directions in which it moves the features. `weights`: no edit changes it alone, so
            rows with and without it are weighted alike.
    """

    kind: ClassVar[str]
    checked: ClassVar[str]
    forms: ClassVar[tuple[str, ...]]
    most: ClassVar[int] = 2
    pairs: ClassVar[int] = 48
    hidable: ClassVar[bool] = True
    hides_much: ClassVar[bool] = False
    needs_donor: ClassVar[bool] = True
    repair: ClassVar[Literal["removal", "penalty", "weights"]] = "removal"

    label: int = 0
    column: int | None = None

    @classmethod
    def applies_to(cls, train: Sample) -> bool:
        """Say whether it can be looked for in these rows."""
        return train.form in cls.forms

    @classmethod
    def restore(cls, values: Mapping[str, Any], train: Sample, device: torch.device | None) -> Self:
        """Undo `stored`. `train` holds the labelled rows that it is to be found in."""
        return cls(**{name: _from_json(value) for name, value in values.items()})

    def stored(self) -> dict[str, Any]:
        """Return its fields as JSON values."""
        return {found.name: _to_json(getattr(self, found.name)) for found in fields(self)}

    @classmethod
    @abstractmethod
    def propose(cls, train: Sample, labels: np.ndarray) -> tuple[Sequence[Self], int]:
        """Return the cues most correlated with a class, and the number of cues that were tested."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The description that users see."""

    @abstractmethod
    def present(self, sample: Sample) -> np.ndarray:
        """Return a mask of the rows that have it."""

    @abstractmethod
    def contrast(self, row: Row, has: bool, donor: Row, rng: np.random.Generator) -> tuple[Row, Row]:
        """Return the row without the cue, and with it. `donor` lacks the cue if the row `has` it, and else has it."""

    def to_remove(self, sample: Sample) -> np.ndarray:
        """Return a mask of the rows that a repair edits, so that all rows are alike in it."""
        return self.present(sample)

    def removed(self, row: Row, rng: np.random.Generator) -> Row:
        """Return one of those rows, edited."""
        return self.contrast(row, True, row, rng)[0]

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Return where it stands in a text."""
        return []

    def highlight(self, image: Image.Image) -> Image.Image:
        """Return an image that has it, changed so as to show where."""
        return image

    def hide_tokens(self, tokens: list[str]) -> list[str]:
        """Return a text's tokens, changed so that they do not reveal whether it had the cue."""
        return tokens

    def hide_pixels(self, image: Image.Image) -> Image.Image:
        """Return an image, changed so that it does not reveal the cue. The caller crops it and makes it grey."""
        return image


@dataclass(frozen=True, eq=False, kw_only=True)
class Measured(Cue):
    """A quantity that lies above, or else below, a threshold.

    Attributes:
        two_sided: Whether low values are a cue of their own.
        low, high: The medians on the two sides of the threshold.
    """

    two_sided: ClassVar[bool] = True

    above: bool = True
    threshold: float = 0.0
    low: float = 0.0
    high: float = 0.0

    @classmethod
    def variants(cls, train: Sample) -> Sequence[Self]:
        """Return one cue for each quantity to measure."""
        return [cls()]

    @abstractmethod
    def measure(self, sample: Sample) -> np.ndarray:
        """Return each row's quantity."""

    @abstractmethod
    def extremes(self, row: Row, is_high: bool, donor: Row, rng: np.random.Generator) -> tuple[Row, Row]:
        """Return the row with a low quantity, and with a high one."""

    @classmethod
    def propose(cls, train: Sample, labels: np.ndarray) -> tuple[Sequence[Self], int]:
        classes, variants = np.unique(labels), cls.variants(train)
        sides = (True, False) if cls.two_sided and len(classes) > 2 else (True,)  # Of two classes, one has each side.
        found = [fit for one in variants for above in sides for fit in replace(one, above=above)._fits(train, labels)]
        best = {cue.label: cue for _, cue in sorted(found, key=lambda fit: fit[0])}
        return list(best.values()), len(variants) * len(sides) * len(classes) * len(_QUANTILES)

    def present(self, sample: Sample) -> np.ndarray:
        return (self.measure(sample) > self.threshold) == self.above

    def contrast(self, row: Row, has: bool, donor: Row, rng: np.random.Generator) -> tuple[Row, Row]:
        low, high = self.extremes(row, has == self.above, donor, rng)
        return (low, high) if self.above else (high, low)

    def to_remove(self, sample: Sample) -> np.ndarray:
        return self.measure(sample) > self.threshold  # A low one cannot always be raised, as with size.

    def removed(self, row: Row, rng: np.random.Generator) -> Row:
        return self.extremes(row, True, row, rng)[0]

    def _fits(self, train: Sample, labels: np.ndarray) -> list[tuple[float, Self]]:
        """Return, for each class, the highest correlation that a threshold gives, and the cue with that threshold."""
        values, sizes = self.measure(train), np.bincount(labels)
        cuts = [cut for cut in np.unique(np.quantile(values, _QUANTILES, method="lower")) if cut < values.max()]
        if not cuts:
            return []
        both = np.array([np.bincount(labels[(values > cut) == self.above], minlength=len(sizes)) for cut in cuts])
        correlations = phi_coefficient(both, both.sum(1, keepdims=True), sizes, len(labels))
        sides = [{"low": np.median(values[values <= cut]), "high": np.median(values[values > cut])} for cut in cuts]
        return [
            (correlations[best, label], replace(self, label=label, threshold=cuts[best], **sides[best]))
            for label, best in enumerate(correlations.argmax(0))
            if correlations[best, label] > 0
        ]


def _to_json(value: object) -> object:
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.str, "shape": [*value.shape], "data": base64.b64encode(value.tobytes()).decode()}
    return value.item() if isinstance(value, np.generic) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return np.frombuffer(base64.b64decode(value["data"]), value["dtype"]).reshape(value["shape"])
    return value
