"""GroupDRO: training for the worst group."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.utils import ModelOutput

from hf_divbias import processes
from hf_divbias.data.columns import column_names, find_column
from hf_divbias.errors import UserError
from hf_divbias.hub.model_card import CardFacts
from hf_divbias.objectives.group_dro import group_dro_step
from hf_divbias.objectives.irm import two_sided
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.config import BaseConfig, setting
from hf_divbias.training.methods import Method

_WEIGHTS = "group_weights.safetensors"
_MAX_LOGGED_GROUPS = 32


@dataclass
class GroupDROConfig(BaseConfig):
    """The arguments of `GroupDROTrainer`: those of `TrainingArguments`, and the following.

    Args:
        group_column: Groups are label × this column. Default: the column called `group`.
        environment_column: Used where there is no group column. `auto` infers two environments instead.
        group_step_size: How fast weight shifts to the groups with high risk.

    Example:
        >>> GroupDROConfig("out", group_column="source", group_step_size=0.05).sampling
        'groups'
    """

    group_step_size: float = setting(0.01, "How fast GroupDRO shifts weight to the groups with high risk.", least=0)

    def __post_init__(self) -> None:
        self.sampling = self.sampling or "groups"
        super().__post_init__()


class GroupDROTrainer(BaseTrainer):
    """A `Trainer` for any classification model that weights each group, label × `group_column`, by its risk.

    The environment stands in for a missing group column. Several processes pool their rows, so all hold the same
    weights. Under gradient accumulation the weights move with each micro-batch.

    Args:
        model: Any text or image classification model.
        args: A `GroupDROConfig`.
        train_dataset: Labelled rows with a group or an environment column.
        **named: All other arguments of `Trainer`, except `compute_loss_func`.

    Attributes:
        log_weights: The logarithm of each group's weight, in the order of `groups.names`.

    Example:
        >>> from datasets import Dataset
        >>> from transformers import BertConfig, BertForSequenceClassification, PrinterCallback
        >>> sizes = BertConfig(vocab_size=4, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
        >>> rows = Dataset.from_dict({"input_ids": [[1], [2]] * 8, "label": [0, 1] * 8, "site": [*"aabb"] * 4})
        >>> args = GroupDROConfig("out", group_column="site", max_steps=2, disable_tqdm=True)
        >>> trainer = GroupDROTrainer(BertForSequenceClassification(sizes), args, train_dataset=rows)
        >>> trainer.remove_callback(PrinterCallback)
        >>> trainer.train().global_step
        2
    """

    config_class = GroupDROConfig

    @property
    def uses_environments(self) -> bool:
        return not self.inference_problem

    def batch_strata(self, strata: np.ndarray) -> np.ndarray | None:
        self.log_weights = torch.zeros(len(self.groups.names), device=self.args.device).log_softmax(0)
        return self.groups.codes if self.uses_environments else None

    def strata(self) -> np.ndarray:
        if not self.uses_environments:
            return super().strata()
        rows = self.train_dataset
        own = self.infers_environments or find_column("environment", column_names(rows), self.args.environment_column)
        if not own and not find_column("group", column_names(rows), self.args.group_column):
            raise UserError(
                f"No group column was found among: {', '.join(column_names(rows))}. Name it with --group_column, or "
                "have groups inferred with --environment_column auto."
            )
        self.groups = self.training_groups()
        return super().strata()

    def compute_terms(
        self, output: ModelOutput, labels: Tensor, strata: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if strata is None:
            return super().compute_terms(output, labels, strata)
        smoothing, logits = self.args.label_smoothing_factor, two_sided(output["logits"].float())
        risks = processes.pooled(
            nn.functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
        )
        groups = processes.pooled(strata)
        loss, self.log_weights = group_dro_step(risks, groups, self.log_weights, self.args.group_step_size)
        names = self.groups.names if len(self.groups.names) <= _MAX_LOGGED_GROUPS else ()
        weights = {f"weight/{name}": value for name, value in zip(names, self.log_weights.exp(), strict=False)}
        return loss, {"risk": risks.detach().mean(), **weights}

    def save_method_state(self, checkpoint: Path) -> None:
        super().save_method_state(checkpoint)
        save_file({"log_weights": self.log_weights}, checkpoint / _WEIGHTS)

    def load_method_state(self, checkpoint: Path) -> None:
        self.log_weights = load_file(checkpoint / _WEIGHTS)["log_weights"].to(self.args.device)

    def card_facts(self) -> CardFacts:
        if not self.uses_environments:
            return CardFacts(method="erm", settings=self.own_settings("sampling"))
        return CardFacts(method="group_dro", settings=self.own_settings("group_step") | self.own_settings("sampling"))


GROUP_DRO = Method(
    GroupDROTrainer,
    "trained with GroupDRO",
    about="""GroupDRO: training shifts weight towards the groups with the highest loss.

Sagawa, Koh, Hashimoto and Liang, "Distributionally Robust Neural Networks for Group Shifts", ICLR 2020.""",
    with_environments=True,
)
