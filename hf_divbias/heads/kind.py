"""What candidate heads are fitted on, and what is recorded of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hf_divbias.auditing.sample import Sample
from hf_divbias.disk import Record
from hf_divbias.heads.linear import Moments
from hf_divbias.models.bank import Head

Texts = Mapping[str, Sequence[str]]
Columns = Mapping[str, Sequence[Any]]


class Provenance(Record):
    """How a head was made. `fitted_on` names the selection split whose labels it saw."""

    kind: str
    fitted_on: str | None = None

    @property
    def details(self) -> dict[str, Any]:
        """The entries that only its kind has."""
        return self.model_extra or {}


@dataclass(frozen=True)
class Candidate:
    """A freshly fitted head, with JSON values for its provenance."""

    head: Head
    details: Mapping[str, object]


@dataclass(frozen=True)
class LabelledRows:
    """Features, (rows, features), with a class index for each row, and a group's code if there are groups.

    `ages` counts for each row the targets that came after its own. Without it, all rows are of the current target.
    """

    features: np.ndarray
    labels: np.ndarray
    classes: int
    groups: np.ndarray | None = None
    ages: np.ndarray | None = None

    @property
    def current(self) -> "LabelledRows":
        """Those of the current target."""
        own = slice(None) if self.ages is None else self.ages == 0
        groups = None if self.groups is None else self.groups[own]
        return LabelledRows(self.features[own], self.labels[own], self.classes, groups)

    @cached_property
    def moments(self) -> Moments:
        """Their class means and covariance."""
        return Moments.of(self.features, self.labels, self.classes)


@dataclass(frozen=True)
class Schedule:
    """How the diverse heads were trained. `head_sets` has the indices of each set of heads that were pushed apart."""

    head_sets: Sequence[range]
    strata: np.ndarray
    steps: int
    learning_rate: float
    seed: int
    quiet: bool


@dataclass(frozen=True)
class NamedCue:
    """What the user wants ignored: words, a column's code for each training row, and the cues that an audit defined."""

    words: Sequence[str] = ()
    marks: np.ndarray | None = None
    definitions: Sequence[Mapping[str, Any]] = ()


@dataclass(frozen=True)
class FitData:
    """What heads are fitted on.

    Attributes:
        target: The features of the unlabelled rows, (rows, features).
        schedule: None unless diverse heads were trained.
        texts: Returns the training texts at some indices, by column. None unless the rows are raw text.
        encode: Returns the features of such texts, or of images as `datasets` stores them.
        sample: Returns the training rows at some indices, with their labels. None unless they are raw text or images.
    """

    train: LabelledRows
    target: np.ndarray | None = None
    schedule: Schedule | None = None
    texts: Callable[[np.ndarray], Texts] | None = None
    encode: Callable[[Columns], np.ndarray] | None = None
    cue: NamedCue = NamedCue()
    sample: Callable[[np.ndarray], Sample] | None = None
