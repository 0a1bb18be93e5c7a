"""Deep feature reweighting (DFR): the last layer, fitted again on rows in which all groups are equally large."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset
from transformers.trainer_utils import TrainOutput

from hf_divbias import processes
from hf_divbias.data.columns import Categories
from hf_divbias.data.roles import Role
from hf_divbias.errors import UserError, require_choice
from hf_divbias.features.affine import weighted_sum
from hf_divbias.heads.control import fit_logistic
from hf_divbias.hub.model_card import CardFacts
from hf_divbias.models.bank import Head, HeadBank
from hf_divbias.selection.rules import main_selection, selections_among
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.config import BaseConfig, new_default, setting
from hf_divbias.training.methods import Method

logger = logging.getLogger(__name__)

_SUBSETS, _MOST_ROWS = 10, 10_000


@dataclass
class DFRConfig(BaseConfig):
    """The arguments of `DFRTrainer`."""

    dfr_split: str | None = setting(
        None, "The rows that DFR fits on. Default: selection, or else validation under first, or else train."
    )
    dfr_strength: float = setting(0.01, "The weight of the L2 penalty in DFR's logistic regression.", least=0)

    backbone_training: str = new_default("backbone_training", "frozen")

    def __post_init__(self) -> None:
        if self.backbone_training == "joint":
            raise UserError("DFR refits the last layer on fixed features. Set backbone_training to frozen or first.")
        super().__post_init__()


class DFRTrainer(BaseTrainer):
    """Fits the one linear head of a `MultiHeadModel` on group-balanced subsets of `balancing_dataset`."""

    config_class = DFRConfig

    def __init__(self, *arguments: Any, balancing_dataset: Dataset, **named: Any) -> None:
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

    @classmethod
    def further_splits(cls, args: DFRConfig, splits: Mapping[str, Dataset]) -> dict[str, Dataset | None]:
        unseen = "validation" if args.backbone_training == "first" and "validation" in splits else "train"
        args.dfr_split = args.dfr_split or main_selection(selections_among(splits)) or unseen
        require_choice(
            "dfr_split", args.dfr_split, [name for name in splits if not Role.TEST.has(name) and name != Role.TARGET]
        )
        return {"balancing_dataset": splits[args.dfr_split]}

    def result_entries(self) -> dict[str, object]:
        return {"fitted_on": self.args.dfr_split}

    def fit(self, checkpoint: str | None, *rest: object, **named: object) -> TrainOutput:
        args, model, sizes = self.args, self.data.model, np.unique(self.groups.codes, return_counts=True)[1]
        logger.info(
            f"DFR fits on {args.dfr_split}: {len(sizes)} groups, of which the smallest has {sizes.min():,} rows."
        )
        features, began = self.data.features(self.rows, args.dfr_split), time.perf_counter()
        data = features, self.labels, self.groups.codes, len(self.data.classes)
        head = processes.on_main(lambda: fit_dfr(*data, args.dfr_strength, args.seed))
        model.bank = HeadBank.of([head], model.config.negative_slope, args.device)
        return TrainOutput(0, 0.0, {"train_runtime": time.perf_counter() - began})

    def card_facts(self) -> CardFacts:
        return CardFacts(method="dfr", settings=self.own_settings("dfr_"))


def fit_dfr(
    features: np.ndarray, labels: np.ndarray, groups: np.ndarray, classes: int, strength: float, seed: int
) -> Head:
    """Return the mean of the heads fitted on several balanced subsets, each as large as the smallest group allows."""
    rng, members = np.random.default_rng(seed), [np.flatnonzero(groups == group) for group in np.unique(groups)]
    size = min(*map(len, members), max(1, _MOST_ROWS // len(members)))
    fits = []
    for _ in range(1 if size * len(members) == len(labels) else _SUBSETS):
        indices = np.sort(np.concatenate([rng.choice(rows, size, replace=False) for rows in members]))
        fits.append(fit_logistic(features[indices], labels[indices], classes, strength))
    return weighted_sum(fits, [1 / len(fits)] * len(fits)).layers()


DFR = Method(
    DFRTrainer,
    "fitted on balanced rows (DFR)",
    about="""Deep feature reweighting (DFR): the last layer was fitted on rows in which all groups are equally large.

Kirichenko, Izmailov and Wilson, "Last Layer Re-Training is Sufficient for Robustness to Spurious Correlations",
ICLR 2023.""",
    fixed={"head_hidden_sizes": []},
)
