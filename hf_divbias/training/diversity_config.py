"""The settings of diverse heads."""

from dataclasses import dataclass

import numpy as np

from hf_divbias.errors import UserError, require_choice
from hf_divbias.objectives.gradients import SCORES
from hf_divbias.objectives.regularisers import REGULARISERS
from hf_divbias.objectives.similarities import SIMILARITIES
from hf_divbias.selection.choose import Selecting
from hf_divbias.selection.rules import POSTERIOR, RULES
from hf_divbias.training.config import FINE_TUNING_RATE, HEAD_DEFAULTS, BaseConfig, new_default, setting

AUTO, NONE = "auto", "none"
PARTS = ("refit", "target_heads", "word_head", "label_heads", "average_heads")

_LADDERS = ((1.0,), (1.0, 5.0), (0.5, 2.0, 8.0), (0.3, 1.0, 3.0, 10.0))
_FEWEST_FELLOWS = 8
_FOLLOWS = " Default: on if diversity_weight is auto."


@dataclass
class DiversityConfig(BaseConfig):
    """The arguments of `DiversityTrainer`: those of `TrainingArguments`, with defaults that suit heads, and more.

    If neither `max_steps` nor `num_train_epochs` is set, training takes 20 epochs within 600 to 3,000 updates, or 3
    epochs under `joint`. A number as `diversity_weight` gives the gradient penalty alone, without the further parts.
    """

    diversity_weight: float | str | None = setting(
        AUTO, "The weight of the penalty on heads with like input gradients; auto trains several weights side by side."
    )
    diversity_score: str = setting("margin", "What is differentiated: margin, logit (as published) or probability.")
    diversity_similarity: str = setting("overlap", "overlap, dot (as published), absolute, squared or cosine.")
    refit: bool | None = setting(None, "Train each head again on the features that it claimed." + _FOLLOWS)
    target_heads: bool | None = setting(None, "Add heads that are independent on the target rows." + _FOLLOWS)
    word_head: bool | None = setting(None, "For text, add a head that ignores give-away phrases." + _FOLLOWS)
    label_heads: bool | None = setting(None, "Add heads that are fitted with the selection labels." + _FOLLOWS)
    average_heads: bool | None = setting(None, "Under the rule posterior, average the best few heads." + _FOLLOWS)
    selection_rule: str | None = setting(
        None, f"{', '.join((POSTERIOR, *RULES))}. Default: {POSTERIOR} if diversity_weight is auto, or else accuracy."
    )
    regulariser: str = setting(NONE, f"A further penalty on each diverse head: {', '.join(REGULARISERS)} or {NONE}.")
    regulariser_weight: float = setting(0.1, "Its weight. Set diversity_weight to 0 to have it alone.")
    head_dropout: float = setting(0.0, "The rate of dropout on the input of each layer of the diverse heads.")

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
        self.regulariser = self.regulariser or NONE
        require_choice("regulariser", self.regulariser, (NONE, *REGULARISERS))
        self.require_at_least(0, "regulariser_weight")
        if not 0 <= self.head_dropout < 1:
            raise UserError(f"head_dropout is {self.head_dropout}, but must be at least 0 and below 1.")
        automatic = self.diversity_weight in (AUTO, None)
        try:
            self.diversity_weight = AUTO if automatic else float(str(self.diversity_weight))
        except ValueError:
            raise UserError(f"diversity_weight is {self.diversity_weight!r}, but must be auto or a number.") from None
        if not automatic:
            self.require_at_least(0, "diversity_weight")
        for name in PARTS:
            setattr(self, name, automatic if getattr(self, name) is None else getattr(self, name))
        self.selection_rule = self.selecting(
            self.selection_rule or (POSTERIOR if automatic else RULES[0])
        ).selection_rule
        super().__post_init__()

    def selecting(self, rule: str | None = None) -> Selecting:
        """Return how a head is chosen."""
        return Selecting(str(rule or self.selection_rule), bool(self.label_heads), bool(self.average_heads))

    def regularising(self) -> dict[str, str | float]:
        """Return the settings of the baseline regularisers that are in use."""
        names = ["regulariser", "regulariser_weight"] * (self.regulariser != NONE)
        return {name: getattr(self, name) for name in names + ["head_dropout"] * bool(self.head_dropout)}

    def rungs(self, num_heads: int) -> list[tuple[float, range]]:
        """Return each weight, with the indices in the bank of the heads that it pushes apart. The control has 0."""
        ladder = _LADDERS[min(max(num_heads // _FEWEST_FELLOWS, 1), len(_LADDERS)) - 1]
        weights = ladder if self.diversity_weight == AUTO else (float(self.diversity_weight or 0),)
        edges = np.linspace(1, 1 + num_heads, len(weights) + 1).round().astype(int).tolist()
        return [(weight, range(*edges[index : index + 2])) for index, weight in enumerate(weights)]
