"""The rule `adapt`: make one head of the pool, the target rows and the labels, for the metric in use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from hf_divbias.features.affine import Affine
from hf_divbias.heads.adapted import Adaptation, Adapted, Start, adapt, evening_bias
from hf_divbias.heads.kind import LabelledRows
from hf_divbias.heads.neighbours import TargetGraph
from hf_divbias.heads.pool import Pool
from hf_divbias.models.bank import apply_head
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.selection import outlook
from hf_divbias.selection.rules import ADAPT, Choice, compare_with_control

MOST_CLASSES, MOST_FEATURES = 200, 4096  # The work grows with the square of each.

_FURTHER_HEADS = 0.2  # The factor on their priors: they compete with a corrected control, and not with the plain one.
_EVEN = 0.4  # Class shares whose logs differ by less count as even.


@dataclass
class Background:
    """The rows behind every selection. Each part is computed when it is first needed.

    Attributes:
        read_target: Returns the unlabelled rows' features, (rows, features), if there are any.
        target_groups: A code for each of those rows, if they have a group column.
    """

    read_train: Callable[[], LabelledRows]
    read_target: Callable[[], np.ndarray | None] = lambda: None
    target_groups: np.ndarray | None = None

    @cached_property
    def train(self) -> LabelledRows:
        """The training rows."""
        return self.read_train()

    @cached_property
    def graph(self) -> TargetGraph | None:
        """What the target rows show."""
        return None if (target := self.read_target()) is None else self.graph_of(target)

    def graph_of(self, features: np.ndarray) -> TargetGraph:
        """Study other rows as a target."""
        return TargetGraph.of(self.train.features, self.train.labels, features)


def has_linear_heads(pool: Pool) -> bool:
    """Say whether the control is one linear layer, of a size that can be adapted."""
    *hidden, (weight, _) = pool.head(CONTROL)
    return not hidden and weight.shape[0] <= MOST_CLASSES and weight.shape[1] <= MOST_FEATURES


def adaptation(pool: Pool, graph: TargetGraph, features: np.ndarray, labels: np.ndarray) -> Adaptation:
    """Fit to these labelled rows, of which there may be none. Heads that saw no selection label may be starts."""
    ids = [name for name, provenance in pool.provenance.items() if not provenance.fitted_on]
    priors = (_FURTHER_HEADS * pool.prior(ids) / pool.prior(ids)[0]).tolist()
    starts = [Start(name, Affine.of(pool.head(name)), prior) for name, prior in zip(ids, priors, strict=True)]
    if pool.base != CONTROL:  # The other heads see the cue that the user wants ignored.
        return adapt(starts[ids.index(pool.base)].head, graph, features, labels)
    return adapt(starts[0].head, graph, features, labels, starts[1:])


def choose_by_adapting(pool: Pool, split: str, rows: LabelledRows, background: Background, metric: str) -> Choice:
    """Add the adapted head to the pool and take it, unless it would only repeat the head that it starts from."""
    graph = background.graph or background.graph_of(rows.features)
    groups = None if background.target_groups is None else background.target_groups[graph.indices]
    fitted = adaptation(pool, graph, rows.features, rows.labels)
    head, control = outlook.final_head(fitted, metric, groups), Affine.of(pool.head(CONTROL))
    same = np.array_equal(head(graph.rows).argmax(1), Affine.of(pool.head(pool.base))(graph.rows).argmax(1))
    kept = fitted.weights.keys() == {CONTROL} and (same or not len(rows.labels))
    name = pool.base if kept else "adapted" + split.removeprefix("selection")
    if not kept:
        Adapted.add_to(pool, name, head.layers(), fitted.weights, split, pool.base)
    held_out = fitted.held_out + outlook.metric_bias(fitted, metric, groups)
    choice = compare_with_control(
        name, torch.tensor(held_out), torch.tensor(control(rows.features)), rows.labels, ADAPT
    )
    half = len(rows.labels) // 2
    label_more = outlook.should_label_more(adaptation(pool, graph, rows.features[:half], rows.labels[:half]), fitted)
    by_group = metric == "worst_group" and groups is not None  # A few labels cannot judge each group.
    estimate = None if by_group else outlook.estimate(fitted, metric)
    return replace(choice, shifted=graph.shift.found, estimate=estimate, label_more=label_more)


def rebalance(pool: Pool, split: str, choice: Choice, rows: LabelledRows, background: Background) -> Choice:
    """Take the class shares out of a head of any depth, if it was fitted on uneven ones."""
    if choice.head == CONTROL:
        return choice
    *hidden, (weight, bias) = head = pool.head(choice.head)
    labelled = bool(pool.provenance[choice.head].fitted_on)
    seen = torch.tensor(rows.features) if labelled else background.train.moments.few_rows()[0]
    evening = evening_bias(apply_head(head, seen.to(bias.device), pool.model.config.negative_slope).cpu().numpy())
    if np.ptp(evening) < _EVEN:
        return choice
    name = "adapted" + split.removeprefix("selection")
    Adapted.add_to(pool, name, [*hidden, (weight, bias + torch.tensor(evening).to(bias))], {choice.head: 1.0}, split)
    return replace(choice, head=name)
