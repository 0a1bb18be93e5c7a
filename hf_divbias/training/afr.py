"""AFR: plain training on most rows, and then the last layer refitted on the model's errors among the rest."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.trainer_utils import TrainOutput

from hf_divbias import processes
from hf_divbias.errors import UserError
from hf_divbias.hub.model_card import CardFacts
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.config import BaseConfig, setting
from hf_divbias.training.last_layer import LastLayer, Weights
from hf_divbias.training.layer_fit import LayerFit
from hf_divbias.training.methods import Method

_HOLD_OUT_EVERY, _MAX_HELD_OUT = 5, 20_000
_FOCUS_GRID = [tenths / 10 for tenths in range(101)]
_ERROR_SHARE = 0.5  # With more weight on the errors, the refitted layer does best by reversing the first one.


def error_weights(logits: Tensor, labels: Tensor, focus: float) -> Tensor:
    """Return weights, (rows,), that sum to 1: within each class, the softmax of -focus × the true class's probability.

    The paper balances the classes before it weights the errors, which lets the class with the most errors take over.
    """
    scores = -focus * logits.softmax(1).gather(1, labels[:, None])[:, 0]
    members = labels.unique()[:, None] == labels
    return scores.where(members, -torch.inf).softmax(1).mean(0)


def default_focus(logits: Tensor, labels: Tensor) -> float:
    """Return the lowest focus, up to 10, at which the errors hold half of the weight, or 0 if there are none."""
    wrong = logits.argmax(1) != labels
    enough = (focus for focus in _FOCUS_GRID if error_weights(logits, labels, focus)[wrong].sum() >= _ERROR_SHARE)
    return next(enough, _FOCUS_GRID[-1]) if wrong.any() else 0.0


def fit_reweighted(
    features: np.ndarray, labels: np.ndarray, first: Weights, focus: float | None, strength: float
) -> tuple[Weights, float]:
    """Refit the layer `first` on rows that it has not seen, with most weight on its errors. Return the focus too."""
    fit, truth = LayerFit(features, first, strength, anchored=True), torch.tensor(labels)
    focus = default_focus(fit.logits(), truth) if focus is None else focus
    weights = error_weights(fit.logits(), truth, focus)
    fit.minimise(lambda logits: nn.functional.cross_entropy(logits, truth, reduction="none") @ weights)
    return fit.weights(), focus


@dataclass
class AFRConfig(BaseConfig):
    """The arguments of `AFRTrainer`."""

    afr_focus: float | None = setting(
        None,
        "γ: a held-out row weighs exp(-γ · its class's probability). Default: so that the errors hold half the weight.",
        least=0,
    )
    afr_strength: float = setting(
        1.0, "The weight of the L2 penalty that holds AFR's layer near the first one.", least=0
    )


class AFRTrainer(BaseTrainer):
    """A `Trainer` for any classifier that ends in a linear layer. A fifth of each class is kept for the refit."""

    config_class = AFRConfig
    held_out: np.ndarray

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.focus = self.args.afr_focus
        self.layer = LastLayer.require(self.data, self.train_dataset, "AFR")
        self.labels = labels = self.data.labels(self.train_dataset, "train")
        counts, every = np.bincount(labels), max(_HOLD_OUT_EVERY, len(labels) // _MAX_HELD_OUT)
        if (counts == 1).any():
            lone = self.data.classes[int(np.argmax(counts == 1))]
            raise UserError(f"AFR holds out rows of every class, but {lone!r} has only one. Add more, or remove it.")
        order = np.random.default_rng(self.args.seed).permutation(len(labels))
        ranks = np.argsort(order[np.argsort(labels[order], kind="stable")]) - (counts.cumsum() - counts)[labels]
        self.held_out = ranks % every == 0

    def fit(self, checkpoint: str | None, *rest: object, **named: object) -> TrainOutput:
        output, args, indices = super().fit(checkpoint, *rest, **named), self.args, np.flatnonzero(self.held_out)
        given = self.layer.features(self.train_dataset, indices), self.labels[indices], self.layer.read()
        weights, self.focus = processes.on_main(lambda: fit_reweighted(*given, args.afr_focus, args.afr_strength))
        self.layer.write(weights)
        return output

    def card_facts(self) -> CardFacts:
        return CardFacts(method="afr", settings=self.own_settings("afr_") | {"afr_focus": self.focus})


AFR = Method(
    AFRTrainer,
    "refitted on its own errors (AFR)",
    about="""Automatic feature reweighting (AFR): after plain training, the last layer was fitted again on held-out
training rows, with most weight on those that the model got wrong.

Qiu, Potapczynski, Izmailov and Wilson, "Simple and Fast Group Robustness by Automatic Feature Reweighting",
ICML 2023.""",
    limit="AFR needs training rows in which the shortcut fails, and it takes wrong labels for such rows.",
)
