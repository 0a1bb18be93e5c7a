"""Many heads, pushed apart by their input gradients."""

import copy
import logging
import time
from collections.abc import Mapping

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers.trainer_utils import TrainOutput
from transformers.utils import ModelOutput

from hf_divbias import processes
from hf_divbias.data.columns import column_names, read_categories, require_column
from hf_divbias.data.rows import RawRows, stored_rows
from hf_divbias.errors import UserError
from hf_divbias.heads.blind import check_cue
from hf_divbias.heads.control import fit_control
from hf_divbias.heads.kind import FitData, LabelledRows, NamedCue, Provenance, Schedule, Texts
from hf_divbias.heads.pool import KINDS, Pool, get_kind
from hf_divbias.heads.refit import BATCH
from hf_divbias.heads.trained import Diverse, Plain
from hf_divbias.hub.export import ExportedModel
from hf_divbias.hub.model_card import CardFacts
from hf_divbias.metrics.scores import agreement_with_control, only_class
from hf_divbias.models.bank import Head
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.objectives import diversity_penalty, regulariser_penalty
from hf_divbias.selection.choose import Selector
from hf_divbias.selection.rules import Choice
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.config import (
    MOST_HEAD_UPDATES,
    BaseConfig,
    head_updates,
)
from hf_divbias.training.diversity_config import AUTO, NONE, PARTS, DiversityConfig
from hf_divbias.training.methods import Method

logger = logging.getLogger(__name__)


