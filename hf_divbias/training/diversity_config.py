"""The settings of diverse heads."""

from dataclasses import dataclass

import numpy as np

from hf_divbias.coercion import require_range
from hf_divbias.errors import UserError, require_choice
from hf_divbias.heads.kind import HeadKind
from hf_divbias.objectives.gradients import SCORES
from hf_divbias.objectives.regularisers import REGULARISERS
from hf_divbias.objectives.similarities import SIMILARITIES
from hf_divbias.selection.choose import Selecting
from hf_divbias.selection.rules import ADAPT, RULES
from hf_divbias.training.config import (
    FINE_TUNING_RATE,
    HEAD_DEFAULTS,
    BaseConfig,
    new_default,
    setting,
)

AUTO, NONE = "auto", "none"
PARTS = ("refit", "target_heads", "word_head")

_LADDERS = ((1.0,), (1.0, 5.0), (0.5, 2.0, 8.0), (0.3, 1.0, 3.0, 10.0))
_SMALLEST_SET = 8


@dataclass
class DiversityConfig(BaseConfig):
    """The arguments of `DiversityTrainer`: those of `TrainingArguments`, with defaults that suit heads, and more.

    A number as `diversity_weight` gives the gradient penalty alone, without the further parts.
    """

    diversity_weight: float | str | None = setting(
        "auto",
        "The weight of the penalty on heads with like input gradients; auto trains several weights side by side.",
    )
    diversity_score: str = setting("margin", "What is differentiated: margin, logit (as published) or probability.")
    diversity_similarity: str = setting("overlap", "overlap, dot (as published), absolute, squared or cosine.")
    refit: bool | None = setting(
        None, "Train each head again on the features that it claimed. Default: on under auto, for raw pixels."
    )
    target_heads: bool | None = setting(
        None, "Add heads that are independent on the target rows. Default: on under auto."
    )
    word_head: bool | None = setting(
        None, "For text, add a head that ignores give-away phrases. Default: on under auto."
    )
    selection_rule: str | None = setting(
        None,
        "adapt, accuracy, likelihood, worst_group or worst_class. Default: adapt under auto, or else accuracy.",
    )
    metric: str = setting(
        "balanced_accuracy", "What the head is chosen for: balanced_accuracy, accuracy, macro_f1 or worst_group."
    )
    ignore_words: list[str] = setting([], "Words or phrases that the model is to be blind to.")
    ignore_column: str | None = setting(None, "A column of the training rows that marks a cue to be blind to.")
    regulariser: str = setting(
        "none",
        "A further penalty on each diverse head: gradient_l1, jacobian, rectified, feature_gradient_l1, "
        "feature_gradient_l2, spectral or none.",
    )
    regulariser_weight: float = setting(0.1, "Its weight. Set diversity_weight to 0 to have it alone.", least=0)
    head_dropout: float = setting(0.0, "The rate of dropout on the input of each layer of the diverse heads.")

    backbone_training: str = new_default("backbone_training", "frozen")
    backbone_learning_rate: float | None = new_default("backbone_learning_rate", FINE_TUNING_RATE)

    @classmethod
    def open_defaults(cls, fixed_features: bool) -> dict[str, float]:
        """The heads' own hold under `joint` too, where the backbone has `backbone_learning_rate`."""
        return HEAD_DEFAULTS

    def __post_init__(self) -> None:
        require_choice("diversity_score", self.diversity_score, SCORES)
        require_choice("diversity_similarity", self.diversity_similarity, SIMILARITIES)
        self.regulariser = self.regulariser or NONE
        require_choice("regulariser", self.regulariser, (NONE, *REGULARISERS))
        if not 0 <= self.head_dropout < 1:
            raise UserError(f"head_dropout is {self.head_dropout}, but must be at least 0 and below 1.")
        if self.ignore_column and self.group_column not in (None, self.ignore_column):
            raise UserError("ignore_column also gives the groups, so group_column cannot name another column.")
        self.group_column: str | None = self.group_column or self.ignore_column
        automatic = self.diversity_weight in (AUTO, None)
        try:
            self.diversity_weight = AUTO if automatic else float(str(self.diversity_weight))
        except ValueError:
            raise UserError(f"diversity_weight is {self.diversity_weight!r}, but must be auto or a number.") from None
        if not automatic:
            require_range("diversity_weight", self.diversity_weight, 0)
        for name in PARTS[1:]:
            setattr(self, name, automatic if getattr(self, name) is None else getattr(self, name))
        self.selection_rule = self.selecting(self.selection_rule or (ADAPT if automatic else RULES[0])).selection_rule
        super().__post_init__()

    def selecting(self, rule: str | None = None) -> Selecting:
        """Return how a head is chosen."""
        return Selecting(str(rule or self.selection_rule), self.metric)

    @property
    def ignores(self) -> bool:
        """Whether a cue is named."""
        return bool(self.ignore_words or self.ignore_column)

    def wants(self, kind: HeadKind) -> bool:
        """Say whether heads of this kind are fitted after training."""
        return getattr(self, kind.switch) if kind.switch else self.diversity_weight == AUTO

    def regularising(self) -> dict[str, str | float]:
        """Return the settings of the baseline regularisers that are in use."""
        names = ["regulariser", "regulariser_weight"] * (self.regulariser != NONE)
        return {name: getattr(self, name) for name in names + ["head_dropout"] * bool(self.head_dropout)}

    def head_sets(self, num_heads: int) -> list[tuple[float, range]]:
        """Return each weight, with the indices in the bank of the heads that it pushes apart. The control has 0."""
        ladder = _LADDERS[min(max(num_heads // _SMALLEST_SET, 1), len(_LADDERS)) - 1]
        weights = ladder if self.diversity_weight == AUTO else (float(self.diversity_weight or 0),)
        edges = np.linspace(1, 1 + num_heads, len(weights) + 1).round().astype(int).tolist()
        return [(weight, range(*edges[index : index + 2])) for index, weight in enumerate(weights)]
