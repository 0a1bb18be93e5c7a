"""The default method: a control and a few candidate heads on fixed features, with no gradient step."""

import copy
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from datasets import Dataset
from transformers.trainer_utils import TrainOutput

from hf_divbias import processes
from hf_divbias.data.columns import column_names, read_categories, require_column
from hf_divbias.data.rows import as_dataset, stored_rows
from hf_divbias.errors import UserError
from hf_divbias.heads.blind import check_cue
from hf_divbias.heads.control import fit_control
from hf_divbias.heads.kind import Columns, FitData, LabelledRows, NamedCue, Provenance, Texts
from hf_divbias.heads.pool import KINDS, Pool, get_kind
from hf_divbias.heads.trained import Plain
from hf_divbias.hub.model_card import CardFacts
from hf_divbias.models.bank import Head
from hf_divbias.models.multi_head import CONTROL, MultiHeadModel
from hf_divbias.models.no_bias import constant_direction
from hf_divbias.training.adapt_config import AdaptConfig
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.config import BaseConfig
from hf_divbias.training.methods import Method


class AdaptTrainer(BaseTrainer):
    """Extracts features, and fits the pool of heads that the `Adapter` starts from.

    Args:
        target_dataset: Unlabelled rows from where the model will be used.
    """

    config_class = AdaptConfig

    def __init__(self, *arguments: Any, target_dataset: Dataset | None = None, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._check_heads()
        self.args, self.target_dataset = copy.copy(self.args), target_dataset
        if self.own_head() and self.args.feature_precision == "auto":  # Or its answers would not be quite its own.
            self.args.feature_precision = "float32"
        self._control_details: dict[str, object] = {}
        self._stand_ins = False
        self._given_control: Head | None = None
        if self.args.ignores and self.train_dataset is not None:
            check_cue(self._cue(), self.data.labels(self.train_dataset, "train"), self.data.sampler(self.train_dataset))

    @classmethod
    def further_splits(cls, args: BaseConfig, splits: Mapping[str, Dataset]) -> dict[str, Dataset | None]:
        return {"target_dataset": splits.get("target")}

    @property
    def pool(self) -> Pool:
        """All of the model's heads."""
        return Pool(self.data.model, self.provenance())

    def take_stand_ins(self, rows: Dataset, control: Head | None = None) -> None:
        """Take target rows with a classifier's answers as the training rows. They give no candidate heads.

        Args:
            control: The head that the names of the classes give, if that is the classifier.
        """
        self.train_dataset, self._stand_ins, self._given_control = rows, True, control

    def fit(self, checkpoint: str | None, *rest: object, **named: object) -> TrainOutput:
        """Fit the control, and add the heads that need no selection label."""
        self.data.model.set_added_heads({}, {})
        output, began = self._train_bank(checkpoint, *rest, **named), time.perf_counter()
        if own := self.own_head():
            self.data.model.bank.set_head(0, own)
            self._control_details = {"own": True}
            if not (config := self.data.model.config).classifier_bias:
                train = self.data.values(self.train_dataset, "train")
                config.constant_direction = constant_direction(train, self._target_features())
        elif self._given_control:
            self.data.model.bank.set_head(0, self._given_control)
        elif self.args.automatic:
            self._fit_control()
        if self._stand_ins:
            self._control_details["start"] = "names" if self._given_control else "model"
        pool = self.pool
        if not self._stand_ins and any(self.args.wants(get_kind(name)) for name in KINDS):
            fitted = pool.fit(self._fit_data(), self.args.wants)
            for kind, candidates in processes.on_main(lambda: fitted).items():
                pool.add(kind, candidates)
            pool.model.config.selected_head = pool.base
        output.metrics["train_runtime"] += time.perf_counter() - began
        return output

    def provenance(self) -> dict[str, Provenance]:
        shared = {} if self.data.cached else {"shares_backbone": True}
        return {CONTROL: Plain.provenance(self._control_details | shared)}

    def result_entries(self) -> dict[str, object]:
        return {"selecting": self.args.selecting()}

    def card_facts(self) -> CardFacts:
        names = () if self._stand_ins else ("backbone_training", "target_heads", "word_head")
        settings = {name: getattr(self.args, name) for name in names}
        return CardFacts(method="adapt", settings=settings, head=self.data.model.config.selected_head)

    def _check_heads(self) -> None:
        if not isinstance(self.data.model, MultiHeadModel) or not self.data.cached:
            raise UserError("The method adapt needs fixed features. Set backbone_training to frozen or first.")

    def _train_bank(self, checkpoint: str | None, *rest: object, **named: object) -> TrainOutput:
        """There is nothing to train. Extract the features, so that their time is not counted as training."""
        self._with_features(self.train_dataset, "train"), self._target_features()
        return TrainOutput(0, 0.0, {"train_runtime": 0.0})

    def _with_features(self, rows: Dataset | None, name: str) -> LabelledRows:
        if rows is None:
            raise UserError("Selection compares the heads with the training rows. Give the trainer its train_dataset.")
        data, labels = self.data, self.data.labels(rows, name)
        return LabelledRows(data.values(rows, name), labels, len(data.classes), data.groups(rows, labels).codes)

    def own_head(self) -> Head | None:
        """Return the head that the model came with, if that can be the control."""
        usable = self.args.backbone_training == "frozen" and not self.data.model.config.head_hidden_sizes
        return self.data.model.own_head if usable else None

    def _target_features(self) -> np.ndarray | None:
        return None if self.target_dataset is None else self.data.values(self.target_dataset, "target")

    def _fit_control(self) -> None:
        train = self._with_features(self.train_dataset, "train")
        head, strength = processes.on_main(lambda: fit_control(train.features, train.labels, train.classes))
        self.data.model.bank.set_head(0, head.layers())
        self._control_details = {"strength": strength}

    def _cue(self) -> NamedCue:
        name, rows = self.args.ignore_column, self.train_dataset
        marks = read_categories(rows, require_column("ignore", column_names(rows), name)).codes if name else None
        return NamedCue([word.strip() for word in self.args.ignore_words if word.strip()], marks, self.args.ignore_cues)

    def _fit_data(self) -> FitData:
        rows, columns = self.train_dataset, self.data.raw_columns(self.train_dataset)

        def texts(indices: np.ndarray) -> Texts:
            return dict(zip(columns, zip(*stored_rows(rows, columns, indices), strict=True), strict=True))

        def encode(changed: Columns) -> np.ndarray:
            cells = list(zip(*changed.values(), strict=True))
            return self.data.values(as_dataset(cells, list(changed)), "changed training rows")

        return FitData(
            self._with_features(rows, "train"),
            self._target_features(),
            texts=texts if columns and self.data.model.config.modality == "text" else None,
            cue=self._cue(),
            encode=encode,
            sample=self.data.sampler(self.train_dataset),
        )


ADAPT = Method(
    AdaptTrainer,
    "adapted to the target rows",
    about="""A plain last layer, the control, and a few candidate layers stand on a backbone's fixed features.
Labelled rows from where the model will be used correct them, and weigh them by Bayesian model averaging.""",
    limit="The adaptation is only as good as the labelled rows: with few of them it is noisy.",
    fixed={"head_hidden_sizes": []},
    pooled=True,
)
