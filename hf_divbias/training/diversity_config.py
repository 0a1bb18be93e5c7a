"""The settings of diverse heads."""

from dataclasses import dataclass

import numpy as np

from hf_divbias.coercion import require_range
from hf_divbias.errors import UserError, require_choice
from hf_divbias.objectives.gradients import SCORES
from hf_divbias.objectives.regularisers import REGULARISERS
from hf_divbias.objectives.similarities import SIMILARITIES
from hf_divbias.selection.choose import Selecting
from hf_divbias.selection.rules import ADAPT, RULES
from hf_divbias.training.adapt_config import AdaptConfig
from hf_divbias.training.config import HEAD_DEFAULTS, setting

AUTO, NONE, TOKENS = "auto", "none", "tokens"
SPACES = ("features", TOKENS)

_LADDERS = ((1.0,), (1.0, 5.0), (0.5, 2.0, 8.0), (0.3, 1.0, 3.0, 10.0))
_SMALLEST_SET = 8


@dataclass
class DiversityConfig(AdaptConfig):
    """The arguments of `DiversityTrainer`: those of `TrainingArguments`, with defaults that suit heads, and more.

    Each setting is the flag of `hf-divbias train` with the same name; `--help all` describes them.

    Args:
        diversity_weight: The penalty's weight. `auto` trains several weights side by side and adds other kinds of
            candidate heads. A number gives the penalty alone, and selects by accuracy, as the paper does.
        diversity_space: `features`, or `tokens`: each head pools the words or patches with its own attention, and the
            penalty is on heads whose input gradients lie on the same ones.
        diversity_score: What is differentiated: `margin`, `logit` or `probability`.
        diversity_similarity: How gradients are compared: `overlap`, `dot`, `absolute`, `squared` or `cosine`.
        selection_rule: `adapt`, `accuracy`, `likelihood`, `worst_group` or `worst_class`.

    Example:
        >>> from hf_divbias import DiversityConfig
        >>> DiversityConfig("out", diversity_weight=0.5).selection_rule
        'accuracy'
    """

    diversity_weight: float | str | None = setting(
        "auto",
        "The weight of the penalty on heads with like input gradients; auto trains several weights side by side.",
    )
    diversity_space: str = setting(
        "features", "Where heads are to differ: in the pooled features, or in the tokens (words or patches) they read."
    )
    token_layer: int | None = setting(
        None,
        "The layer or stage that gives the tokens. Default: the middle one for text, and the last, -1, for images.",
    )
    diversity_score: str = setting("margin", "What is differentiated: margin, logit (as published) or probability.")
    diversity_similarity: str = setting("overlap", "overlap, dot (as published), absolute, squared or cosine.")
    refit: bool | None = setting(
        None, "Train each head again on the features that it claimed. Default: on under auto, for raw pixels."
    )
    selection_rule: str | None = setting(
        None,
        "adapt, accuracy, likelihood, worst_group or worst_class. Default: adapt under auto, or else accuracy.",
    )
    regulariser: str = setting(
        "none",
        "A further penalty on each diverse head: gradient_l1, jacobian, rectified, feature_gradient_l1, "
        "feature_gradient_l2, spectral or none.",
    )
    regulariser_weight: float = setting(0.1, "Its weight. Set diversity_weight to 0 to have it alone.", least=0)
    head_dropout: float = setting(0.0, "The rate of dropout on the input of each layer of the diverse heads.")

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
        try:
            self.diversity_weight = AUTO if self.automatic else float(str(self.diversity_weight))
        except ValueError:
            raise UserError(f"diversity_weight is {self.diversity_weight!r}, but must be auto or a number.") from None
        if not self.automatic:
            require_range("diversity_weight", self.diversity_weight, 0)
        self.selection_rule = self.selection_rule or (ADAPT if self.automatic else RULES[0])
        require_choice("diversity_space", self.diversity_space, SPACES)
        self._check_tokens()
        super().__post_init__()

    def _check_tokens(self) -> None:
        if self.diversity_space != TOKENS:
            if self.token_layer is not None:
                raise UserError("token_layer has no effect unless diversity_space is tokens.")
            return
        unsuited = {
            "backbone_training joint": self.backbone_training == "joint",
            f"diversity_similarity {self.diversity_similarity}": self.diversity_similarity != "overlap",
            "refit": self.refit,
            **dict.fromkeys(self.regularising(), True),
        }
        if name := next((name for name, given in unsuited.items() if given), None):
            raise UserError(f"diversity_space tokens cannot be used with {name}. Leave out one of the two.")

    @property
    def automatic(self) -> bool:
        return self.diversity_weight in (AUTO, None)

    def selecting(self, rule: str | None = None) -> Selecting:
        return super().selecting(rule or self.selection_rule)

    def regularising(self) -> dict[str, str | float]:
        """Return the settings of the baseline regularisers that are in use."""
        names = ["regulariser", "regulariser_weight"] * (self.regulariser != NONE)
        return {name: getattr(self, name) for name in names + ["head_dropout"] * bool(self.head_dropout)}

    def head_sets(self, num_heads: int) -> list[tuple[float, range]]:
        """Return each weight, with the indices in the bank of the heads that it pushes apart. The control has 0."""
        ladder = _LADDERS[min(max(num_heads // _SMALLEST_SET, 1), len(_LADDERS)) - 1]
        weights = ladder if self.automatic else (float(self.diversity_weight or 0),)
        edges = np.linspace(1, 1 + num_heads, len(weights) + 1).round().astype(int).tolist()
        return [(weight, range(*edges[index : index + 2])) for index, weight in enumerate(weights)]
