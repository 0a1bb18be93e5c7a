"""AFR: plain training on most rows, and then the last layer refitted on the model's errors among the rest."""

from dataclasses import dataclass

import numpy as np
from transformers.trainer_utils import TrainOutput

from hf_divbias import processes
from hf_divbias.errors import UserError
from hf_divbias.hub.model_card import CardFacts
from hf_divbias.training.afr_solver import fit_reweighted
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.config import BaseConfig, setting
from hf_divbias.training.last_layer import LastLayer
from hf_divbias.training.methods import Method

_EVERY, _MOST_ROWS = 5, 20_000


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

    def __init__(self, *arguments: object, **named: object) -> None:
        super().__init__(*arguments, **named)
        self.focus = self.args.afr_focus
        self.layer = LastLayer.require(self.data, self.train_dataset, "AFR")
        self.labels = labels = self.data.labels(self.train_dataset, "train")
        counts, every = np.bincount(labels), max(_EVERY, len(labels) // _MOST_ROWS)
        if (counts == 1).any():
            lone = self.data.classes[int(np.argmax(counts == 1))]
            raise UserError(f"AFR holds out rows of every class, but {lone!r} has only one. Add more, or remove it.")
        order = np.random.default_rng(self.args.seed).permutation(len(labels))
        places = np.argsort(order[np.argsort(labels[order], kind="stable")]) - (counts.cumsum() - counts)[labels]
        self.held_out = places % every == 0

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
