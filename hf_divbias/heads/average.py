"""Several heads as one."""

from collections.abc import Sequence

import torch

from hf_divbias.heads.kind import Candidate, HeadKind, Provenance
from hf_divbias.heads.pool import Pool
from hf_divbias.models.bank import Head


class Average(HeadKind):
    """Selection makes it of the likeliest heads."""

    family = "labels"

    def describe(self, provenance: Provenance) -> str:
        shares = provenance.details["of"].items()
        return "the weighted average of " + ", ".join(f"{name} ({share:.0%})" for name, share in shares)

    @staticmethod
    def add_to(pool: Pool, name: str, shares: dict[str, float], factors: Sequence[float], split: str) -> None:
        """Add the sum of these members' logits, each times its factor."""
        head = weighted_sum([pool.head(member) for member in shares], factors)
        pool.add("average", {name: Candidate(head, {"of": shares})}, split)


def weighted_sum(heads: Sequence[Head], factors: Sequence[float]) -> Head:
    """Return the head whose logits are the weighted sum of these heads'. They must be equally deep."""
    *hidden, last = (list(zip(*layer, strict=True)) for layer in zip(*heads, strict=True))
    weights, biases = ([factor * part for factor, part in zip(factors, parts, strict=True)] for parts in last)
    layers = [
        (torch.block_diag(*own) if index else torch.cat(own), torch.cat(own_biases))
        for index, (own, own_biases) in enumerate(hidden)
    ]
    return [*layers, (torch.cat(weights, 1) if hidden else torch.stack(weights).sum(0), torch.stack(biases).sum(0))]
