"""Many heads, pushed apart by their input gradients."""

import logging
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hf_divbias.errors import UserError, require_choice
from hf_divbias.evaluation.scoring import Predictions, agreement_with_control, only_class
from hf_divbias.evaluation.selection import Choice, choose_head
from hf_divbias.hub.export import ExportedModel
from hf_divbias.hub.model_card import CardFacts
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.models.values import all_logits, logit_blocks
from hf_divbias.objectives.diversity import SCORES, diversity_penalty
from hf_divbias.objectives.similarities import SIMILARITIES
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.config import FINE_TUNING_RATE, BaseConfig, new_default, setting

logger = logging.getLogger(__name__)

# What heads on fixed features need, whatever the method: a real rate, and no clipping, which would tie them together.
HEAD_DEFAULTS: dict[str, Any] = {"learning_rate": 1e-3, "per_device_train_batch_size": 64, "max_grad_norm": 0.0}
HEAD_UPDATES = 2000


@dataclass
class DiversityConfig(BaseConfig):
    """The arguments of `DiversityTrainer`: those of `TrainingArguments`, with defaults that suit heads, and more.

    If neither `max_steps` nor `num_train_epochs` is set, training takes 2,000 updates, or 3 epochs under `joint`.
    """

    diversity_weight: float = setting(1.0, "The weight of the penalty on heads with like input gradients.")
    diversity_score: str = setting("margin", "What is differentiated: margin, logit (as published) or probability.")
    diversity_similarity: str = setting("overlap", "overlap, dot (as published), absolute, squared or cosine.")

    backbone_training: str = new_default("backbone_training", "frozen")
    backbone_learning_rate: float | None = new_default("backbone_learning_rate", FINE_TUNING_RATE)
    learning_rate: float = new_default("learning_rate", HEAD_DEFAULTS["learning_rate"])
    per_device_train_batch_size: int = new_default(
        "per_device_train_batch_size", HEAD_DEFAULTS["per_device_train_batch_size"]
    )
    max_grad_norm: float = new_default("max_grad_norm", HEAD_DEFAULTS["max_grad_norm"])
    num_train_epochs: float | None = new_default("num_train_epochs", None)

    def __post_init__(self) -> None:
        require_choice("diversity_score", self.diversity_score, SCORES)
        require_choice("diversity_similarity", self.diversity_similarity, SIMILARITIES)
        self.require_at_least(0, "diversity_weight")
        if self.num_train_epochs is None:
            self.num_train_epochs = 3.0
            if self.backbone_training != "joint" and self.max_steps < 0:  # type: ignore[has-type]
                self.max_steps = HEAD_UPDATES
        super().__post_init__()


class DiversityTrainer(BaseTrainer):
    """Trains the heads of a `MultiHeadModel` to be right for different reasons, beside a plain control.

    The method is that of Teney, Abbasnejad, Lucey and van den Hengel, "Evading the Simplicity Bias" (CVPR 2022).
    It takes the arguments of `Trainer`. Rows may be prepared as for `Trainer`, or be raw text or images.

    Args:
        target_dataset: Unlabelled rows from where the model will be used. Training does not read them;
            `target_agreement` shows how far the heads differ there.
    """

    config_class = DiversityConfig

    def __init__(self, *arguments: Any, target_dataset: Any = None, **named: Any) -> None:
        super().__init__(*arguments, **named)
        if not isinstance(self.feed.model, MultiHeadModel) or self.feed.model.config.num_heads < 1:
            raise UserError("DiversityTrainer needs MultiHeadModel.from_backbone(...), with num_heads of 1 or more.")
        self.target_dataset = target_dataset
        self.choice: Choice | None = None

    def compute_terms(
        self, output: Any, labels: Tensor, environments: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Average the risk over the diverse heads and add the penalty. The control has one head's share of the loss."""
        args, bank, outputs = self.args, self.feed.model.bank, output["layer_outputs"]
        heads = len(outputs[-1])
        risks = nn.functional.cross_entropy(
            outputs[-1].mT, labels.expand(heads, -1), reduction="none", label_smoothing=args.label_smoothing_factor
        ).mean(1)
        loss = risks.sum() / (heads - 1)
        terms = {"risk": risks.detach()[1:].mean(), "control_risk": risks.detach()[0]}
        if args.diversity_weight:
            terms["penalty"] = diversity_penalty(
                [weight[1:] for weight in bank.weights],
                [values[1:] for values in outputs],
                args.diversity_score,
                args.diversity_similarity,
                bank.negative_slope,
            )
            loss = loss + args.diversity_weight * terms["penalty"]
        return loss, terms

    def select(self, selection_dataset: Any, rule: str = "accuracy") -> ExportedModel:
        """Choose a head on a few labelled rows from where the model will be used.

        `rule` is `accuracy`, `likelihood`, `worst_group` or `worst_class`. The control is kept unless the evidence
        favours another head. From then on the chosen head gives the model's `logits`, and `choice` says how sure it
        is. The result has `model`, `head`, `save_pretrained` and `push_to_hub`. Every process must call this.
        """
        model, rows = self.feed.model, self.feed.labelled(selection_dataset, "selection")
        labels = self.feed.labels(rows, "selection")
        logits = all_logits(model, self.feed.values(rows, "selection"))
        self.choice = choose_head([logits], labels, model.head_ids, rule, self.feed.groups(rows, labels).codes)
        if only_class(logits[:, model.head_index(self.choice.head)].argmax(-1).numpy(), labels) is not None:
            logger.warning(f"The selected head, {self.choice.head}, predicts one class for all selection rows.")
        model.config.selected_head, self._scored_rows = self.choice.head, rows
        return self.export()

    def target_agreement(self) -> dict[str, float]:
        """Return, for each head, the share of `target_dataset` on which it agrees with the control."""
        if self.target_dataset is None:
            raise UserError("target_agreement needs the trainer to have a target_dataset.")
        model = self.feed.model
        blocks = logit_blocks(model, self.feed.values(self.target_dataset, "target"))
        return agreement_with_control(Predictions.from_logits(blocks, model.config.num_heads), model.head_ids)

    def candidates(self) -> dict[str, dict[str, Any]]:
        args, (control, *diverse) = self.args, self.feed.model.head_ids
        made = {"weight": args.diversity_weight, "score": args.diversity_score, "similarity": args.diversity_similarity}
        plain = {"kind": "plain"} | ({} if self.feed.cached else {"shares_backbone": True})
        return {control: plain} | {name: {"kind": "diverse", **made} for name in diverse}

    def card_facts(self) -> CardFacts:
        config = self.feed.model.config
        return CardFacts(
            method="diverse",
            settings={"num_heads": config.num_heads, **self.own_settings("diversity_")},
            head=config.selected_head,
            choice=str(self.choice or ""),
        )
