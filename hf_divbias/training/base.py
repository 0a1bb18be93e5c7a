"""The Trainer that all methods build on. By itself it minimises the plain risk."""

import copy
import logging
import shutil
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainerCallback
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, seed_worker
from transformers.utils import ModelOutput

from hf_divbias import processes
from hf_divbias.data.columns import column_names, find_column
from hf_divbias.errors import UserError
from hf_divbias.features.store import feature_statistics
from hf_divbias.metrics.scores import score_model
from hf_divbias.models.encoder import EncoderModel
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.objectives.irm import two_sided
from hf_divbias.progress import ProgressLines, library_bars
from hf_divbias.threads import threads_for, use_threads
from hf_divbias.training import fine_tuning
from hf_divbias.training.config import BaseConfig, head_updates
from hf_divbias.training.data import Batches, TrainerData, as_it_is
from hf_divbias.training.last_layer import LastLayer
from hf_divbias.training.sampler import StreamSampler
from hf_divbias.training.saving import find_checkpoint
from hf_divbias.training.strata import StrataTrainer
from hf_divbias.training.terms import TermLog, require_finite_weights

logger = logging.getLogger(__name__)

STRATA = "strata"

_FEWEST_PARALLEL_FEATURES = 2**24  # Rows × features, from which fitting a head on all rows gains from threads.


