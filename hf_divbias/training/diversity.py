"""Many heads, pushed apart by their input gradients."""

import logging
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel
from transformers.trainer_utils import TrainOutput
from transformers.utils import ModelOutput

from hf_divbias import processes
from hf_divbias.data.rows import as_dataset, sample_indices, stored_rows, subset
from hf_divbias.errors import UserError
from hf_divbias.heads.control import rare_classes_first
from hf_divbias.heads.kind import FitData, Provenance, Schedule
from hf_divbias.heads.pool import Pool
from hf_divbias.heads.refit import BATCH
from hf_divbias.heads.trained import Diverse
from hf_divbias.hub.export import ExportedModel
from hf_divbias.hub.model_card import CardFacts
from hf_divbias.metrics.scores import agreement_with_control, only_class
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.objectives import diversity_penalty, regulariser_penalty
from hf_divbias.selection.choose import Selector
from hf_divbias.selection.rules import Choice
from hf_divbias.threads import use_threads
from hf_divbias.training import stock_head, tokens
from hf_divbias.training.adapt import AdaptTrainer
from hf_divbias.training.config import MOST_HEAD_UPDATES, head_updates
from hf_divbias.training.diversity_config import NONE, TOKENS, DiversityConfig
from hf_divbias.training.methods import Method

logger = logging.getLogger(__name__)


