"""A run's heads, with their ids and provenance, and the base class of the kinds of head."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pkgutil import resolve_name

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from hf_divbias.features.affine import Affine
from hf_divbias.heads.kind import Candidate, FitData, Provenance
from hf_divbias.metrics.scores import Predictions
from hf_divbias.models.bank import Head
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.models.values import logit_blocks

KINDS = {
    "plain": "hf_divbias.heads.trained:Plain",
    "diverse": "hf_divbias.heads.trained:Diverse",
    "refit": "hf_divbias.heads.refit:Refit",
    "target": "hf_divbias.heads.target:Target",
    "words": "hf_divbias.heads.words:Words",
    "blind": "hf_divbias.heads.blind:Blind",
    "imitation": "hf_divbias.heads.imitation:Imitation",
    "adapted": "hf_divbias.heads.adapted:Adapted",
}


class HeadKind:
    """One way to make heads. A subclass is registered in `KINDS`.

    Attributes:
        description: Ends the sentence "This head was ...". It may name the details, in braces.
        prior: Its weight before any label is seen, which its heads share. The control has 1.
        switch: The setting that turns it on. With none, it is on unless `diversity_weight` is a number.
        replaces_control: Whether its head is taken with no label, and is what later labels correct.
    """

    description: str
    prior: float = 0.5
    switch: str | None = None
    replaces_control: bool = False

    def fit(self, pool: "Pool", data: FitData) -> dict[str, Candidate]:
        """Return new heads by id. Every process calls this, and the first one's heads are kept."""
        return {}

    def describe(self, provenance: Provenance) -> str:
        """Say how one of its heads was made."""
        return self.description.format(**provenance.details)

    def prior_of(self, provenance: Provenance) -> float:
        """Return `prior`, or more if fitting this head showed that the control leans on a spurious correlation."""
        return self.prior


def get_kind(name: str) -> HeadKind:
    """Return one of `KINDS`."""
    return resolve_name(KINDS[name])()


class Pool:
    """The control, the diverse heads, and the heads that were fitted later. A model without heads is a pool of one.

    Args:
        model: It holds the weights, and the provenance of the later heads.
        known: The provenance of the heads that training gave, in order. Further entries are passed over.
    """

    def __init__(self, model: PreTrainedModel, known: Mapping[str, Provenance]) -> None:
        self.model = model
        self.num_diverse: int = model.config.num_heads if isinstance(model, MultiHeadModel) else 0
        added = model.added_origins if isinstance(model, MultiHeadModel) else {}
        self._trained = dict(list(known.items())[: 1 + self.num_diverse])
        self.provenance = self._trained | {name: Provenance(**entry) for name, entry in added.items()}

    @property
    def ids(self) -> list[str]:
        """The heads, in the order of their logits."""
        return list(self.provenance)

    @property
    def base(self) -> str:
        """The head to take if there is no label: the control, unless the user asked for another."""
        asked_for = (
            name for name, own in self.provenance.items() if own.kind in KINDS and get_kind(own.kind).replaces_control
        )
        return next(asked_for, self.ids[0])

    def head(self, name: str) -> Head:
        """Return a copy of one head's layers."""
        return self.model.head(name)

    def logits(self, values: np.ndarray) -> Iterator[Tensor]:
        """Yield blocks of (rows, heads, classes)."""
        return logit_blocks(self.model, values)

    def logits_of(self, name: str, values: np.ndarray) -> Iterator[Tensor]:
        """Yield one head's, in blocks of (rows, classes)."""
        return (logits[:, self.ids.index(name)] for logits in self.logits(values))

    def logits_of_rows(self, name: str, values: np.ndarray) -> np.ndarray:
        """Return one head's logits for a few rows, (rows, classes)."""
        return Affine.of(self.head(name), self.model.config.negative_slope)(values)

    def answers_of(self, name: str, values: np.ndarray) -> np.ndarray:
        """Return one head's class for each of a few rows."""
        return self.logits_of_rows(name, values).argmax(1)

    def predict(self, values: np.ndarray) -> Predictions:
        """Return each head's class for each row."""
        return Predictions.from_logits(self.logits(values), self.num_diverse)

    def fit(self, data: FitData, wanted: Callable[[HeadKind], bool]) -> dict[str, dict[str, Candidate]]:
        """Return new heads, by kind and id, without adding them."""
        return {name: kind.fit(self, data) for name in KINDS if wanted(kind := get_kind(name))}

    def add(self, kind: str, candidates: Mapping[str, Candidate], fitted_on: str | None = None) -> None:
        """Take in heads of one kind."""
        seen = {"fitted_on": fitted_on} if fitted_on else {}
        entries = {name: {"kind": kind, **new.details, **seen} for name, new in candidates.items()}
        self._hold(self.model.added_origins | entries, {name: new.head for name, new in candidates.items()})

    def drop(self, fitted_on: str) -> None:
        """Remove the heads that saw the labels of this split."""
        added = self.model.added_origins.items()
        self._hold({name: entry for name, entry in added if entry.get("fitted_on") != fitted_on}, {})

    def set_classes(self, trained: Sequence[str], new: Sequence[str]) -> None:
        """Give every head outputs for these new classes, which it never answers. Heads that saw labels are dropped."""
        self.drop("selection")
        self.model._set_classes([*trained, *new], len(trained))
        self._hold(self.model.added_origins, {})

    def candidate_priors(self) -> dict[str, float]:
        """Return the weight, beside the control's 1, of each other head that saw no label. A kind's heads share it."""
        heads = {name: own for name, own in list(self.provenance.items())[1:] if not own.fitted_on}
        sizes = Counter(own.kind for own in heads.values())
        return {name: get_kind(own.kind).prior_of(own) / sizes[own.kind] for name, own in heads.items()}

    def _hold(self, entries: Mapping[str, dict], new: Mapping[str, Head]) -> None:
        self.model.set_added_heads({name: new.get(name) or self.head(name) for name in entries}, entries)
        self.provenance = self._trained | {name: Provenance(**own) for name, own in self.model.added_origins.items()}