class BaseTrainer(StrataTrainer):
    """Draws balanced batches, caches frozen features, and logs and checks each term of the loss.

    A method overrides `compute_terms`.
    """

    config_class: type[BaseConfig] = BaseConfig
    eval_dataset: Dataset

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Callable | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | dict[str, Dataset] | None = None,
        processing_class: Any = None,
        model_init: Callable[..., nn.Module] | None = None,
        compute_loss_func: Callable | None = None,
        compute_metrics: Callable | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type, dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable | None = None,
    ) -> None:
        args = self.config_class("trainer_output") if args is None else args
        if not isinstance(args, self.config_class):
            raise UserError(f"args must be a {self.config_class.__name__}, which takes all of TrainingArguments too.")
        args.refuse_unsupported()
        processes.refuse_independent_copies(args.world_size)
        if getattr(model, "is_distributed_loading_by_transformers", False):
            processes.refuse_sharding(["the model's distributed_config"])
        if compute_loss_func is not None:
            raise UserError(f"{type(self).__name__} has a loss of its own, and cannot take compute_loss_func.")
        if model_init is not None and args.backbone_training == "first":
            raise UserError("model_init would discard the backbone that backbone_training='first' tunes. Pass model.")
        rows = data_collator, train_dataset, eval_dataset, processing_class
        optimisation = optimizers, optimizer_cls_and_kwargs
        super().__init__(
            model,
            args,
            *rows,
            model_init,
            None,
            compute_metrics,
            callbacks,
            *optimisation,
            preprocess_logits_for_metrics,
        )
        if isinstance(self.model, MultiHeadModel) and self.model.backbone is None:
            self.args = args = args.for_pixels()
            self._train_batch_size = args.train_batch_size
        if args.disable_tqdm:
            self.add_callback(ProgressLines)
        processes.note_idle_gpus(args.visible_gpus)
        # Our losses are means, whatever the model's own signature suggests.
        self.loss_is_scaled_for_ga = self.model_accepts_loss_kwargs = False
        self.data = TrainerData(self, own_collator=data_collator is not None)
        self._check_model()
        self.train_dataset = self.data.labelled(self.train_dataset, "train")
        self.eval_dataset = self._labelled(self.eval_dataset)
        self.terms = TermLog(self.note_terms)
        self.fine_tuning_seconds = 0.0
        self._epoch_keeper = _EpochKeeper()
        self.add_callback(self._epoch_keeper)
        if self.train_dataset is not None:
            self.strata()
            if self.infers_environments:
                LastLayer.require(self.data, self.train_dataset, "environment_column auto")
            if args.augment:
                self.data.require_augmentable(self.train_dataset)
            if "num_train_epochs" in args.left_open and args.max_steps < 0 and self.data.cached:
                self.args = copy.copy(args)
                batch_size = self.pooled_batch_size * args.gradient_accumulation_steps
                self.args.max_steps = head_updates(len(self.train_dataset), batch_size)

    @classmethod
    def further_splits(cls, args: BaseConfig, splits: Mapping[str, Dataset]) -> dict[str, Dataset | None]:
        """Return the splits that only this trainer takes, as its arguments."""
        return {}

    def compute_terms(
        self, output: ModelOutput, labels: Tensor, strata: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return a batch's loss and the scalars to log. `labels` and `strata` (see `batch_strata`) are (batch,)."""
        risk = self.risk(output["logits"], labels)
        return risk, {"risk": risk}

    def risk(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the mean cross-entropy of `logits`, (batch, classes), in float32."""
        smoothing = self.args.label_smoothing_factor
        return nn.functional.cross_entropy(two_sided(logits.float()), labels, label_smoothing=smoothing)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        inputs = dict(inputs)
        if "labels" not in inputs:
            raise UserError("The batch has no labels. Give the rows a column called label.")
        labels, strata = inputs.pop("labels").reshape(-1).long(), inputs.pop(STRATA, None)
        if model.training and self.args.freeze_batch_norm and "features" not in inputs:
            for module in model.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()
        output = model(**inputs)
        if return_outputs:
            return self.risk(output["logits"], labels), output
        loss, terms = self.compute_terms(output, labels, strata)
        self.terms.add(self.state.global_step + 1, terms | {"loss": loss})
        return loss

    def note_terms(self, terms: Mapping[str, float]) -> None:
        """Receive one batch's terms. They arrive with a delay, but before the next log, evaluation or checkpoint."""

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(self.terms.take_means() | logs if "loss" in logs else logs, start_time)

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Train the model, and upload it if `push_to_hub` is set.

        Args:
            resume_from_checkpoint: A checkpoint's folder. True takes the newest complete checkpoint in `output_dir`,
                or starts from the beginning if there is none.
            trial: The trial of a hyperparameter search, as for `Trainer`.
            ignore_keys_for_eval: Outputs of the model to leave out when evaluating, as for `Trainer`.
        """
        folder = Path(self.args.output_dir)
        checkpoint = processes.on_main(lambda: find_checkpoint(resume_from_checkpoint, folder))
        with use_threads(parallel=self._has_many_features()), library_bars(self.args.disable_tqdm):
            self.study_rows(checkpoint)
            if checkpoint:
                logger.info(f"Going on from {checkpoint}.")
            elif self.args.backbone_training == "first":
                resume = bool(resume_from_checkpoint)
                self.fine_tuning_seconds = fine_tuning.fine_tune_backbone(self, BaseTrainer, resume)
            self.data.forget_features()
            output = self.fit(checkpoint, trial, ignore_keys_for_eval)
        if self.args.backbone_training == "first":
            processes.on_main(lambda: shutil.rmtree(folder / fine_tuning.FOLDER, ignore_errors=True))
        if self.args.push_to_hub:
            self.push_to_hub()
        return output

    def plain_twin(self) -> AbstractContextManager[object] | None:
        """Return a context in which the model has the plain control's weights, if training produced them too."""
        return None

    def fit(self, checkpoint: str | None, *rest: object, **named: object) -> TrainOutput:
        """Do the method's own part of `train`."""
        self.terms = TermLog(self.note_terms)
        with self.data.model.resting_backbone() if self.data.cached else nullcontext():
            return super().train(checkpoint, *rest, **named)

    @property
    def pooled_batch_size(self) -> int:
        """The rows of one forward pass, over all processes."""
        return self._train_batch_size * (1 if self.accelerator.split_batches else processes.world_size())

    def get_train_dataloader(self) -> DataLoader:
        if self.train_dataset is None:
            raise UserError("Training needs a train_dataset.")
        strata = self.drawn_strata()
        batches = self.data.batches(self.train_dataset, "train")
        if (carried := self.batch_strata(strata)) is not None:
            batches.arrays[STRATA] = carried
        if self.data.cached:
            self._ready_heads(batches.arrays["features"])
        return self._training_loader(batches, strata)

    def _training_loader(self, batches: Batches, strata: np.ndarray) -> DataLoader:
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        sampler = StreamSampler(strata, self.pooled_batch_size * args.gradient_accumulation_steps, seed)
        self._epoch_keeper.sampler = sampler
        if args.augment and not self.data.cached:
            batches.augment_by = sampler
        return self._loader(batches, self._train_batch_size, sampler)

    def get_eval_dataloader(self, eval_dataset: Dataset = None) -> DataLoader:
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        if rows is None:
            raise UserError("Evaluation needs an eval_dataset.")
        rows = self.eval_dataset[rows] if isinstance(rows, str) else self._labelled(rows)
        return self._loader_for_scoring(rows, "validation", with_labels=True)

    def get_test_dataloader(self, test_dataset: Dataset) -> DataLoader:
        labelled = find_column("label", column_names(test_dataset)) is not None
        labelled = labelled and int(self.data.rows(test_dataset).labels(self.data.classes, "test").min()) >= 0
        return self._loader_for_scoring(test_dataset, "test", labelled)

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Evaluate as `Trainer` does, and add the metrics that need the rows' groups or environments."""
        # `evaluate` asks for the loss alone whenever there is no `compute_metrics`, unaware of our metrics.
        loss_only = bool(prediction_loss_only) and not (description == "Evaluation" and self.compute_metrics is None)
        with self._threads_for_steps():
            output = super().evaluation_loop(dataloader, description, loss_only, ignore_keys, metric_key_prefix)
        logits = output.predictions[0] if isinstance(output.predictions, tuple) else output.predictions
        if output.label_ids is not None and self.preprocess_logits_for_metrics is None:
            labels = output.label_ids.reshape(-1).astype(np.int64)
            added = self.score(two_sided(torch.from_numpy(logits).float()), labels, self._scored_rows)
            for name, value in added.items():
                output.metrics.setdefault(f"{metric_key_prefix}_{name}", value)
        return output

    def score(self, logits: Tensor, labels: np.ndarray, rows: Dataset) -> dict[str, float]:
        """Return the metrics that every evaluation reports."""
        scores = score_model(logits.argmax(-1).numpy(), labels, self.data.groups(rows, labels))
        return scores.model_dump(exclude={"groups"}, exclude_unset=True)

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        if self.args.decay_all_parameters:
            return [name for name, _ in model.named_parameters()]
        return super().get_decay_parameter_names(model)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """Give a backbone that trains under heads its own learning rate."""
        fresh = self.optimizer is None
        optimizer, rate = super().create_optimizer(model), self.args.backbone_learning_rate
        under_heads = isinstance(self.data.model, EncoderModel) and self.data.model.backbone is not None
        if fresh and rate is not None and under_heads and not self.data.cached:
            slow = set(self.data.model.get_submodule("backbone").parameters())
            for group in list(optimizer.param_groups):
                weights = group["params"]
                group["params"] = [weight for weight in weights if weight not in slow]
                optimizer.add_param_group(group | {"params": [w for w in weights if w in slow], "lr": rate})
        return optimizer

    def is_finished(self) -> bool:
        """Say whether no update is left to make."""
        return self.state.global_step >= self.state.max_steps

    def _run_epoch(self, *arguments: object, **named: object) -> None:
        if self.is_finished():  # Trainer would make one more update when it resumes from the last checkpoint.
            self.control.should_training_stop = True
        else:
            with self._threads_for_steps():
                super()._run_epoch(*arguments, **named)

    def _threads_for_steps(self) -> AbstractContextManager[None]:
        return threads_for(self.data.model.bank if self.data.cached else self.model)

    def _has_many_features(self) -> bool:
        width = self.data.model.config.num_features if self.data.cached else 0
        return self.train_dataset is not None and len(self.train_dataset) * width >= _FEWEST_PARALLEL_FEATURES

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor | None:
        """Measure the gradient only on steps that log it: for small heads this is a good part of a step."""
        logged = (self.state.global_step + 1) % max(1, self.state.logging_steps) == 0
        return super()._get_grad_norm(model, grad_norm) if logged else grad_norm

    def _maybe_log_save_evaluate(self, *arguments: object, **named: object) -> None:
        control = self.control
        if control.should_log or control.should_evaluate or control.should_save or control.should_training_stop:
            self.terms.read()
        if control.should_evaluate or control.should_save or control.should_training_stop:  # Evaluating may save too.
            require_finite_weights(self.model, self.state.global_step)
        self.log_save_evaluate(*arguments, **named)

    def log_save_evaluate(self, *arguments: object, **named: object) -> None:
        """Do what `control` asks for, once the weights are known to be finite."""
        super()._maybe_log_save_evaluate(*arguments, **named)

    def _check_model(self) -> None:
        model = self.data.model
        if self.args.backbone_training != "joint" and not isinstance(model, MultiHeadModel):
            raise UserError("backbone_training must be joint, unless the model is a MultiHeadModel.")
        if self.args.backbone_training == "first" and model.backbone is None:
            raise UserError("backbone_training is first, but heads on raw pixels have no backbone to train.")
        if getattr(getattr(model, "config", None), "problem_type", None) not in (None, "single_label_classification"):
            raise UserError(
                f"The model's problem_type is {model.config.problem_type}, but rows must have one class each."
            )
        adapted = isinstance(model, MultiHeadModel) and model is not self.model
        if adapted and (self.data.cached or not any(weight.requires_grad for weight in model.bank.parameters())):
            raise UserError("PEFT on a MultiHeadModel needs backbone_training='joint' and modules_to_save=['bank'].")

    def _labelled(self, rows: Dataset) -> Dataset:
        if isinstance(rows, dict):
            return {name: self.data.labelled(part, name) for name, part in rows.items()}
        return self.data.labelled(rows, "validation")

    def _ready_heads(self, features: np.ndarray) -> None:
        """Freeze the backbone, and centre its features. Pixels share a scale already, so theirs stays."""
        model = self.data.model
        mean, variance = feature_statistics(features)
        if model.backbone is not None:
            model.backbone.requires_grad_(False)
        model.bank.set_statistics(mean, 1.0 if model.backbone is None or variance == 0 else variance)

    def _loader_for_scoring(self, rows: Dataset, name: str, with_labels: bool) -> DataLoader:
        self._scored_rows = rows
        return self._loader(self.data.batches(rows, name, with_labels), self.args.eval_batch_size)

    def _loader(self, batches: Batches, batch_size: int, sampler: StreamSampler | None = None) -> DataLoader:
        args = self.args
        workers = 0 if batches.rows is None else args.dataloader_num_workers  # Workers only slow cached features.
        pinned = args.dataloader_pin_memory and args.device.type == "cuda"
        self.accelerator.dataloader_config.non_blocking |= pinned  # A blocking copy waits for the previous step.
        options = {"sampler": sampler, "collate_fn": as_it_is, "num_workers": workers, "pin_memory": pinned}
        if workers and batches.augment_by is not None:
            batches.augment_by.share_epoch()
        if workers:
            options |= {
                "worker_init_fn": partial(seed_worker, num_workers=workers, rank=args.process_index),
                "persistent_workers": args.dataloader_persistent_workers and sampler is not None,
                "prefetch_factor": args.dataloader_prefetch_factor,
                "multiprocessing_context": args.dataloader_multiprocessing_context,
            }
        return self.accelerator.prepare(DataLoader(batches, batch_size, **options))


class _EpochKeeper(TrainerCallback):
    """Tells the sampler the epoch, which Accelerate fails to do when several processes resume."""

    sampler: StreamSampler

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self.updates_per_epoch = len(others["train_dataloader"]) // args.gradient_accumulation_steps

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self.sampler.set_epoch(state.global_step // self.updates_per_epoch)
