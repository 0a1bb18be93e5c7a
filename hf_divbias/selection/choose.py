"""Choosing the head of a pool: by adapting it to the labels, or by one of the papers' rules."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.special import betaincc, softmax

from hf_divbias.adaptation.adapter import CANDIDATES_PRIOR, Adapter
from hf_divbias.adaptation.estimate import Rival, SourceScores
from hf_divbias.adaptation.source import source_scores, split_source, without_memory
from hf_divbias.data.roles import suffix
from hf_divbias.errors import UserError, require_choice
from hf_divbias.features.affine import Affine, centred
from hf_divbias.heads.control import MOST_VALIDATED, fit_logistic, rare_classes_first
from hf_divbias.heads.kind import Candidate, FitData, LabelledRows, Provenance
from hf_divbias.heads.pool import Pool, get_kind
from hf_divbias.metrics.scores import METRICS
from hf_divbias.models.bank import Head
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.selection.rules import ADAPT, RULES, Choice, choose_head

_FACTORS, _CONFIDENCE_GAP = [1.25**power for power in range(11)], 0.02
_ASSUMED_ACCURACY = 0.8  # Of a classifier whose training rows are not known.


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
        read_validation: Returns labelled rows like the training ones that nothing was fitted on, if there are any.
        later_target: Whether the pool's heads were fitted with an earlier target than these rows.
        stand_ins: Whether the training rows are only target rows with the control's answers.
    """

    pool: Pool
    read_train: Callable[[], LabelledRows]
    read_target: Callable[[], np.ndarray | None] = lambda: None
    target_groups: np.ndarray | None = None
    read_validation: Callable[[], LabelledRows | None] = lambda: None
    later_target: bool = False
    stand_ins: bool = False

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
        heads = {name: pool.head(name) for name in priors}
        if self.later_target and (stale := [name for name in priors if pool.provenance[name].kind == "target"]):
            kind, priors = get_kind("target"), {name: prior for name, prior in priors.items() if name not in stale}
            for name, new in (fitted := kind.fit(pool, FitData(self.train, target))).items():
                heads[f"current-{name}"] = new.head
                priors[f"current-{name}"] = kind.prior_of(
                    Provenance.model_validate({"kind": "target", **new.details})
                ) / len(fitted)
        return Adapter(negative_slope=pool.model.config.negative_slope).fit(
            self.train.features,
            self.train.labels,
            target,
            control=self._narrow(self._start),
            candidates={name: self._narrow(heads[name]) for name in priors},
            priors={name: CANDIDATES_PRIOR * prior for name, prior in priors.items()},
            groups=groups,
            stand_ins=self.stand_ins,
        )

    def update(self, adapter: Adapter, rows: LabelledRows) -> Adapter:
        """Give one of this pool's adapters these labels alone. They may have more classes than the training rows."""
        added = range(self.train.classes, rows.classes)
        return adapter.update(rows.features, rows.labels, forget=True, ages=rows.ages, new_classes=added)

    def _narrow(self, head: Head) -> Head:
        """Leave out the outputs for new classes, of which a head that saw no label knows nothing."""
        (weight, bias), known = head[-1], self.train.classes
        return [*head[:-1], (weight[:known], bias[:known])]

    @cached_property
    def _start(self) -> Head:
        """The adapter's priors suppose calibrated logits, and a briefly fine-tuned model's are far too small."""
        head = self.pool.head(base := self.pool.base)
        if not self.pool.provenance[base].details.get("own"):
            return head
        rows = split_source(self.train.labels)[0]
        logits = self.pool.logits_of_rows(base, self.train.features[rows])
        least = np.mean(logits.argmax(1) == self.train.labels[rows]) - _CONFIDENCE_GAP
        least = _ASSUMED_ACCURACY if self.stand_ins else least
        factor = next((one for one in _FACTORS if softmax(one * logits, 1).max(1).mean() >= least), _FACTORS[-1])
        return [*head[:-1], (factor * head[-1][0], factor * head[-1][1])]

    def choose(self, split: str, rows: LabelledRows, how: Selecting) -> Choice:
        """Choose on one selection split. Heads that were fitted on another split do not compete."""
        pool = self.pool
        pool.drop(split)
        if how.adapts(pool):
            return self._adapt(split, rows, how.metric)
        if rows.classes > self.train.classes:
            raise UserError(f"The rule {how.selection_rule} cannot learn a new class. Add --rule adapt.")
        rows = rows.current if len(rows.current.labels) else rows
        ids = [name for name, provenance in pool.provenance.items() if not provenance.fitted_on]
        blocks = (logits[:, [*map(pool.ids.index, ids)]] for logits in pool.logits(rows.features))
        return choose_head(blocks, rows.labels, ids, how.selection_rule, rows.groups)

    def _adapt(self, split: str, rows: LabelledRows, metric: str) -> Choice:
        """Add the adapted head to the pool and take it, unless it would only repeat the head that it starts from."""
        pool, adapter = self.pool, self.adapter or self.adapter_for(rows.features)
        self.update(adapter.set_params(metric=metric), rows)
        head, sample, count, rows = pool.base, adapter.graph_.rows, len(rows.labels), rows.current
        changed = count and (adapter.predict(sample) != pool.answers_of(head, sample)).any()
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
        counts = count, head, int(own.sum()), int(control.sum()), float(better)
        estimate, gain = adapter.estimate(), adapter.gain()
        if estimate and pool.base != CONTROL:  # The adapter starts from another head than the control.
            estimate, gain = adapter.compare(Rival(*(pool.logits_of_rows(CONTROL, x) for x in (sample, rows.features))))
        return Choice(
            head,
            ADAPT,
            *counts,
            shifted=None if self.stand_ins else adapter.shift_.found,
            estimate=estimate,
            gain=gain,
            source=None if head == CONTROL else self.on_source(head, metric),
            label_more=adapter.is_learning(),
            label_problem=adapter.label_problem(),
            earlier=count - len(rows.labels),
            carried=adapter.carried_ if count > len(rows.labels) else None,
        )

    def on_source(self, head: str, metric: str) -> SourceScores | None:
        """Score a head and the control on the validation rows, or else on training rows that are held out for that."""
        if rows := self.read_validation():
            answers = (self.pool.answers_of(name, rows.features) for name in (CONTROL, head))
            return source_scores(next(answers), next(answers), rows.labels, metric)
        if self.stand_ins or not len(held := split_source(self.train.labels)[1]):
            return None
        features, labels = self.train.features[held], self.train.labels[held]
        control, model = (self.pool.logits_of_rows(name, features) for name in (CONTROL, head))
        if refitted := self._control_without_held_out:
            known = model[:, : self.train.classes]
            known += without_memory(known, control[:, : self.train.classes], refitted(features)) - centred(known)
            control = refitted(features)
        return source_scores(control.argmax(1), model.argmax(1), labels, metric, unseen_by_control=bool(refitted))

    @cached_property
    def _control_without_held_out(self) -> Affine | None:
        """None unless the control is a logistic regression of ours, which can be fitted again."""
        train, strength = self.train, self.pool.provenance[CONTROL].details.get("strength")
        order = rare_classes_first(train.labels)
        used = np.sort(order[~np.isin(order, split_source(train.labels)[1])][:MOST_VALIDATED])
        return (
            fit_logistic(train.features[used], train.labels[used], train.classes, strength, True) if strength else None
        )
