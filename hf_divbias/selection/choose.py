"""Selection over all of a pool's heads, and over those that the selection labels add."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hf_divbias.errors import require_choice
from hf_divbias.heads.average import Average
from hf_divbias.heads.kind import FitData, LabelledRows
from hf_divbias.heads.pool import Pool
from hf_divbias.metrics.calibration import Blocks, fitting_sharpness
from hf_divbias.metrics.scores import METRICS
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.selection.adapting import Background, choose_by_adapting, has_linear_heads, rebalance
from hf_divbias.selection.posterior import MOST_AVERAGED, weigh_heads
from hf_divbias.selection.rules import ADAPT, POSTERIOR, RULES, Choice, choose_head, compare_with_control

_LEAST_PROBABILITY = 0.25  # That the likeliest heads beat the control, judged on rows left out of their choice.


@dataclass(frozen=True)
class Selecting:
    """How a head is chosen. The fields are the settings of the same names."""

    selection_rule: str
    label_heads: bool
    average_heads: bool
    metric: str = "accuracy"

    def __post_init__(self) -> None:
        require_choice("selection_rule", self.selection_rule, (ADAPT, POSTERIOR, *RULES))
        require_choice("metric", self.metric, METRICS)

    def adapts(self, pool: Pool) -> bool:
        """Say whether the rule is `adapt`, and the heads suit it. If they do not, `posterior` stands in."""
        return self.selection_rule == ADAPT and has_linear_heads(pool)


def choose(pool: Pool, split: str, rows: LabelledRows, background: Background, how: Selecting) -> Choice:
    """Choose on one selection split, and leave the heads that were fitted on it in the pool.

    Such a head competes with its leave-one-out logits. Heads that were fitted on another split do not compete.
    """
    suffix = split.removeprefix("selection")
    held_out: dict[str, Tensor] = {}
    pool.drop(split)
    if how.adapts(pool):
        return choose_by_adapting(pool, split, rows, background, how.metric)
    if how.label_heads and np.ptp(rows.labels):
        for kind, fitted in pool.fit(FitData(background.train, selection=rows), lambda kind: kind.uses_labels).items():
            pool.add(kind, {name + suffix: one for name, one in fitted.items()}, split)
            held_out |= {name + suffix: one.held_out for name, one in fitted.items() if one.held_out is not None}
    ids = [name for name, provenance in pool.provenance.items() if provenance.fitted_on in (None, split)]
    indices = [pool.ids.index(name) for name in ids]

    def blocks() -> Iterator[Tensor]:
        start = 0
        for logits in pool.logits(rows.features):
            logits = logits[:, indices]
            for name, own in held_out.items():
                logits[:, ids.index(name)] = own[start : start + len(logits)]
            start += len(logits)
            yield logits

    if how.selection_rule in RULES:
        return choose_head(blocks(), rows.labels, ids, how.selection_rule, rows.groups)
    features, labels = background.train.moments.few_rows()
    expected = fitting_sharpness(lambda: pool.logits(features.numpy()), labels.numpy())[indices]
    expected[[ids.index(name) for name in held_out]] = torch.nan
    choice = _by_posterior(pool, split, ids, blocks, rows.labels, expected, MOST_AVERAGED if how.average_heads else 1)
    return choice if how.metric == "accuracy" else rebalance(pool, split, choice, rows, background)


def _by_posterior(
    pool: Pool, split: str, ids: list[str], blocks: Blocks, labels: np.ndarray, expected: Tensor, most: int
) -> Choice:
    """Take the likeliest heads if the labels or the target rows speak against the control, unless they do worse."""
    prior = pool.prior(ids)
    found = weigh_heads(blocks, labels, prior, expected, [len(pool.head(name)) for name in ids], most)
    members = found.shares.argsort(descending=True)[: found.shares.count_nonzero()]
    best = ids[members[0]] if len(members) == 1 else "average" + split.removeprefix("selection")
    control = torch.cat([logits[:, 0] for logits in blocks()])
    right = (torch.cat([logits.argmax(-1) for logits in blocks()]) == torch.tensor(labels)[:, None]).sum(0)
    choice = compare_with_control(best, found.held_out, control, labels)
    apart = any(map(pool.doubts_control, ids))
    doubted = right[0] < len(labels) if apart else found.weights[0] < prior[0] and right[0] < right.max()
    if not doubted or best == CONTROL or choice.chance_better < _LEAST_PROBABILITY:
        return replace(compare_with_control(CONTROL, control, control, labels), chance_best=float(found.weights[0]))
    if len(members) > 1:
        shares = {ids[n]: round(float(found.shares[n]), 4) for n in members}
        Average.add_to(pool, best, shares, (found.shares * found.scales)[members].tolist(), split)
    return replace(choice, chance_best=float(found.weights[members].sum()), apart=apart)
