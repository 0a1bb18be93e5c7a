"""A run's heads, with their ids and provenance."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pkgutil import resolve_name

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_divbias.heads.kind import Candidate, FitData, HeadKind, Provenance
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
    "labels": "hf_divbias.heads.labelled:LabelsAlone",
    "blend": "hf_divbias.heads.labelled:Blend",
    "adapted": "hf_divbias.heads.adapted:Adapted",
    "average": "hf_divbias.heads.average:Average",
}

_DOUBT = 4.0  # The factor on the prior of a head that speaks against the control.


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

    def doubts_control(self, name: str) -> bool:
        """Say whether this head speaks against the control before any label is seen."""
        return get_kind(self.provenance[name].kind).doubts_control(self.provenance[name])

    def prior(self, ids: Sequence[str]) -> Tensor:
        """Return these heads' weights before any label is seen, (heads,). A crowd of one kind counts as one head."""
        families = [get_kind(kind).family or kind for kind in (self.provenance[name].kind for name in ids)]
        sizes = Counter(families)
        weights = torch.tensor([get_kind(family).prior / sizes[family] for family in families])
        weights *= torch.tensor([_DOUBT if self.doubts_control(name) else 1.0 for name in ids])
        return weights / weights.sum()

    def _hold(self, entries: Mapping[str, dict], new: Mapping[str, Head]) -> None:
        self.model.set_added_heads({name: new.get(name) or self.head(name) for name in entries}, entries)
        self.provenance = self._trained | {name: Provenance(**own) for name, own in self.model.added_origins.items()}
