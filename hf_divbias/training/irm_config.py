"""The settings of IRM and V-REx."""

from dataclasses import dataclass

from hf_divbias.data.columns import asks_to_infer
from hf_divbias.errors import UserError, require_choice
from hf_divbias.objectives.irm import PENALTY_FORMS
from hf_divbias.training.config import BaseConfig, setting
from hf_divbias.training.stopping import STOPPING_RULES

LAST, ALL = "last", "all"
DEFAULT_WEIGHTS = {LAST: 10_000.0, ALL: 100.0}

_MOST_HELD_OUT = 0.5


@dataclass
class IRMConfig(BaseConfig):
    """The arguments of `IRMTrainer`: those of `TrainingArguments`, and the following.

    `per_device_train_batch_size` counts the rows of all environments together.

    Args:
        environment_column: Default: the column called `environment`, `env` or `domain`. `auto` infers two.
        penalty_weight: λ. 0 is plain training. Default: 10,000 for the last layer, and 100 for all layers.
        penalty_layers: `last` trains plainly and then refits the last layer. `all` penalises every batch.
        penalty_rows: Under `last`, the most training rows that the layer is fitted to.
        penalty_held_out: Under `last`, the share of the training rows that is kept out of training, for the layer to
            be fitted to. Default: 0.2 if the backbone would see rows twice or more, and there are enough of them.
        penalty_form: `per_class`, `scalar`, `unbiased` or `variance` (V-REx); see `objectives.irm_penalty`.
        penalty_warmup_steps: Under `all`, the updates before λ applies. Below 1, a share of all updates.
        penalty_warmup_weight: The penalty's weight during the warm-up.
        divide_by_penalty_weight: Divide the loss by λ where that is above 1.
        reset_optimizer_at_switch: Clear the optimiser's state when the warm-up ends.
        early_stopping: Under `all`: `none`, `strict` or `tolerant`.
        early_stopping_patience: The bad validation rounds in a row that end a phase.

    Example:
        >>> args = IRMConfig("out", environment_column="site")
        >>> args.penalty_layers, args.penalty_weight
        ('last', 10000.0)
    """

    penalty_weight: float | None = setting(
        None, "λ, the weight of the penalty. 0 is plain training. Default: 10,000, or 100 for all layers.", least=0
    )
    penalty_layers: str | None = setting(
        None,
        "last (plain training, then the last layer fitted to many rows at once) or all (batch by batch, as published). "
        "Default: last, unless a warm-up or early_stopping is set.",
    )
    penalty_rows: int = setting(20_000, "Under last, the most training rows that the layer is fitted to.", least=2)
    penalty_held_out: float | None = setting(
        None,
        "Under last, the share of the training rows that is kept out of training, for the layer to be fitted to. "
        "Default: 0.2 if the backbone would see rows twice or more, and there are enough of them; otherwise 0.",
        least=0,
    )
    penalty_form: str = setting(
        "per_class", "per_class (a multiplier for each class), scalar, unbiased or variance (V-REx)."
    )
    penalty_warmup_steps: float | None = setting(
        None, "Under all, optimiser steps before λ applies; below 1, a share of all steps. Default: 0.5.", least=0
    )
    penalty_warmup_weight: float = setting(1.0, "The weight during the warm-up, unless λ is lower.", least=0)
    divide_by_penalty_weight: bool = setting(True, "Divide the loss by the penalty's weight where that is above 1.")
    reset_optimizer_at_switch: bool = setting(False, "Clear the optimiser's state when the warm-up ends.")
    early_stopping: str = setting("none", "none, strict or tolerant: two-phase stopping on the validation rows.")
    early_stopping_patience: int = setting(5, "Bad rounds in a row that end a phase.", least=1)

    def __post_init__(self) -> None:
        require_choice("penalty_form", self.penalty_form, PENALTY_FORMS)
        require_choice("early_stopping", self.early_stopping, STOPPING_RULES)
        stops = self.early_stopping != "none"
        warms = (
            self.penalty_warmup_steps is not None or self.penalty_warmup_weight != 1 or self.reset_optimizer_at_switch
        )
        self.layers_given, self.weight_given = self.penalty_layers is not None, self.penalty_weight is not None
        self.penalty_layers = self.penalty_layers or (ALL if stops or warms else LAST)
        require_choice("penalty_layers", self.penalty_layers, DEFAULT_WEIGHTS)
        if self.penalty_weight is None:
            self.penalty_weight = DEFAULT_WEIGHTS[self.penalty_layers]
        if self.penalty_warmup_steps is None:
            self.penalty_warmup_steps = 0.5
        batchwise = bool(self.penalty_weight) and self.penalty_layers == ALL
        named = bool(self.penalty_weight or self.environment_column) and not asks_to_infer(self.environment_column)
        if self.sampling is None and (batchwise or named):
            self.sampling = "environments"
        if batchwise and self.sampling != "environments":
            raise UserError(
                "The penalty on all layers needs every environment in every batch. Set sampling to environments."
            )
        if stops and self.penalty_weight and not batchwise:
            raise UserError(
                "early_stopping ends the phases of penalty_layers all. Under last, use load_best_model_at_end."
            )
        if (self.penalty_held_out or 0) > _MOST_HELD_OUT:
            raise UserError(f"penalty_held_out is a share of the training rows, and at most {_MOST_HELD_OUT}.")
        if self.penalty_held_out and batchwise:
            raise UserError("penalty_held_out keeps rows for the last layer, so it needs penalty_layers last.")
        if stops and self.load_best_model_at_end:
            raise UserError("early_stopping and load_best_model_at_end each choose the final weights. Set only one.")
        super().__post_init__()