class DiversityTrainer(BaseTrainer):
    """Trains the heads of a `MultiHeadModel` to be right for different reasons, beside a plain control.

    The method is that of Teney, Abbasnejad, Lucey and van den Hengel, "Evading the Simplicity Bias" (CVPR 2022).
    It takes the arguments of `Trainer`. Rows may be prepared as for `Trainer`, or be raw text or images.

    Args:
        target_dataset: Unlabelled rows from where the model will be used. They give further heads, which are
            independent of one another there.
    """

    config_class = DiversityConfig

    def __init__(self, *arguments: object, target_dataset: Dataset | None = None, **named: object) -> None:
        super().__init__(*arguments, **named)
        if not isinstance(self.data.model, MultiHeadModel) or self.data.model.config.num_heads < 1:
            raise UserError("DiversityTrainer needs MultiHeadModel.from_backbone(...), with num_heads of 1 or more.")
        self.args = copy.copy(self.args)
        if self._own_head() and self.args.feature_precision == "auto":  # Or its answers would not be quite its own.
            self.args.feature_precision = "float32"
        if self.args.refit is None:  # A backbone spreads each cue over all of its features, so claims gain nothing.
            self.args.refit = self.args.diversity_weight == AUTO and self.data.model.backbone is None
        self.target_dataset = target_dataset
        self._control_details: dict[str, object] = {}
        self.head_sets = self.args.head_sets(self.data.model.config.num_heads)
        self.choice: Choice | None = None
        if self.args.ignores and self.train_dataset is not None:
            check_cue(self._cue(), self.data.labels(self.train_dataset, "train"), bool(self._text_columns()))

    @classmethod
    def further_splits(cls, args: BaseConfig, splits: Mapping[str, Dataset]) -> dict[str, Dataset | None]:
        return {"target_dataset": splits.get("target")}

    @property
    def pool(self) -> Pool:
        """All of the model's heads."""
        return Pool(self.data.model, self.provenance())

    def compute_terms(
        self, output: ModelOutput, labels: Tensor, environments: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Average the risk over the diverse heads and add the penalty. The control has one head's share of the loss."""
        args, bank, outputs = self.args, self.data.model.bank, output["layer_outputs"]
        heads, logits = len(outputs[-1]), outputs[-1]
        if args.head_dropout:  # It enters the risk alone: the penalties see whole heads, and the control stays plain.
            logits = torch.cat([logits[:1], bank(output["features"], args.head_dropout)[-1][1:]])
        risks = nn.functional.cross_entropy(
            logits.mT, labels.expand(heads, -1), reduction="none", label_smoothing=args.label_smoothing_factor
        ).mean(1)
        loss = risks.sum() / (heads - 1)
        terms = {"risk": risks.detach()[1:].mean(), "control_risk": risks.detach()[0]}
        if args.diversity_weight:
            sizes = [1, *(len(indices) for _, indices in self.head_sets)]
            weights, values = (
                zip(*(one.split(sizes)[1:] for one in layers), strict=True) for layers in (bank.weights, outputs)
            )
            how = args.diversity_score, args.diversity_similarity, bank.negative_slope
            # Each set counts by its share of the heads, as its risk does, and so trains as it would alone.
            penalties = [
                diversity_penalty(own_weights, own_values, *how) * (size / (heads - 1))
                for own_weights, own_values, size in zip(weights, values, sizes[1:], strict=True)
            ]
            terms["penalty"] = torch.stack(penalties).detach().sum()
            loss = sum((weight * penalty for (weight, _), penalty in zip(self.head_sets, penalties, strict=True)), loss)
        if args.regulariser != NONE:
            diverse = [one[1:] for one in bank.weights], [one[1:] for one in outputs]
            alone = args.regulariser, args.diversity_score, bank.negative_slope
            terms["regulariser"] = regulariser_penalty(*diverse, bank.standardise(output["features"]), *alone)
            loss = loss + args.regulariser_weight * terms["regulariser"]
        return loss, terms

    def fit(self, checkpoint: str | None, *rest: object, **named: object) -> TrainOutput:
        """Train the bank, and then add the heads that need no selection label."""
        self.data.model.set_added_heads({}, {})
        output, began = super().fit(checkpoint, *rest, **named), time.perf_counter()
        if own := self._own_head():
            self.data.model.bank.set_head(0, own)
            self._control_details = {"own": True}
        elif self.args.diversity_weight == AUTO:
            self._strengthen_control()
        pool = self.pool
        if any(self.args.wants(get_kind(name)) for name in KINDS):
            fitted = pool.fit(self._fit_data(), self.args.wants)
            for kind, candidates in processes.on_main(lambda: fitted).items():
                pool.add(kind, candidates)
            pool.model.config.selected_head = pool.base
        output.metrics["train_runtime"] += time.perf_counter() - began
        return output

    def select(self, selection_dataset: Dataset, rule: str | None = None) -> ExportedModel:
        """Choose a head on a few labelled rows from where the model will be used.

        `rule` overrides the setting `selection_rule`. The control is kept unless the evidence favours another head.
        From then on the chosen head gives the model's `logits`, and `choice` says how sure it is. The result has
        `model`, `head`, `save_pretrained` and `push_to_hub`. Every process must call this.
        """
        pool, self._scored_rows = self.pool, self.data.labelled(selection_dataset, "selection")
        rows = self._with_features(self._scored_rows, "selection")
        selector = Selector(pool, lambda: self._with_features(self.train_dataset, "train"), self._target_features)
        self.choice = selector.choose("selection", rows, self.args.selecting(rule))
        if only_class(pool.predict(rows.features).heads[pool.ids.index(self.choice.head)], rows.labels) is not None:
            logger.warning(f"The selected head, {self.choice.head}, predicts one class for all selection rows.")
        pool.model.config.selected_head = self.choice.head
        return self.export()

    def target_agreement(self) -> dict[str, float]:
        """Return, for each head, the share of `target_dataset` on which it agrees with the control."""
        if self.target_dataset is None:
            raise UserError("target_agreement needs the trainer to have a target_dataset.")
        return agreement_with_control(self.pool.predict(self.data.values(self.target_dataset, "target")), self.pool.ids)

    def provenance(self) -> dict[str, Provenance]:
        args, ids = self.args, self.data.model.head_ids
        how = {"score": args.diversity_score, "similarity": args.diversity_similarity, **args.regularising()}
        diverse = {ids[n]: Diverse.provenance(how | {"weight": weight}) for weight, own in self.head_sets for n in own}
        return {
            ids[0]: Plain.provenance(self._control_details | ({} if self.data.cached else {"shares_backbone": True}))
        } | diverse

    def result_entries(self) -> dict[str, object]:
        return {"selecting": self.args.selecting()}

    def card_facts(self) -> CardFacts:
        config, parts = self.data.model.config, {name: getattr(self.args, name) for name in PARTS}
        own = {"num_heads": config.num_heads, **self.own_settings("diversity_"), **parts, **self.args.regularising()}
        return CardFacts(method="diverse", settings=own, head=config.selected_head, choice=str(self.choice or ""))

    def _with_features(self, rows: Dataset | None, name: str) -> LabelledRows:
        if rows is None:
            raise UserError("Selection compares the heads with the training rows. Give the trainer its train_dataset.")
        data, labels = self.data, self.data.labels(rows, name)
        return LabelledRows(data.values(rows, name), labels, len(data.classes), data.groups(rows, labels).codes)

    def _own_head(self) -> Head | None:
        """Return the head that the model came with, if that can be the control."""
        usable = self.args.backbone_training == "frozen" and not self.data.model.config.head_hidden_sizes
        return self.data.model.own_head if usable else None

    def _target_features(self) -> np.ndarray | None:
        return None if self.target_dataset is None else self.data.values(self.target_dataset, "target")

    def _strengthen_control(self) -> None:
        """Fit a linear control anew, by cross-validation. Take the classes' shares out of any other."""
        train, bank = self._with_features(self.train_dataset, "train"), self.data.model.bank
        if len(bank.weights) == 1:
            head, strength = processes.on_main(lambda: fit_control(train.features, train.labels, train.classes))
            bank.set_head(0, head.layers())
            self._control_details = {"strength": strength}
        else:
            drawn = np.bincount(train.labels, 1 / np.bincount(self.strata())[self.strata()], train.classes)
            shares = torch.tensor(drawn / drawn.sum()).to(bank.centre)
            bank.biases[-1].data[0] -= torch.where(shares > 0, (train.classes * shares).log(), 0)

    def _text_columns(self) -> tuple[str, ...]:
        """Return the training rows' columns of raw text, if they have such."""
        source = self.data.rows(self.train_dataset)
        raw = isinstance(self.train_dataset, Dataset) and self.data.model.config.modality == "text"
        return source.preprocessor.columns if raw and isinstance(source, RawRows) else ()

    def _cue(self) -> NamedCue:
        name, rows = self.args.ignore_column, self.train_dataset
        marks = read_categories(rows, require_column("ignore", column_names(rows), name)).codes if name else None
        return NamedCue([word.strip() for word in self.args.ignore_words if word.strip()], marks)

    def _fit_data(self) -> FitData:
        args, data, rows = self.args, self.data, self.train_dataset
        steps = min(self.state.max_steps if data.cached else head_updates(len(rows), BATCH), MOST_HEAD_UPDATES)
        quiet, head_sets = args.disable_tqdm or processes.rank() > 0, [indices for _, indices in self.head_sets]
        columns = self._text_columns()

        def texts(indices: np.ndarray) -> Texts:
            return dict(zip(columns, zip(*stored_rows(rows, columns, indices), strict=True), strict=True))

        return FitData(
            self._with_features(rows, "train"),
            self._target_features(),
            schedule=Schedule(head_sets, self.strata(), steps, args.learning_rate, args.seed, quiet),
            texts=texts if columns else None,
            cue=self._cue(),
            encode=lambda changed: data.values(Dataset.from_dict(changed), "changed training texts"),
        )


DIVERSE = Method(
    DiversityTrainer,
    "selected among diverse heads",
    about="""Many heads were trained on the same features, with a penalty on heads whose input gradients are alike, so
that they rely on different evidence. A plain head, the control, was fitted beside them
{%- if settings.backbone_training == "joint" %}, on the same moving backbone, so it is not fully free of the penalty
{%- endif %}.{{ " Further heads were then fitted on the same features." if settings.diversity_weight == "auto" }}

Teney, Abbasnejad, Lucey and van den Hengel, "Evading the Simplicity Bias", CVPR 2022.""",
    limit="The choice of a head is only as good as the selection rows: with few of them it is noisy.",
    pooled=True,
)
