"""Selection over all of a model's heads, and over those that the selection labels add."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hf_divbias.errors import require_choice
from hf_divbias.heads.average import weighted_sum
from hf_divbias.heads.kind import Candidate
from hf_divbias.heads.labelled import label_heads
from hf_divbias.heads.moments import Moments
from hf_divbias.models.multi_head import CONTROL, MultiHeadModel
from hf_divbias.models.values import logit_blocks
from hf_divbias.selection.posterior import MOST_AVERAGED, Blocks, fitting_sharpness, prior_weights, weigh_heads
from hf_divbias.selection.rules import POSTERIOR, RULES, Choice, choose_head, compare_with_control

_LEAST_PROBABILITY = 0.25  # That the likeliest heads beat the control, judged on rows left out of their choice.


@dataclass(frozen=True)
class Selecting:
    """How a head is chosen. The fields are the settings of the same names."""

    selection_rule: str
    label_heads: bool
    average_heads: bool

    def __post_init__(self) -> None:
        require_choice("selection_rule", self.selection_rule, (POSTERIOR, *RULES))


def add_candidates(model: MultiHeadModel, candidates: Mapping[str, Candidate], without: str | None = None) -> None:
    """Give the model more heads. Those that were fitted on the split `without` go."""
    kept = {
        n: provenance
        for n, provenance in model.added_origins.items()
        if not without or provenance.get("fitted_on") != without
    }
    heads = {name: model.head(name) for name in kept} | {name: new.head for name, new in candidates.items()}
    model.set_added_heads(heads, kept | {name: new.provenance for name, new in candidates.items()})


def choose_from_pool(
    model: MultiHeadModel,
    split: str,
    features: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    train: Callable[[], Moments],
    how: Selecting,
) -> Choice:
    """Choose on one selection split, and leave the heads that were fitted on it in the model.

    Such a head competes with its leave-one-out logits. Heads that were fitted on another split do not compete.
    """
    suffix = split.removeprefix("selection")
    fitted = label_heads(train(), features, labels) if how.label_heads and np.ptp(labels) else {}
    fitted = {
        name + suffix: replace(one, provenance=one.provenance | {"fitted_on": split}) for name, one in fitted.items()
    }
    add_candidates(model, fitted, without=split)
    ids = [name for name, provenance in model.origins.items() if provenance.get("fitted_on", split) == split]
    indices = [model.head_index(name) for name in ids]

    def blocks() -> Iterator[Tensor]:
        start = 0
        for logits in logit_blocks(model, features):
            logits = logits[:, indices]
            for name, one in fitted.items():
                assert one.held_out is not None
                logits[:, ids.index(name)] = one.held_out[start : start + len(logits)]
            start += len(logits)
            yield logits

    if how.selection_rule != POSTERIOR:
        return choose_head(blocks(), labels, ids, how.selection_rule, groups)
    expected = _sharpness_in_training(model, train())[indices]
    expected[[ids.index(name) for name in fitted]] = torch.nan
    return _by_posterior(model, split, ids, blocks, labels, expected, MOST_AVERAGED if how.average_heads else 1)


def _sharpness_in_training(model: MultiHeadModel, train: Moments) -> Tensor:
    features, labels = train.few_rows()
    return fitting_sharpness(lambda: logit_blocks(model, features.numpy()), labels.numpy())


def _by_posterior(
    model: MultiHeadModel, split: str, ids: list[str], blocks: Blocks, labels: np.ndarray, expected: Tensor, most: int
) -> Choice:
    """Take the likeliest heads if the labels or the target rows speak against the control, unless they do worse."""
    origins, depths = model.origins, [len(model.head(name)) for name in ids]
    prior = prior_weights([origins[name] for name in ids])
    found = weigh_heads(blocks, labels, prior, expected, depths, most)
    members = found.shares.argsort(descending=True)[: found.shares.count_nonzero()]
    best = ids[members[0]] if len(members) == 1 else "average" + split.removeprefix("selection")
    control = torch.cat([logits[:, 0] for logits in blocks()])
    right = (torch.cat([logits.argmax(-1) for logits in blocks()]) == torch.tensor(labels)[:, None]).sum(0)
    choice = compare_with_control(best, found.held_out, control, labels)
    apart = any(origins[name].get("apart") for name in ids)
    doubted = right[0] < len(labels) if apart else found.weights[0] < prior[0] and right[0] < right.max()
    if not doubted or best == CONTROL or choice.chance_better < _LEAST_PROBABILITY:
        return replace(compare_with_control(CONTROL, control, control, labels), chance_best=float(found.weights[0]))
    if len(members) > 1:
        head = weighted_sum([model.head(ids[n]) for n in members], (found.shares * found.scales)[members].tolist())
        provenance = {"kind": "average", "of": {ids[n]: round(float(found.shares[n]), 4) for n in members}}
        add_candidates(model, {best: Candidate(head, provenance | {"fitted_on": split})})
    return replace(choice, chance_best=float(found.weights[members].sum()), apart=apart)
