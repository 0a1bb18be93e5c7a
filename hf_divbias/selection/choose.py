"""Choosing the head of a pool: by adapting it to the labels, or by one of the papers' rules."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.special import betaincc

from hf_divbias.adaptation.adapter import CANDIDATES_PRIOR, Adapter
from hf_divbias.data.roles import suffix
from hf_divbias.errors import require_choice
from hf_divbias.heads.kind import Candidate, LabelledRows
from hf_divbias.heads.pool import Pool
from hf_divbias.metrics.scores import METRICS
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.selection.rules import ADAPT, RULES, Choice, choose_head


@dataclass(frozen=True)
class Selecting:
    """How a head is chosen. The fields are the settings of the same names."""

    selection_rule: str
    metric: str = "accuracy"

    def __post_init__(self) -> None:
        require_choice("selection_rule", self.selection_rule, (ADAPT, *RULES))
        require_choice("metric", self.metric, METRICS)

    def adapts(self, pool: Pool) -> bool:
        """Say whether the `Adapter` is used. After a repair by name it always is, since other heads use the cue."""
        return self.selection_rule == ADAPT or pool.base != CONTROL


@dataclass
class Selector:
    """A pool with its training and target rows. Those are read, and the `Adapter` is fitted, when first needed.

    Attributes:
        read_target: Returns the unlabelled rows' features, (rows, features), if there are any.
        target_groups: A code for each of those rows, if they have a group column.
    """

    pool: Pool
    read_train: Callable[[], LabelledRows]
    read_target: Callable[[], np.ndarray | None] = lambda: None
    target_groups: np.ndarray | None = None

    @cached_property
    def train(self) -> LabelledRows:
        """The training rows."""
        return self.read_train()

    @cached_property
    def adapter(self) -> Adapter | None:
        """The adapter for the target rows, if there are any."""
        return None if (target := self.read_target()) is None else self.adapter_for(target, self.target_groups)

    def adapter_for(self, target: np.ndarray, groups: np.ndarray | None = None) -> Adapter:
        """Fit an adapter to other rows. Heads that saw no label are its candidates, unless a cue is to be ignored."""
        pool = self.pool
        priors = pool.candidate_priors() if pool.base == CONTROL else {}
        return Adapter(negative_slope=pool.model.config.negative_slope).fit(
            self.train.features,
            self.train.labels,
            target,
            control=pool.head(pool.base),
            candidates={name: pool.head(name) for name in priors},
            priors={name: CANDIDATES_PRIOR * prior for name, prior in priors.items()},
            groups=groups,
        )

    def choose(self, split: str, rows: LabelledRows, how: Selecting) -> Choice:
        """Choose on one selection split. Heads that were fitted on another split do not compete."""
        pool = self.pool
        pool.drop(split)
        if how.adapts(pool):
            return self._adapt(split, rows, how.metric)
        ids = [name for name, provenance in pool.provenance.items() if not provenance.fitted_on]
        blocks = (logits[:, [*map(pool.ids.index, ids)]] for logits in pool.logits(rows.features))
        return choose_head(blocks, rows.labels, ids, how.selection_rule, rows.groups)

    def _adapt(self, split: str, rows: LabelledRows, metric: str) -> Choice:
        """Add the adapted head to the pool and take it, unless it would only repeat the head that it starts from."""
        pool, adapter = self.pool, self.adapter or self.adapter_for(rows.features)
        adapter.set_params(metric=metric).update(rows.features, rows.labels, forget=True)
        head, sample = pool.base, adapter.graph_.rows
        changed = len(rows.labels) and (adapter.predict(sample) != pool.answers_of(head, sample)).any()
        if changed or adapter.weights_.keys() != {CONTROL}:
            shares = {name: round(share, 4) for name, share in sorted(adapter.weights_.items(), key=lambda s: -s[1])}
            details = {"of": shares} | ({} if head == CONTROL else {"base": head})
            head = "adapted" + suffix(split)
            pool.add(
                "adapted",
                {head: Candidate([(torch.from_numpy(w), torch.from_numpy(b)) for w, b in adapter.layers_], details)},
                split,
            )
        own, control = (
            adapter.held_out_.argmax(1) == rows.labels,
            pool.answers_of(CONTROL, rows.features) == rows.labels,
        )
        better = betaincc(1 + (own & ~control).sum(), 1 + (control & ~own).sum(), 0.5) if head != CONTROL else 0.0
        counts = len(rows.labels), head, int(own.sum()), int(control.sum()), float(better)
        shifted, more = adapter.shift_.found, adapter.needs_more_labels()
        return Choice(head, ADAPT, *counts, shifted=shifted, estimate=adapter.estimate(), label_more=more)
