"""Many heads, pushed apart by their input gradients."""

import logging
import time
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_utils import TrainOutput

from hf_divbias.diagnostics.scores import Predictions, agreement_with_control, only_class
from hf_divbias.errors import UserError
from hf_divbias.heads.moments import Moments
from hf_divbias.hub.export import ExportedModel
from hf_divbias.hub.model_card import CardFacts
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.models.values import logit_blocks
from hf_divbias.objectives import diversity_penalty, regulariser_penalty
from hf_divbias.selection.choose import add_candidates, choose_from_pool
from hf_divbias.selection.rules import Choice
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.diversity_config import NONE, PARTS, DiversityConfig
from hf_divbias.training.further import further_heads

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

    def __init__(self, *arguments: Any, target_dataset: Any = None, **named: Any) -> None:
        super().__init__(*arguments, **named)
        if not isinstance(self.data.model, MultiHeadModel) or self.data.model.config.num_heads < 1:
            raise UserError("DiversityTrainer needs MultiHeadModel.from_backbone(...), with num_heads of 1 or more.")
        self.target_dataset = target_dataset
        self.rungs = self.args.rungs(self.data.model.config.num_heads)
        self.choice: Choice | None = None

    def compute_terms(
        self, output: Any, labels: Tensor, environments: Tensor | None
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
            sizes = [1, *(len(indices) for _, indices in self.rungs)]
            weights, values = (
                zip(*(one.split(sizes)[1:] for one in layers), strict=True) for layers in (bank.weights, outputs)
            )
            how = args.diversity_score, args.diversity_similarity, bank.negative_slope
            # Each rung counts by its share of the heads, as its risk does, and so trains as it would alone.
            penalties = [
                diversity_penalty(own_weights, own_values, *how) * (size / (heads - 1))
                for own_weights, own_values, size in zip(weights, values, sizes[1:], strict=True)
            ]
            terms["penalty"] = torch.stack(penalties).detach().sum()
            loss = sum((weight * penalty for (weight, _), penalty in zip(self.rungs, penalties, strict=True)), loss)
        if args.regulariser != NONE:
            diverse = [one[1:] for one in bank.weights], [one[1:] for one in outputs]
            how = args.regulariser, args.diversity_score, bank.negative_slope
            terms["regulariser"] = regulariser_penalty(*diverse, bank.standardise(output["features"]), *how)
            loss = loss + args.regulariser_weight * terms["regulariser"]
        return loss, terms

    def fit(self, checkpoint: str | None, *rest: Any, **named: Any) -> TrainOutput:
        """Train the bank, and then add the heads that need no selection label."""
        self.data.model.set_added_heads({}, {})
        output, began = super().fit(checkpoint, *rest, **named), time.perf_counter()
        add_candidates(self.data.model, further_heads(self))
        output.metrics["train_runtime"] += time.perf_counter() - began
        return output

    def select(self, selection_dataset: Any, rule: str | None = None) -> ExportedModel:
        """Choose a head on a few labelled rows from where the model will be used.

        `rule` overrides the setting `selection_rule`. The control is kept unless the evidence favours another head.
        From then on the chosen head gives the model's `logits`, and `choice` says how sure it is. The result has
        `model`, `head`, `save_pretrained` and `push_to_hub`. Every process must call this.
        """
        data, how = self.data, self.args.selecting(rule)
        model, rows = data.model, data.labelled(selection_dataset, "selection")
        labels, features = data.labels(rows, "selection"), data.values(rows, "selection")

        def train() -> Moments:
            if (rows := self.train_dataset) is None:
                raise UserError(
                    "Selection compares the heads with the training rows. Give the trainer its train_dataset."
                )
            return Moments.of(data.values(rows, "train"), data.labels(rows, "train"), len(data.classes))

        groups = data.groups(rows, labels).codes
        self.choice = choose_from_pool(model, "selection", features, labels, groups, train, how)
        predicted = Predictions.from_logits(logit_blocks(model, features), 0).heads[model.head_index(self.choice.head)]
        if only_class(predicted, labels) is not None:
            logger.warning(f"The selected head, {self.choice.head}, predicts one class for all selection rows.")
        model.config.selected_head, self._scored_rows = self.choice.head, rows
        return self.export()

    def target_agreement(self) -> dict[str, float]:
        """Return, for each head, the share of `target_dataset` on which it agrees with the control."""
        if self.target_dataset is None:
            raise UserError("target_agreement needs the trainer to have a target_dataset.")
        model = self.data.model
        blocks = logit_blocks(model, self.data.values(self.target_dataset, "target"))
        return agreement_with_control(Predictions.from_logits(blocks, model.config.num_heads), model.head_ids)

    def candidates(self) -> dict[str, dict[str, Any]]:
        args, model = self.args, self.data.model
        provenance = {"kind": "diverse", "score": args.diversity_score, "similarity": args.diversity_similarity}
        provenance |= args.regularising()
        diverse = {
            model.head_ids[n]: provenance | {"weight": weight} for weight, indices in self.rungs for n in indices
        }
        plain = {"kind": "plain"} | ({} if self.data.cached else {"shares_backbone": True})
        return {model.head_ids[0]: plain} | diverse | model.added_origins

    def card_facts(self) -> CardFacts:
        config, parts = self.data.model.config, {name: getattr(self.args, name) for name in PARTS}
        own = {"num_heads": config.num_heads, **self.own_settings("diversity_"), **parts, **self.args.regularising()}
        return CardFacts(method="diverse", settings=own, head=config.selected_head, choice=str(self.choice or ""))
