"""Self-debiasing: rows count the less, the surer a weak model is of their class."""

from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from torch import Tensor, nn
from transformers.utils import ModelOutput

from hf_divbias import processes
from hf_divbias.features.affine import label_log_probabilities
from hf_divbias.heads.control import fit_control, rare_classes_first
from hf_divbias.hub.model_card import CardFacts
from hf_divbias.objectives.irm import two_sided
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.last_layer import LastLayer
from hf_divbias.training.methods import Method

_FILE = "row_weights.safetensors"
_WEAK_ROWS, _ROWS_AT_ONCE = 2000, 20_000


class SelfDebiasTrainer(BaseTrainer):
    """A `Trainer` that weighs each row by 1 - a weak model's probability for its class.

    The weak model is linear in the features of the untrained one. There are two, so that none judges a row it saw.
    """

    row_weights: np.ndarray | None = None

    def __init__(self, *arguments: object, **named: object) -> None:
        super().__init__(*arguments, **named)
        self.layer = LastLayer.require(self.data, self.train_dataset, "Self-debiasing")

    def study_rows(self, checkpoint: str | None) -> None:
        super().study_rows(checkpoint)
        if checkpoint:
            self.row_weights = load_file(Path(checkpoint, _FILE))["weights"]
        elif self.row_weights is None:
            self.row_weights = self._doubts()

    def batch_strata(self, strata: np.ndarray) -> np.ndarray | None:
        return self.row_weights

    def compute_terms(
        self, output: ModelOutput, labels: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        logits, smoothing = two_sided(output["logits"].float()), self.args.label_smoothing_factor
        risks = nn.functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
        assert weights is not None
        return (risks * weights).mean(), {"risk": risks.detach().mean()}

    def save_method_state(self, checkpoint: Path) -> None:
        super().save_method_state(checkpoint)
        assert self.row_weights is not None
        save_file({"weights": self.row_weights}, checkpoint / _FILE)

    def card_facts(self) -> CardFacts:
        return CardFacts(method="self_debias", settings=self.own_settings("sampling"))

    def _doubts(self) -> np.ndarray:
        """Return the weights, with a mean of 1 in each class, so that a hard class does not take over."""
        labels, classes = self.data.labels(self.train_dataset, "train"), len(self.data.classes)
        order, doubts, heads = rare_classes_first(labels), np.zeros(len(labels)), []
        for start in range(0, len(order), _ROWS_AT_ONCE):
            part = order[start : start + _ROWS_AT_ONCE]
            features, own = self.layer.features(self.train_dataset, part, whole_head=True), labels[part]
            halves = np.argsort(np.argsort(own, kind="stable")) % 2
            for half in np.unique(halves):
                if not start:
                    seen = np.flatnonzero(halves != half)[:_WEAK_ROWS]
                    heads.append(processes.on_main(partial(fit_control, features[seen], own[seen], classes))[0])
                judged = halves == half
                doubts[part[judged]] = -np.expm1(label_log_probabilities(heads[half](features[judged]), own[judged]))
        doubts += 1e-6
        return (doubts * np.bincount(labels)[labels] / np.bincount(labels, doubts)[labels]).astype(np.float32)


SELF_DEBIAS = Method(
    SelfDebiasTrainer,
    "trained on what a weak model gets wrong",
    about="""Self-debiasing: each training row was weighted by a weak model's doubt about its class.

Utama, Moosavi and Gurevych, "Towards Debiasing NLU Models from Unknown Biases", EMNLP 2020.""",
    limit="Self-debiasing turns away from all that a weak model can learn, real evidence included.",
)
