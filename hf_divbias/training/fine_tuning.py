"""Fine-tuning of a backbone before it is frozen. The result is cached, so that runs of heads share it."""

import copy
import hashlib
import logging
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path

import numpy as np
from datasets import Dataset
from safetensors.torch import load_model, save_model
from torch import nn
from transformers import IntervalStrategy, PrinterCallback, set_seed
from transformers.trainer_utils import SaveStrategy, SchedulerType

from hf_divbias import processes
from hf_divbias.data.rows import subset
from hf_divbias.disk import cache_folder, cache_key, lock, require_shared, staged
from hf_divbias.errors import UserError
from hf_divbias.features.store import backbone_identity
from hf_divbias.heads.control import fit_control, rare_classes_first
from hf_divbias.training.averaging import WeightAverage
from hf_divbias.training.config import FINE_TUNING_RATE, BaseConfig
from hf_divbias.training.strata import StrataTrainer

logger = logging.getLogger(__name__)

FOLDER = "finetuning"

_FORMAT = 1
_FEWEST_HEAD_ROWS, _HEAD_ROWS_PER_CLASS = 512, 32  # The head needs only a good start.
# Prefixes of the settings that do not affect the weights. Changing any other setting makes a new cache entry.
_IDLE = (
    *("output_dir", "run_name", "resume_", "save_", "log", "report_to", "disable_tqdm", "hub_", "push_to_hub"),
    *("backbone_", "eval_", "do_", "per_device_eval_", "feature_precision", "dataloader_num", "dataloader_p"),
    *("local_rank", "project", "trackio_", "environment_column", "group_column"),
)


def fine_tune_backbone(trainer: StrataTrainer, plain_trainer: type, resume: bool) -> float:
    """Train the backbone under a linear head that is then thrown away, and return the seconds that this took."""
    args, model, seconds = _plain_arguments(trainer.args), trainer.data.model, 0.0
    validation = _validation(trainer) if args.backbone_checkpoints else None
    collator = trainer.data_collator if trainer.data.own_collator else None
    set_seed(args.seed)
    probe = model.with_plain_head().requires_grad_()
    plain = plain_trainer(probe, args, collator, trainer.train_dataset, validation, trainer.processing_class)
    if PrinterCallback not in map(type, trainer.callback_handler.callbacks):  # Print the loss only if that one does.
        plain.remove_callback(PrinterCallback)
    plain.inferred, plain.held_out = trainer.inferred, trainer.held_out
    path = processes.on_main(lambda: cache_folder("backbones") / f"{_key(plain)}.safetensors")
    with ExitStack() as held:
        processes.on_main(lambda: held.enter_context(lock(path)) and None)
        if processes.on_main(path.exists):
            logger.info("Taking the fine-tuned backbone from the cache.")
            load_model(model.backbone, require_shared(path))
        else:
            if args.backbone_head_first:
                _fit_head(trainer, probe.layers[0])
            if args.backbone_averaging:
                plain.add_callback(WeightAverage(model.backbone, args.backbone_averaging))
            logger.info("Fine-tuning the backbone.")
            seconds = plain.train(resume).metrics["train_runtime"]
            if validation is not None:
                step, accuracy = plain.state.best_global_step, plain.state.best_metric
                logger.info(f"Kept the backbone of step {step}, with {accuracy:.1%} on validation.")
            processes.on_main(lambda: _save(model.backbone, path))
    set_seed(trainer.args.seed)  # The heads train alike, wherever the backbone came from.
    return seconds


def _fit_head(trainer: StrataTrainer, layer: nn.Linear) -> None:
    """Fit the head on frozen features, since a random one would distort them (Kumar et al., ICLR 2022)."""
    data, classes = trainer.data, layer.out_features
    labels = data.labels(trainer.train_dataset, "train")
    usable = np.flatnonzero(trainer.drawn_strata() >= 0)
    indices = np.sort(
        usable[rare_classes_first(labels[usable])[: max(_FEWEST_HEAD_ROWS, _HEAD_ROWS_PER_CLASS * classes)]]
    )
    data.forget_features()
    features = data.features(subset(trainer.train_dataset, indices), "a sample of train")
    ((weight, bias),) = processes.on_main(lambda: fit_control(features, labels[indices], classes)[0].layers())
    layer.load_state_dict({"weight": weight, "bias": bias})


def _plain_arguments(given: BaseConfig) -> BaseConfig:
    args = copy.copy(given)
    args.output_dir = str(Path(given.output_dir, FOLDER))
    rate, head_rate = given.backbone_learning_rate or FINE_TUNING_RATE, given.backbone_head_learning_rate
    args.backbone_training, args.learning_rate = "joint", head_rate or rate
    args.backbone_learning_rate = rate if head_rate else None
    args.num_train_epochs, args.max_steps = given.backbone_epochs, given.backbone_max_steps
    args.per_device_train_batch_size, args.max_grad_norm = given.backbone_batch_size, 1.0
    args.eval_strategy, args.load_best_model_at_end = IntervalStrategy.NO, False
    args.push_to_hub, args.report_to, args.metric_for_best_model, args.greater_is_better = False, [], None, None
    args.sampling = given.backbone_sampling or given.sampling
    if given.backbone_seed is not None:
        args.seed, args.data_seed = given.backbone_seed, None
    if given.backbone_averaging:  # The mean takes the place of the rate's decay.
        args.lr_scheduler_type, args.lr_scheduler_kwargs = SchedulerType.CONSTANT_WITH_WARMUP, {}
    if given.backbone_checkpoints:
        args.eval_strategy, args.save_strategy = IntervalStrategy.STEPS, SaveStrategy.STEPS
        args.eval_steps = args.save_steps = 1 / given.backbone_checkpoints - 1e-9  # Below 1, a share of all steps.
        args.load_best_model_at_end, args.metric_for_best_model, args.greater_is_better = True, "accuracy", True
        args.save_total_limit, args.eval_delay, args.eval_on_start = 2, 0, False
    return args


def _validation(trainer: StrataTrainer) -> Dataset:
    rows = trainer.eval_dataset
    rows = rows.get("validation") if isinstance(rows, dict) else rows
    if rows is None:
        raise UserError(
            "backbone_checkpoints needs rows like the training ones to choose on: --validation_file, a split called "
            "validation, or an eval_dataset (in a dict, under 'validation')."
        )
    return rows


def _key(plain: StrataTrainer) -> str:
    data, args = plain.data, plain.args
    numbers = hashlib.sha256(plain.drawn_strata().astype("int64").tobytes())
    splits = {"train": plain.train_dataset} | ({"validation": plain.eval_dataset} if args.backbone_checkpoints else {})
    for name, rows in splits.items():
        numbers.update(data.labels(rows, name).astype("int64").tobytes() + data.rows(rows).digest().encode())
    names = [one.name for one in fields(BaseConfig) if not one.name.startswith(_IDLE)]
    names += [f"backbone_{name}" for name in ("learning_rate", "checkpoints", "head_first", "averaging")]
    settings = {name: value for name, value in args.to_dict().items() if name in names}
    machine = processes.world_size(), args.device.type
    return cache_key(_FORMAT, backbone_identity(data.model), data.classes, numbers.hexdigest(), settings, machine)


def _save(backbone: nn.Module, path: Path) -> None:
    with staged(path) as draft:
        save_model(backbone, str(draft))