class DiversityTrainer(AdaptTrainer):
    """Trains the heads of a `MultiHeadModel` to be right for different reasons, beside a plain control.

    The method is that of Teney, Abbasnejad, Lucey and van den Hengel, "Evading the Simplicity Bias" (CVPR 2022).
    It takes the arguments of `Trainer`. Rows may be prepared as for `Trainer`, or be raw text or images.

    Args:
        model: A `MultiHeadModel` with one diverse head or more.
        args: A `DiversityConfig`.
        target_dataset: Unlabelled rows from where the model will be used. They give further candidate heads.

    Example:
        >>> from hf_divbias import DiversityConfig, DiversityTrainer, MultiHeadModel
        >>> import torch
        >>> from transformers import PrinterCallback
        >>> rows = [{"pixel_values": torch.full((1, 2, 2), n % 2.0), "labels": n % 2} for n in range(8)]
        >>> model = MultiHeadModel.from_backbone(None, labels=["dark", "light"], num_heads=2, pixel_shape=(1, 2, 2))
        >>> args = DiversityConfig("out", diversity_weight=1, max_steps=5, save_strategy="no", disable_tqdm=True)
        >>> trainer = DiversityTrainer(model, args, train_dataset=rows)
        >>> trainer.remove_callback(PrinterCallback)
        >>> trainer.train().global_step
        5
        >>> trainer.pool.ids
        ['control', 'diverse-1', 'diverse-2']
    """

    config_class = DiversityConfig

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        if self.args.refit is None:  # A backbone spreads each cue over all of its features, so claims gain nothing.
            self.args.refit = self.args.automatic and self.data.model.backbone is None and not self.over_tokens
        self.head_sets = self.args.head_sets(self.data.model.config.num_heads)
        self.choice: Choice | None = None
        self._student: PreTrainedModel | None = None  # What was distilled from the head of `choice`.
        if self.over_tokens and self.args.token_layer is None:
            self.args.token_layer = tokens.default_layer(self.data.model.config)
        if self.over_tokens and self.train_dataset is not None:
            self._token_width()

    @property
    def over_tokens(self) -> bool:
        """Whether `diversity_space` is `tokens`."""
        return self.args.diversity_space == TOKENS

    def get_train_dataloader(self) -> DataLoader:
        if not self.over_tokens:
            return super().get_train_dataloader()
        rows = tokens.TokenRows.of(self.data, self.train_dataset)
        tokens.ready_heads(self.data.model, rows.batches.records)
        strata, labels = self.drawn_strata()[rows.indices], rows.batches.arrays["labels"]
        self._token_rows, self._log_prior = rows, self._drawn_log_prior(labels, strata)
        return self._training_loader(rows.batches, strata)

    def compute_terms(
        self, output: ModelOutput, labels: Tensor, environments: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Average the risk over the diverse heads and add the penalty. The control has one head's share of the loss."""
        if self.over_tokens:
            return self._token_terms(output, labels)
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

    def _token_terms(self, output: ModelOutput, labels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The classes' log shares are added to the logits in the risk, so that the heads learn a uniform prior."""
        args, logits = self.args, (output["head_logits"] + self._log_prior).permute(1, 2, 0)
        self.data.forget_token_logits()
        loss = nn.functional.cross_entropy(
            logits, labels.expand(len(logits), -1), reduction="none", label_smoothing=args.label_smoothing_factor
        ).mean()
        terms = {"risk": loss.detach()}
        if args.diversity_weight:
            sizes = [len(indices) for _, indices in self.head_sets]
            half = {name: values[::2] for name, values in output.items()}  # It is the same mean, at half the cost.
            overlaps = tokens.token_penalties(self.data.model.token_heads, half, sizes, args.diversity_score)
            penalties = [one * (size / len(logits)) for one, size in zip(overlaps, sizes, strict=True)]
            terms["penalty"] = torch.stack(penalties).detach().sum()
            loss = sum((weight * penalty for (weight, _), penalty in zip(self.head_sets, penalties, strict=True)), loss)
        return loss, terms

    def select(self, selection_dataset: Dataset, rule: str | None = None, fine_tune: bool = True) -> ExportedModel:
        """Choose a head on a few labelled rows from where the model will be used.

        The control is kept unless the evidence favours another head. From then on the chosen head gives the model's
        `logits`, and `choice` holds how it was chosen and how sure that is. Every process must call this.

        Args:
            selection_dataset: The labelled rows, in the form of the training rows.
            rule: Overrides the setting `selection_rule`.
            fine_tune: Whether to distil a head over tokens that fits no stock class. Otherwise, and with several
                processes, it is exported as it is, and needs `trust_remote_code=True`.

        Returns:
            The classifier, with `model`, `head`, `save_pretrained` and `push_to_hub`.
        """
        pool, self._scored_rows = self.pool, self.data.labelled(selection_dataset, "selection")
        rows = self._with_features(self._scored_rows, "selection")
        selector = Selector(pool, lambda: self._with_features(self.train_dataset, "train"), self._target_features)
        self.choice = selector.choose("selection", rows, self.args.selecting(rule))
        if only_class(pool.predict(rows.features).heads[pool.ids.index(self.choice.head)], rows.labels) is not None:
            logger.warning("The selected head predicts one class for all labelled rows.")
        pool.model.config.selected_head, self._student = self.choice.head, None
        if self.over_tokens:
            self._make_stock(pool, self.choice, fine_tune and processes.world_size() == 1)
        return self.export()

    def export(self) -> ExportedModel:
        exported = super().export()
        if self._student is None or self.choice is None or exported.head != self.choice.head:
            return exported
        return exported.replaced_by(self._student)

    def target_agreement(self) -> dict[str, float]:
        """Return, for each head, the share of `target_dataset` on which it agrees with the control."""
        if self.target_dataset is None:
            raise UserError("target_agreement needs the trainer to have a target_dataset.")
        return agreement_with_control(self.pool.predict(self.data.values(self.target_dataset, "target")), self.pool.ids)

    def provenance(self) -> dict[str, Provenance]:
        args, ids = self.args, self.data.model.head_ids
        how = {"score": args.diversity_score, "similarity": args.diversity_similarity, **args.regularising()}
        how |= {"space": TOKENS} if self.over_tokens else {}
        diverse = {ids[n]: Diverse.provenance(how | {"weight": weight}) for weight, own in self.head_sets for n in own}
        return super().provenance() | diverse

    def card_facts(self) -> CardFacts:
        config, parts = (
            self.data.model.config,
            {name: getattr(self.args, name) for name in ("refit", "target_heads", "word_head")},
        )
        own = {"num_heads": config.num_heads, **self.own_settings("diversity_"), **parts, **self.args.regularising()}
        own |= {"token_layer": self.args.token_layer} if self.over_tokens else {}
        return CardFacts(method="diverse", settings=own, head=config.selected_head, choice=str(self.choice or ""))

    def _check_heads(self) -> None:
        if not isinstance(self.data.model, MultiHeadModel) or self.data.model.config.num_heads < 1:
            raise UserError("DiversityTrainer needs MultiHeadModel.from_backbone(...), with num_heads of 1 or more.")
        if self.over_tokens and self.data.model.config.head_hidden_sizes:
            raise UserError("Heads over tokens are linear. Leave out head_hidden_sizes, or diversity_space.")
        if self.over_tokens and (self.optimizer is not None or self.model_init is not None):
            raise UserError(
                "Heads over tokens are added when training starts, so neither optimizers nor model_init would have "
                "them. Pass model, and optimizer_cls_and_kwargs for an optimiser of your own."
            )
        config = self.data.model.config
        if self.over_tokens and config.num_heads * config.num_labels > tokens.MOST_LOGITS:
            raise UserError(
                f"{config.num_heads} heads over tokens with {config.num_labels:,} classes have too many logits: the "
                f"limit is {tokens.MOST_LOGITS:,}. Lower num_heads, or set diversity_space to features."
            )

    def _make_stock(self, pool: Pool, choice: Choice, fine_tune: bool) -> None:
        """Rid the chosen head of its token heads, or distil it. Only raw target rows can join the training rows."""
        data, train, target = self.data, self.train_dataset, self.target_dataset
        parts = [data.values(train, "train"), *([] if target is None else [data.values(target, "target")])]
        stock_head.drop_token_heads(pool, choice.head, parts)
        if not stock_head.lacks_stock_class(pool, choice.head):
            return
        if not fine_tune:
            logger.info(stock_head.NOT_DISTILLED)
            return
        columns = data.raw_columns(train)
        target_rows = len(target) if target and columns and columns == data.raw_columns(target) else 0
        taken = [rare_classes_first(data.labels(train, "train"))[: stock_head.most_training_rows(target_rows)]]
        rows = subset(train, taken[0])
        if target_rows:
            taken.append(sample_indices(target_rows, stock_head.MOST_TARGET_ROWS))
            rows = as_dataset(stored_rows(train, columns, taken[0]) + stored_rows(target, columns, taken[1]), columns)
        parts = [part[indices] for part, indices in zip(parts, taken, strict=False)]
        self._student, agreement = stock_head.distil_head(
            pool, choice.head, parts, lambda indices: data.rows(subset(rows, indices)), self.args.seed
        )
        self.choice = replace(choice, distilled=agreement, estimate=None, gain=None, source=None)

    def _token_width(self) -> int:
        example = self.data.rows(self.train_dataset).inputs([0])
        return tokens.token_width(self.data.model, example, self.args.token_layer)

    def _train_bank(self, checkpoint: str | None, *rest: object, **named: object) -> TrainOutput:
        if not self.over_tokens:
            return super(AdaptTrainer, self).fit(checkpoint, *rest, **named)
        if self.train_dataset is None:
            raise UserError("Training needs a train_dataset.")
        model, self._student = self.data.model, None
        if model.token_heads is None or model.token_heads.layer != self.args.token_layer:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self.args.seed)
                model._add_token_heads(self._token_width(), self.args.token_layer)
        output = super(AdaptTrainer, self).fit(checkpoint, *rest, **named)
        tokens.finish_heads(model, self._token_rows.batches.records)
        self.data.forget_token_logits()
        if not (self.args.automatic or self.own_head()):
            self._fit_control()
        return output

    def _threads_for_steps(self) -> AbstractContextManager[None]:
        return use_threads(parallel=True) if self.over_tokens else super()._threads_for_steps()

    def _drawn_log_prior(self, labels: np.ndarray, strata: np.ndarray) -> Tensor:
        """Return the log of each class's share of the batches, over that of a uniform prior. An absent class has 0."""
        drawn = np.bincount(labels, 1 / np.bincount(strata)[strata], len(self.data.classes))
        shares = torch.tensor(drawn / drawn.sum()).to(self.data.model.bank.centre)
        return torch.where(shares > 0, (len(shares) * shares).log(), 0)

    def _fit_control(self) -> None:
        """An MLP control stays as it was trained, but for a uniform class prior."""
        bank, labels = self.data.model.bank, self.data.labels(self.train_dataset, "train")
        if len(bank.weights) == 1:
            return super()._fit_control()
        bank.biases[-1].data[0] -= self._drawn_log_prior(labels, self.strata())

    def _fit_data(self) -> FitData:
        args, sets = self.args, [indices for _, indices in self.head_sets]
        steps = self.state.max_steps if self.data.cached else head_updates(len(self.train_dataset), BATCH)
        quiet = args.disable_tqdm or processes.rank() > 0
        schedule = Schedule(sets, self.strata(), min(steps, MOST_HEAD_UPDATES), args.learning_rate, args.seed, quiet)
        return replace(super()._fit_data(), schedule=schedule)


DIVERSE = Method(
    DiversityTrainer,
    "selected among diverse heads",
    about="""Many heads were trained on the same features, with a penalty on heads whose input gradients are alike, so
that they rely on different evidence.
{%- if settings.diversity_space == "tokens" %} Each pools the words or patches with its own attention, and the penalty
compares the gradients token by token.{% endif %} A plain head, the control, was fitted beside them
{%- if settings.backbone_training == "joint" %}, on the same moving backbone, so it is not fully free of the penalty
{%- endif %}.{{ " Further heads were then fitted on the same features." if settings.diversity_weight == "auto" }}

Teney, Abbasnejad, Lucey and van den Hengel, "Evading the Simplicity Bias", CVPR 2022.""",
    limit="The choice of a head is only as good as the labelled rows: with few of them it is noisy.",
    pooled=True,
)
