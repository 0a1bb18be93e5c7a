"""DFR as a method of its own."""

import logging
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers.trainer_utils import TrainOutput

from hf_divbias import processes
from hf_divbias.data.columns import Categories
from hf_divbias.errors import UserError
from hf_divbias.heads.dfr import STRENGTH, fit_dfr
from hf_divbias.heads.linear import Space
from hf_divbias.hub.model_card import CardFacts
from hf_divbias.models.bank import HeadBank
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.config import BaseConfig, new_default, setting

logger = logging.getLogger(__name__)


@dataclass
class DFRConfig(BaseConfig):
    """The arguments of `DFRTrainer`."""

    dfr_split: str | None = setting(
        None, "The rows that DFR fits on. Default: selection, or else validation under first, or else train."
    )
    dfr_strength: float = setting(STRENGTH, "The weight of the L2 penalty in DFR's logistic regression.")

    backbone_training: str = new_default("backbone_training", "frozen")

    def __post_init__(self) -> None:
        self.require_at_least(0, "dfr_strength")
        if self.backbone_training == "joint":
            raise UserError("DFR refits the last layer on fixed features. Set backbone_training to frozen or first.")
        super().__post_init__()


class DFRTrainer(BaseTrainer):
    """Fits the one linear head of a `MultiHeadModel` on group-balanced subsets of `balancing_dataset`."""

    config_class = DFRConfig

    def __init__(self, *arguments: Any, balancing_dataset: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        rows, name = balancing_dataset, self.args.dfr_split
        self.rows, self.labels = rows, self.data.labels(rows, name)
        if missing := np.setdiff1d(self.data.labels(self.train_dataset, "train"), self.labels).tolist():
            raise UserError(
                f"DFR is to fit on {name}, which has no row of the class {self.data.classes[missing[0]]!r}. Add some, "
                "or name other rows with dfr_split."
            )
        if name == "train" and self.data.categories(rows, "group") is None:
            raise UserError(
                "DFR needs rows in which the shortcut fails: name a column of the training rows that marks it with "
                "group_column, or give a few labelled rows from where the model will be used as selection_file."
            )
        self.groups: Categories = self.data.groups(rows, self.labels)

    def fit(self, checkpoint: str | None, *rest: Any, **named: Any) -> TrainOutput:
        args, model, sizes = self.args, self.data.model, np.unique(self.groups.codes, return_counts=True)[1]
        logger.info(
            f"DFR fits on {args.dfr_split}: {len(sizes)} groups, of which the smallest has {sizes.min():,} rows."
        )
        features, began = self.data.features(self.rows, args.dfr_split), time.perf_counter()
        data = features, self.labels, self.groups.codes, len(self.data.classes)
        head = processes.on_main(lambda: fit_dfr(Space.of(features), *data, args.dfr_strength, args.seed))
        model.bank = HeadBank.of([head], model.config.negative_slope, args.device)
        return TrainOutput(0, 0.0, {"train_runtime": time.perf_counter() - began})

    def card_facts(self) -> CardFacts:
        return CardFacts(method="dfr", settings=self.own_settings("dfr_"))
