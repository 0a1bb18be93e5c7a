"""Invariant risk minimisation, and V-REx."""

import copy
import logging
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from safetensors.numpy import load_file, save_file
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import IntervalStrategy, TrainerCallback
from transformers.trainer_utils import EvalLoopOutput, TrainOutput
from transformers.utils import ModelOutput

from hf_divbias import processes
from hf_divbias.data.columns import column_names, read_categories, require_column
from hf_divbias.errors import UserError
from hf_divbias.heads.kind import Provenance
from hf_divbias.hub.model_card import CardFacts
from hf_divbias.objectives.irm import environment_terms
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.held_out import choose_held_out
from hf_divbias.training.irm_config import ALL, DEFAULT_WEIGHTS, LAST, IRMConfig
from hf_divbias.training.last_layer import LastLayer
from hf_divbias.training.methods import Method
from hf_divbias.training.penalised_layer import PenalisedLayer
from hf_divbias.training.stopping import ROUNDS_PER_EPOCH, Stopper

logger = logging.getLogger(__name__)

_HELD_OUT = "held_out.safetensors"


class IRMTrainer(BaseTrainer):
    """A `Trainer` for any classification model, whose rows have an environment column of words or integers.

    The loss is the mean over environments of risk + λ · penalty; see `hf_divbias.objectives.irm_penalty`. By default
    the model trains plainly, and its last layer is then fitted to that loss over many rows at once. After
    training, `evaluate` also scores the control, the same model with its plain layer, as `eval_control_accuracy` and
    so on. Under `penalty_layers="all"` the penalty is taken on each batch, over all processes but for each micro-batch.

    Args:
        model: Any text or image classification model.
        args: An `IRMConfig`.
        train_dataset: Labelled rows with an environment column, unless `environment_column` is `auto`.
        **named: All other arguments of `Trainer`, except `compute_loss_func`.

    Attributes:
        inferred: Under `auto`, each training row's environment, in `inferred.codes`.
        inference_problem: Under `auto`, why there are no usable environments. The model is then trained plainly.
        held_out: A mask of the training rows that were kept for the last layer, if any were.

    Example:
        >>> from datasets import Dataset
        >>> from transformers import BertConfig, BertForSequenceClassification, PrinterCallback
        >>> sizes = BertConfig(vocab_size=4, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
        >>> rows = Dataset.from_dict({"input_ids": [[1], [2]] * 8, "label": [0, 1] * 8, "site": [*"aabb"] * 4})
        >>> args = IRMConfig("out", environment_column="site", max_steps=2, disable_tqdm=True)
        >>> trainer = IRMTrainer(BertForSequenceClassification(sizes), args, train_dataset=rows)
        >>> trainer.remove_callback(PrinterCallback)
        >>> trainer.train().global_step
        2
    """

    config_class = IRMConfig
    last: PenalisedLayer | None = None

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.stopper = Stopper(self.args.early_stopping, self.args.early_stopping_patience)
        if self.stops_early:
            self._check_validation()
        if self.args.penalty_weight and not self.batchwise and self.train_dataset is not None:
            self._find_last_layer()
        self.add_callback(_Phases(self))

    @property
    def batchwise(self) -> bool:
        """Whether the penalty is part of the training steps."""
        return bool(self.args.penalty_weight) and self.args.penalty_layers == ALL

    @property
    def uses_environments(self) -> bool:
        return bool(self.args.penalty_weight) or super().uses_environments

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
        if not self.batchwise:
            return 0.0
        return args.penalty_weight if step >= self.switch_step else min(args.penalty_warmup_weight, args.penalty_weight)

    def in_warm_up(self, step: int) -> bool:
        """Say whether the first `step` updates were all made before the full penalty weight applied."""
        return self.batchwise and self.weight_at(step - 1) < self.args.penalty_weight

    def strata(self) -> np.ndarray:
        strata, args = super().strata(), self.args
        if args.penalty_weight and len(names := self.training_environments().names) < 2:
            raise UserError(
                f"IRM needs two or more environments, but every training row is from {names[0]!r}. Name another "
                "column with environment_column, or set that to auto to have them inferred."
            )
        if args.sampling != "environments":
            return strata
        names = self.environments.names
        needed = len(names) * (2 if self.batchwise and args.penalty_form == "unbiased" else 1)
        if self.pooled_batch_size < needed:
            nearest = math.ceil(needed * args.per_device_train_batch_size / self.pooled_batch_size)
            raise UserError(
                f"A batch of {self.pooled_batch_size} rows is too small for {len(names)} environments. Set "
                f"per_device_train_batch_size, which counts all environments together, to {nearest} or more."
            )
        return strata

    def study_rows(self, checkpoint: str | None) -> None:
        """Also choose the rows for the last layer. A resumed run keeps its own, which may be none."""
        super().study_rows(checkpoint)
        if self.last and checkpoint:
            path = Path(checkpoint, _HELD_OUT)
            self.held_out = load_file(path)["mask"] if path.exists() else None
        elif self.last:
            self.held_out = choose_held_out(self)
        if self.held_out is not None:
            logger.info(
                f"Keeping {self.held_out.sum():,} of the {len(self.held_out):,} training rows out of training, to fit "
                "the last layer on. penalty_held_out 0 trains on all."
            )

    def drop_environments(self) -> None:
        super().drop_environments()
        self.args.penalty_weight = 0.0
        if self.last:
            self.remove_callback(self.last)
            self.last = None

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
        """Add each environment's accuracy and the objective, which under `all` is taken on batches like training's."""
        scores, truth = super().score(logits, labels, rows), torch.tensor(labels)
        found = self.data.categories(rows, "environment")
        codes = np.zeros_like(labels) if found is None else found.codes
        size = len(labels) if self.last else max(2, self.pooled_batch_size // max(1, codes.max() + 1))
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
        if self.args.penalty_form == "variance":
            penalty = torch.stack(means)[:, 0].var(correction=0)
        weight = self.args.penalty_weight if self.last else self.weight_at(max(0, self.state.global_step - 1))
        objective = self._objective(risk, penalty, weight)
        return scores | {"risk": risk.item(), "penalty": penalty.item(), "objective": objective.item()}

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Once training is over, have `evaluate` score the control too, which takes a second pass."""
        given = dataloader, description, prediction_loss_only, ignore_keys
        output = super().evaluation_loop(*given, metric_key_prefix)
        if description == "Evaluation" and not self.is_in_train and (twin := self.plain_twin()):
            with twin:
                output.metrics.update(super().evaluation_loop(*given, f"{metric_key_prefix}_control").metrics)
        return output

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
        super().save_method_state(checkpoint)
        if self.held_out is not None:
            save_file({"mask": self.held_out}, checkpoint / _HELD_OUT)
        if self.stops_early:
            self.stopper.save(checkpoint)

    def load_method_state(self, checkpoint: Path) -> None:
        if self.stops_early:
            self.stopper.load(checkpoint)

    def plain_twin(self) -> AbstractContextManager[object] | None:
        plain = self.args.sampling == "shuffled" or (self.args.sampling == "environments" and not self.inferred)
        return self.last.as_control() if plain and self.last and self.last.plain else None

    def provenance(self) -> dict[str, Provenance]:
        args, kind = self.args, self.card_facts().method
        details = {"weight": args.penalty_weight, "form": args.penalty_form, "layers": args.penalty_layers}
        details |= {"reached": self.last.reached} if self.last else {}
        return {kind: Provenance(kind=kind, **details)} if args.penalty_weight else super().provenance()

    def card_facts(self) -> CardFacts:
        if not self.args.penalty_weight:
            return CardFacts(method="erm", settings=self.own_settings("sampling"))
        idle = ("penalty_held_out", "penalty_rows" if self.batchwise else "penalty_warmup")
        settings = {name: value for name, value in self.own_settings("penalty_").items() if not name.startswith(idle)}
        settings |= {"penalty_weight_reached": self.last.reached} if self.last else {}
        settings |= {} if self.held_out is None else {"penalty_held_out": round(float(self.held_out.mean()), 3)}
        return CardFacts(method="vrex" if self.args.penalty_form == "variance" else "irm", settings=settings)

    def _find_last_layer(self) -> None:
        """Set up the refit of the last layer. With no final linear layer, the default becomes `penalty_layers` all."""
        layer = LastLayer.find(self.data, self.train_dataset)
        if layer is None and not self.args.layers_given and self.args.sampling == "environments":
            self.args = args = copy.copy(self.args)
            args.penalty_layers = ALL
            args.penalty_weight = args.penalty_weight if args.weight_given else DEFAULT_WEIGHTS[ALL]
            logger.info("The logits do not come straight from one linear layer, so the penalty acts on all layers.")
            self.strata()
        else:
            self.last = PenalisedLayer(
                self, layer or LastLayer.require(self.data, self.train_dataset, f"penalty_layers {LAST}")
            )
            self.add_callback(self.last)

    def _determine_best_metric(self, *arguments: object, **named: object) -> bool:
        """Never count a checkpoint of the warm-up as the best. Until there is one, `EarlyStoppingCallback` waits."""
        return not self.in_warm_up(self.state.global_step) and super()._determine_best_metric(*arguments, **named)

    def log_save_evaluate(self, *arguments: object, **named: object) -> None:
        if self.last and (self.control.should_evaluate or self.control.should_save):
            self.last.apply(final=self.is_finished())
        super().log_save_evaluate(*arguments, **named)
        if self.last:
            self.last.undo()

    def _finalize_training(self, *arguments: object, **named: object) -> TrainOutput:
        if self.last and self.args.load_best_model_at_end and self.state.best_model_checkpoint:
            self.last.recall(Path(self.state.best_model_checkpoint))
        elif self.last:
            self.last.apply(final=True)
        if self.last and not self.last.reached:
            logger.warning("The penalty found nothing to remove, so this is a plainly trained model.")
        return super()._finalize_training(*arguments, **named)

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
        if self.args.penalty_weight and self.infers_environments:
            raise UserError("early_stopping needs environments for the validation rows, and auto infers none there.")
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
        if state.best_global_step and trainer.in_warm_up(state.best_global_step):
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        if trainer.batchwise and trainer.switch_step >= state.max_steps:
            logger.warning(
                f"The warm-up takes {trainer.switch_step} steps and training only {state.max_steps}, so "
                "penalty_weight will never apply. Lower penalty_warmup_steps."
            )

    def on_step_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if args.reset_optimizer_at_switch and self.trainer.batchwise and state.global_step == self.trainer.switch_step:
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


_ON_LAST_LAYER = (
    "{% if settings.penalty_weight_reached == 0 %}**It found nothing to remove, so the plain model was kept.**"
    "{% elif settings.penalty_layers == 'last' %}It acted on the last layer.{% endif %}"
)
IRM = Method(
    IRMTrainer,
    "trained with the IRM penalty",
    about="""Invariant risk minimisation (IRM): a penalty favours features on which one classifier is best in every
training environment. """
    + _ON_LAST_LAYER
    + """

Arjovsky, Bottou, Gulrajani and Lopez-Paz, "Invariant Risk Minimization", 2019. Dranker, He and Belinkov, "IRM - when
it works and when it doesn't: a test case of natural language inference", NeurIPS 2021.""",
    limit="IRM can only remove a shortcut that differs between the training environments, and it costs accuracy on "
    "data in which the shortcut holds.",
    with_environments=True,
)
VREX = Method(
    IRMTrainer,
    "trained with the V-REx penalty",
    about="""Risk extrapolation (V-REx): a penalty favours a classifier whose risk is the same in every training
environment. """
    + _ON_LAST_LAYER
    + """

Krueger and others, "Out-of-Distribution Generalization via Risk Extrapolation (REx)", ICML 2021.""",
    limit="V-REx can only remove a shortcut that differs between the training environments, and it is misled by "
    "environments that differ in their difficulty.",
    fixed={"penalty_form": "variance"},
    with_environments=True,
)
ERM = Method(
    IRMTrainer,
    "trained plainly",
    about="""{% if settings.sampling == "groups" %}Plain training on batches in which all groups are equally large.
{%- else %}Plain training (empirical risk minimisation), with nothing done against shortcuts. It serves as a control.
{%- endif %}""",
    fixed={"penalty_weight": 0.0},
    plain=True,
    with_environments=True,
)
