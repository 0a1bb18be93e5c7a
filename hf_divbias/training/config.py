"""The settings that all methods share."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from transformers import TrainingArguments

from hf_divbias.coercion import require_range, require_ranges, setting
from hf_divbias.errors import UserError, require_choice
from hf_divbias.features.store import PRECISIONS
from hf_divbias.hub.upload import Destination
from hf_divbias.processes import refuse_sharding
from hf_divbias.progress import can_show_bars

BACKBONE_TRAINING = ("frozen", "first", "joint")
SAMPLINGS = ("shuffled", "environments", "groups")
FINE_TUNING_RATE = 5e-5
_AVERAGED_SHARE = 0.5
_SHARDING = ("fsdp", "deepspeed", "parallelism_config")

# Heads on fixed features need a higher learning rate, and no gradient clipping, which would couple their updates.
HEAD_DEFAULTS = {"learning_rate": 3e-3, "per_device_train_batch_size": 64, "max_grad_norm": 0.0}
WHOLE_MODEL_DEFAULTS = {name: TrainingArguments.__dataclass_fields__[name].default for name in HEAD_DEFAULTS}
_LEAST = dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"], 1)
_LEAST |= dict.fromkeys(["learning_rate", "num_train_epochs", "seed", "data_seed", "weight_decay"], 0)
_HEAD_EPOCHS, _FEWEST_HEAD_UPDATES, MOST_HEAD_UPDATES = 20, 600, 3000


def head_updates(rows: int, batch_size: int) -> int:
    """Return the default length of training for heads on fixed features."""
    return min(max(_HEAD_EPOCHS * rows // batch_size, _FEWEST_HEAD_UPDATES), MOST_HEAD_UPDATES)


def new_default(name: str, default: object) -> Any:
    """Return an inherited field with another default and the same help."""
    owner = TrainingArguments if name in TrainingArguments.__dataclass_fields__ else BaseConfig
    return field(default=default, metadata=owner.__dataclass_fields__[name].metadata)


@dataclass
class BaseConfig(TrainingArguments):
    """`TrainingArguments`, plus the settings for sampling rows and for training the backbone.

    The learning rate, batch size, clipping and number of epochs default to `Trainer`'s values when a whole model is
    trained. Heads on fixed features take `HEAD_DEFAULTS` instead, and train for 20 epochs, but for at least 600 and at
    most 3,000 updates. Progress bars are off by default when the output is neither a terminal nor a notebook.
    """

    backbone_training: str = setting(
        "joint",
        "frozen (features are cached once), first (plain fine-tuning, then frozen) or joint (end to end). "
        "Default: by the method.",
    )
    backbone_learning_rate: float | None = setting(
        None, "The backbone's own rate under first (5e-5 if unset) and, where heads sit on it, under joint.", least=0
    )
    backbone_head_learning_rate: float | None = setting(
        None,
        "The rate of the linear head that the fine-tuning under first throws away. Default: the backbone's.",
        least=0,
    )
    backbone_epochs: float = setting(3.0, "The length of the fine-tuning under first.", least=0)
    backbone_max_steps: int = setting(-1, "If positive, overrides backbone_epochs.")
    backbone_batch_size: int = setting(32, "Rows for each device in the fine-tuning under first.", least=1)
    backbone_seed: int | None = setting(
        None,
        "The seed of the fine-tuning under first, so that runs of several seeds can share it. Default: seed.",
        least=0,
    )
    backbone_sampling: str | None = setting(None, "How the fine-tuning under first draws rows. Default: as sampling.")
    backbone_checkpoints: int = setting(
        0, "Under first, score validation so many times and keep the best backbone. 0 keeps the last.", least=0
    )
    backbone_head_first: bool = setting(
        True, "Under first, fit the linear head on frozen features before the backbone starts to move."
    )
    backbone_averaging: float | None = setting(
        None,
        "Under first, the share of the last updates whose weights are averaged, at a constant rate. "
        "Default: 0.5, or 0 with backbone_checkpoints.",
        least=0,
    )
    augment: bool = setting(False, "Crop, flip and recolour training images at random while the backbone trains.")
    feature_precision: str = setting(
        "auto", "float32 or bfloat16, for frozen features. auto takes bfloat16 where the hardware gains from it."
    )
    sampling: str | None = setting(
        None, "shuffled, or balanced over environments or over groups (label × group_column). Default: by the method."
    )
    environment_column: str | None = setting(
        None, "Default: the column called environment, env or domain. auto infers two environments."
    )
    group_column: str | None = setting(None, "Groups are label × this column. Default: the column called group.")
    freeze_batch_norm: bool = setting(False, "Keep the running statistics of batch normalisation as they are.")
    decay_all_parameters: bool = setting(False, "Apply weight_decay to biases and normalisation layers too.")

    learning_rate: float | None = new_default("learning_rate", None)
    per_device_train_batch_size: int | None = new_default("per_device_train_batch_size", None)
    max_grad_norm: float | None = new_default("max_grad_norm", None)
    num_train_epochs: float | None = new_default("num_train_epochs", None)
    per_device_eval_batch_size: int = new_default("per_device_eval_batch_size", 32)
    logging_nan_inf_filter: bool = new_default("logging_nan_inf_filter", False)

    def __post_init__(self) -> None:
        self.left_open = [name for name in (*HEAD_DEFAULTS, "num_train_epochs") if getattr(self, name) is None]
        defaults = self.open_defaults(self.backbone_training != "joint") | {"num_train_epochs": 3.0}
        for name in self.left_open:
            setattr(self, name, defaults[name])
        require_choice("backbone_training", self.backbone_training, BACKBONE_TRAINING)
        require_choice("feature_precision", self.feature_precision, PRECISIONS)
        self.sampling = self.sampling or "shuffled"
        require_choice("sampling", self.sampling, SAMPLINGS)
        require_choice("backbone_sampling", self.backbone_sampling or self.sampling, SAMPLINGS)
        require_ranges(self)
        if self.backbone_averaging is None:
            self.backbone_averaging = 0.0 if self.backbone_checkpoints else _AVERAGED_SHARE
        if self.backbone_averaging > 1:
            raise UserError(f"backbone_averaging is {self.backbone_averaging}, but is a share, from 0 to 1.")
        if self.backbone_averaging and self.backbone_checkpoints:
            raise UserError("backbone_averaging and backbone_checkpoints each choose the backbone. Set one to 0.")
        for name, least in _LEAST.items():
            if getattr(self, name) is not None:
                require_range(name, getattr(self, name), least)
        self.refuse_unsupported()
        if self.disable_tqdm is None and not can_show_bars():
            self.disable_tqdm: bool = True
        if self.bf16 and not torch.accelerator.is_available():
            self.use_cpu = True  # Or transformers refuses bfloat16, which a CPU can do.
        super().__post_init__()

    def refuse_unsupported(self) -> None:
        """Refuse the settings of `TrainingArguments` that our trainers cannot follow."""
        refuse_sharding(f"the setting {name}" for name in _SHARDING if getattr(self, name))
        if self.train_sampling_strategy != "random":
            raise UserError("train_sampling_strategy has no effect here. The setting sampling orders the rows.")
        if self.prediction_loss_only:
            raise UserError("prediction_loss_only must be false, since every evaluation reports accuracy by group.")
        if self.push_to_hub and self.hub_strategy in ("checkpoint", "all_checkpoints"):
            raise UserError("hub_strategy asks to upload checkpoints, but only the final model is sent. Set it to end.")

    @property
    def n_gpu(self) -> int:
        """One at most, or `Trainer` would multiply the batch sizes and wrap the model in `DataParallel`.

        That joins outputs along their first dimension, which for a bank is the heads, and drops the statistics that
        its replicas track. Several GPUs are used through a launcher.
        """
        return min(self.visible_gpus, 1)

    @property
    def visible_gpus(self) -> int:
        """The GPUs that `Trainer` would use in this process."""
        return super().n_gpu

    @classmethod
    def open_defaults(cls, fixed_features: bool) -> dict[str, float]:
        """Return the defaults of the settings that depend on whether the features are fixed."""
        return HEAD_DEFAULTS if fixed_features else WHOLE_MODEL_DEFAULTS

    def for_pixels(self) -> Self:
        """Return a copy for heads on raw pixels, which are fixed features whatever `backbone_training` says."""
        args = copy.copy(self)
        for name in self.left_open:
            if getattr(self, name) == WHOLE_MODEL_DEFAULTS.get(name):
                setattr(args, name, HEAD_DEFAULTS[name])
        return args

    def destination(self) -> Destination:
        """Return where uploads go. As in `Trainer`, the repository is named after `output_dir` unless it is given."""
        name = self.hub_model_id or Path(self.output_dir).absolute().name
        return Destination(name, self.hub_private_repo, self.hub_revision, self.hub_token)
