"""Invariant risk minimisation."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import IntervalStrategy, TrainerCallback
from transformers.utils import ModelOutput

from hf_divbias import processes
from hf_divbias.data.columns import column_names, read_categories, require_column
from hf_divbias.errors import UserError, require_choice
from hf_divbias.heads.kind import Provenance
from hf_divbias.hub.model_card import CardFacts
from hf_divbias.objectives.irm import PENALTY_FORMS, environment_terms
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.config import BaseConfig, setting
from hf_divbias.training.methods import Method
from hf_divbias.training.stopping import ROUNDS_PER_EPOCH, STOPPING_RULES, Stopper

logger = logging.getLogger(__name__)


@dataclass
class IRMConfig(BaseConfig):
    """The arguments of `IRMTrainer`: those of `TrainingArguments`, and the penalty's.

    `per_device_train_batch_size` counts the rows of all environments together.
    """

    penalty_weight: float = setting(
        100.0, "λ, the weight of the IRM penalty after the warm-up. 0 is plain training.", least=0
    )
    penalty_warmup_steps: float = setting(
        0.5, "Optimiser steps before λ applies; below 1, a share of all steps.", least=0
    )
    penalty_warmup_weight: float = setting(1.0, "The weight during the warm-up, unless λ is lower.", least=0)
    penalty_form: str = setting("per_class", "per_class (a multiplier for each class), scalar or unbiased.")
    divide_by_penalty_weight: bool = setting(True, "Divide the loss by the penalty's weight where that is above 1.")
    reset_optimizer_at_switch: bool = setting(False, "Clear the optimiser's state when the warm-up ends.")
    early_stopping: str = setting("none", "none, strict or tolerant: two-phase stopping on the validation rows.")
    early_stopping_patience: int = setting(5, "Bad rounds in a row that end a phase.", least=1)

    def __post_init__(self) -> None:
        require_choice("penalty_form", self.penalty_form, PENALTY_FORMS)
        require_choice("early_stopping", self.early_stopping, STOPPING_RULES)
        if self.sampling is None and (self.penalty_weight or self.environment_column):
            self.sampling = "environments"
        if self.penalty_weight and self.sampling != "environments":
            raise UserError("The IRM penalty needs every environment in every batch. Set sampling to environments.")
        if self.early_stopping != "none" and self.load_best_model_at_end:
            raise UserError("early_stopping and load_best_model_at_end each choose the final weights. Set only one.")
        super().__post_init__()


class IRMTrainer(BaseTrainer):
    """A `Trainer` for any classification model, whose rows have an environment column of words or integers.

    The loss is the mean over environments of risk + λ · penalty; see `hf_divbias.objectives.irm_penalty`. All
    environments share one forward pass, and several processes pool their rows before the penalty is taken. Under
    gradient accumulation it is taken for each micro-batch.
    """

    config_class = IRMConfig

    def __init__(self, *arguments: object, **named: object) -> None:
        super().__init__(*arguments, **named)
        self.stopper = Stopper(self.args.early_stopping, self.args.early_stopping_patience)
        if self.stops_early:
            self._check_validation()
        self.add_callback(_Phases(self))

    @property
    def stops_early(self) -> bool:
        """Whether the validation rows decide when each phase ends."""
        return self.args.early_stopping != "none"

    @property
    def planned_switch_step(self) -> int:
        """The number of updates in a warm-up that runs its full length."""
        steps = self.args.penalty_warmup_steps
        return math.ceil(round(steps * self.state.max_steps, 6)) if steps < 1 else int(steps)

    @property
    def switch_step(self) -> int:
        """The number of updates in the warm-up."""
        return self.stopper.progress.switch_step or self.planned_switch_step

    def weight_at(self, step: int) -> float:
        """Return the penalty's weight for the update that follows `step` earlier ones."""
        args = self.args
        return args.penalty_weight if step >= self.switch_step else min(args.penalty_warmup_weight, args.penalty_weight)

    def strata(self) -> np.ndarray:
        strata, args = super().strata(), self.args
        if args.sampling != "environments":
            return strata
        names = self.environments.names
        if args.penalty_weight and len(names) < 2:
            raise UserError(
                f"IRM needs two or more environments, but every training row is from {names[0]!r}. Name another "
                "column with environment_column, or use diverse heads, which need none."
            )
        needed = len(names) * (2 if args.penalty_form == "unbiased" else 1)
        if self.pooled_batch_size < needed:
            nearest = math.ceil(needed * args.per_device_train_batch_size / self.pooled_batch_size)
            raise UserError(
                f"A batch of {self.pooled_batch_size} rows is too small for {len(names)} environments. Set "
                f"per_device_train_batch_size, which counts all environments together, to {nearest} or more."
            )
        return strata

    def compute_terms(
        self, output: ModelOutput, labels: Tensor, environments: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        logits, labels = processes.pooled(output["logits"].float()), processes.pooled(labels)
        if environments is None:
            loss = self.risk(logits, labels)
            terms = {"risk": loss}
        else:
            names, weight = self.environments.names, self.weight_at(self.state.global_step)
            risks, penalties = self._terms(logits, labels, processes.pooled(environments), len(names))
            terms = {"risk": risks.mean(), "penalty": penalties.mean()}
            loss = self._objective(terms["risk"], terms["penalty"], weight)
            for kind, values in (("risk", risks), ("penalty", penalties)):
                terms |= {f"{kind}/{name}": value for name, value in zip(names, values.detach(), strict=True)}
        return loss, terms

    def note_terms(self, terms: Mapping[str, float]) -> None:
        if self.stops_early:
            self.stopper.note_training_risk(terms["risk"])

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        weight = {"penalty_weight": self.weight_at(self.state.global_step - 1)} if "loss" in logs else {}
        super().log(logs | weight, start_time)

    def score(self, logits: Tensor, labels: np.ndarray, rows: Dataset) -> dict[str, float]:
        """Add each environment's accuracy, and the objective, which is taken on batches as large as training's."""
        scores, truth = super().score(logits, labels, rows), torch.tensor(labels)
        found = self.data.categories(rows, "environment")
        codes = np.zeros_like(labels) if found is None else found.codes
        size = max(2, self.pooled_batch_size // max(1, codes.max() + 1))
        means = []
        for code in np.unique(codes):
            members = torch.tensor(np.random.default_rng(0).permutation(np.flatnonzero(codes == code)))
            parts = members.tensor_split(max(1, round(len(members) / size)))
            values = [torch.cat(self._terms(logits[part], truth[part], torch.zeros_like(part), 1)) for part in parts]
            means.append(torch.stack(values).mean(0))
            if found is not None and code >= 0:
                right = logits[members].argmax(-1) == truth[members]
                scores[f"accuracy/{found.names[code]}"] = right.float().mean().item()
        risk, penalty = torch.stack(means).mean(0)
        objective = self._objective(risk, penalty, self.weight_at(max(0, self.state.global_step - 1)))
        return scores | {"risk": risk.item(), "penalty": penalty.item(), "objective": objective.item()}

    def get_train_dataloader(self) -> DataLoader:
        loader, args = super().get_train_dataloader(), self.args
        if self.stops_early and args.eval_strategy == "no":
            args.eval_strategy = IntervalStrategy.STEPS
            args.eval_steps = math.ceil(len(loader) / args.gradient_accumulation_steps / ROUNDS_PER_EPOCH)
        return loader

    def is_finished(self) -> bool:
        """A warm-up that is cut short does not lengthen the phase that follows it."""
        spared = self.planned_switch_step - self.switch_step
        return self.stopper.progress.stopped or self.state.global_step >= self.state.max_steps - spared

    def end_round(self, metrics: dict[str, float]) -> None:
        """Apply the stopping rule to a round of validation."""
        self.terms.read()  # A callback may evaluate at a step of its own.
        step, progress = self.state.global_step, self.stopper.progress
        prefix = "eval_validation" if isinstance(self.eval_dataset, dict) else "eval"
        if f"{prefix}_objective" not in metrics or not progress.training_risk[1]:
            return
        constrained = bool(self.args.penalty_weight) and step >= self.switch_step
        if self.stopper.out_of_patience(
            self.model, metrics[f"{prefix}_objective"], metrics[f"{prefix}_risk"], constrained
        ):
            if self.args.penalty_weight and step <= self.switch_step:
                progress.switch_step = step
                logger.info(f"Early stopping ends the warm-up at step {step}.")
            else:
                progress.stopped = True
                logger.info(f"Early stopping ends training at step {step}.")

    def save_method_state(self, checkpoint: Path) -> None:
        if self.stops_early:
            self.stopper.save(checkpoint)

    def load_method_state(self, checkpoint: Path) -> None:
        if self.stops_early:
            self.stopper.load(checkpoint)

    def provenance(self) -> dict[str, Provenance]:
        details = {"weight": self.args.penalty_weight, "form": self.args.penalty_form}
        return {"irm": Provenance(kind="irm", **details)} if self.args.penalty_weight else super().provenance()

    def card_facts(self) -> CardFacts:
        if not self.args.penalty_weight:
            return CardFacts(method="erm", settings=self.own_settings("sampling"))
        return CardFacts(method="irm", settings=self.own_settings("penalty_"))

    def _terms(self, logits: Tensor, labels: Tensor, environments: Tensor, count: int) -> tuple[Tensor, Tensor]:
        members = torch.arange(count, device=environments.device)[:, None] == environments
        return environment_terms(logits, labels, members, self.args.penalty_form, self.args.label_smoothing_factor)

    def _objective(self, risk: Tensor, penalty: Tensor, weight: float) -> Tensor:
        divisor = max(1.0, weight) if self.args.divide_by_penalty_weight else 1.0
        return (risk + weight * penalty) / divisor if weight else risk

    def _check_validation(self) -> None:
        rows = self.eval_dataset.get("validation") if isinstance(self.eval_dataset, dict) else self.eval_dataset
        if rows is None or self.preprocess_logits_for_metrics is not None:
            raise UserError(
                "early_stopping needs the logits of rows like the training ones: a split called validation, or an "
                "eval_dataset (in a dict, under 'validation'), and no preprocess_logits_for_metrics."
            )
        if self.args.penalty_weight:
            column = require_column("environment", column_names(rows), self.args.environment_column)
            read_categories(rows, column).complete(column, "validation")


class _Phases(TrainerCallback):
    """Carries out the switch from the warm-up, and early stopping."""

    def __init__(self, trainer: IRMTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        trainer = self.trainer
        if state.global_step == 0:
            trainer.stopper = Stopper(args.early_stopping, args.early_stopping_patience)
        if args.penalty_weight and trainer.switch_step >= state.max_steps:
            logger.warning(
                f"The warm-up takes {trainer.switch_step} steps and training only {state.max_steps}, so "
                "penalty_weight will never apply. Lower penalty_warmup_steps."
            )

    def on_step_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if args.reset_optimizer_at_switch and args.penalty_weight and state.global_step == self.trainer.switch_step:
            others["optimizer"].state.clear()

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self.trainer.stops_early and self.trainer.is_finished():
            control.should_evaluate = True

    def on_evaluate(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self.trainer.stops_early and self.trainer.is_in_train:
            self.trainer.end_round(others["metrics"])
            if self.trainer.is_finished():
                control.should_training_stop, control.should_save = True, args.save_strategy != "no"

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self.trainer.stopper.restore(self.trainer.model)


IRM = Method(
    IRMTrainer,
    "trained with the IRM penalty",
    about="""Invariant risk minimisation (IRM): a penalty favours features on which one classifier is best in every
training environment. No head was selected.

Arjovsky, Bottou, Gulrajani and Lopez-Paz, "Invariant Risk Minimization", 2019. Dranker, He and Belinkov, "IRM - when
it works and when it doesn't: a test case of natural language inference", NeurIPS 2021.""",
    limit="IRM can only remove a shortcut that differs between the training environments, and it costs accuracy on "
    "data in which the shortcut holds.",
)
ERM = Method(
    IRMTrainer,
    "trained plainly",
    about="""{% if settings.sampling == "groups" %}Plain training on batches in which all groups are equally large.
{%- else %}Plain training (empirical risk minimisation), with nothing done against shortcuts. It serves as a control.
{%- endif %}""",
    fixed={"penalty_weight": 0.0},
    plain=True,
)
