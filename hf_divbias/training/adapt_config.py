"""The settings of the default method."""

from dataclasses import dataclass

from hf_divbias.errors import UserError
from hf_divbias.heads.pool import HeadKind
from hf_divbias.selection.choose import Selecting
from hf_divbias.selection.rules import ADAPT
from hf_divbias.training.config import FINE_TUNING_RATE, BaseConfig, new_default, setting


@dataclass
class AdaptConfig(BaseConfig):
    """The arguments of `AdaptTrainer`."""

    metric: str = setting(
        "balanced_accuracy", "What the head is chosen for: balanced_accuracy, accuracy, macro_f1 or worst_group."
    )
    ignore_words: list[str] = setting([], "Words or phrases that the model is to be blind to.")
    ignore_column: str | None = setting(None, "A column of the training rows that marks a cue to be blind to.")
    ignore_cues: list[dict] = setting([], "The definitions of findings to be blind to. ignore_findings fills it in.")
    target_heads: bool | None = setting(
        None, "Add heads that are independent on the target rows. Default: on, unless diversity_weight is a number."
    )
    word_head: bool | None = setting(
        None, "For text, add a head that ignores give-away phrases. Default: on, unless diversity_weight is a number."
    )

    backbone_training: str = new_default("backbone_training", "frozen")
    backbone_learning_rate: float | None = new_default("backbone_learning_rate", FINE_TUNING_RATE)

    def __post_init__(self) -> None:
        if self.ignore_column and self.group_column not in (None, self.ignore_column):
            raise UserError("ignore_column also gives the groups, so group_column cannot name another column.")
        self.group_column: str | None = self.group_column or self.ignore_column
        for name in ("target_heads", "word_head"):
            setattr(self, name, self.automatic if getattr(self, name) is None else getattr(self, name))
        self.selecting()
        super().__post_init__()

    @property
    def automatic(self) -> bool:
        """Whether the control is cross-validated and other candidates are fitted, as no paper's recipe does."""
        return True

    @property
    def ignores(self) -> bool:
        """Whether a cue is named."""
        return bool(self.ignore_words or self.ignore_column or self.ignore_cues)

    def selecting(self, rule: str | None = None) -> Selecting:
        """Return how a head is chosen."""
        return Selecting(rule or ADAPT, self.metric)

    def wants(self, kind: HeadKind) -> bool:
        """Say whether heads of this kind are fitted after the control."""
        return getattr(self, kind.switch, False) if kind.switch else self.automatic
