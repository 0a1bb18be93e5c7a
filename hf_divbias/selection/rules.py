"""The choice of a head."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hf_divbias.adaptation.estimate import Estimate, Gain, LabelProblem, SourceScores
from hf_divbias.data.roles import Role, suffix
from hf_divbias.errors import require_choice
from hf_divbias.heads.blind import BLIND
from hf_divbias.models.multi_head import CONTROL

RULES = ("accuracy", "likelihood", "worst_group", "worst_class")
ADAPT, BY_ID, BY_NAME = "adapt", "id", "name"
NEEDED_PROBABILITY = 0.8

_DRAWS, _WEIGHTS_AT_ONCE = 2000, 2**23
_LEAST_PROBABILITY = 0.01  # No one row, perhaps mislabelled, costs more likelihood than this.


@dataclass(frozen=True)
class Teaching:
    """What a teacher on a pretrained backbone offers the user's own classifier.

    Attributes:
        estimate, gain: The teacher's.
        ahead: Whether it is clearly better than a new last layer, so that fine-tuning is worth its time.
        done: Whether the model was fine-tuned on its answers. The choice's `head` is then not what was exported.
        seconds: The time that the fine-tuning took.
    """

    backbone: str
    estimate: Estimate | None
    gain: Gain | None
    ahead: bool
    done: bool = False
    seconds: float = 0.0


@dataclass(frozen=True)
class Choice:
    """Which head was chosen, and how sure that is.

    Attributes:
        best: The head that scored highest. `head` is the control instead if the evidence for it is too weak.
        right: The number of rows that `best` has right. They chose it, so this flatters it. Under `adapt`, each row
            is judged by its leave-one-out logits.
        chance_better: The probability that `best` beats the control on further rows like these.
        chance_best: The probability that no other head beats it there.
        disputed: Whether the rows are those that `ask` picked, and so no fair sample.
        shifted: Whether the target rows can be told from the training rows. This and the rest are known under `adapt`.
        estimate: Of the metric in use, once there are enough labels.
        gain: Of that metric, over the control.
        source: What the repair costs on rows like the training ones.
        label_more: Whether the head is still learning from further labels.
        label_problem: Why the labels look wrong, if they do.
        teaching: Known for the user's own classifier, once there are enough labels.
        earlier: How many of the `rows` belong to earlier targets. All other figures are about the rest.
        carried: How far those labels count, from 0 to 1.
        distilled: If a stock classifier was taught the head's answers, the share of held-out rows on which they agree.
    """

    head: str
    rule: str
    rows: int = 0
    best: str | None = None
    right: int = 0
    control_right: int = 0
    chance_better: float = 0.0
    chance_best: float = 0.0
    disputed: bool = False
    shifted: bool | None = None
    estimate: Estimate | None = None
    gain: Gain | None = None
    source: SourceScores | None = None
    label_more: bool | None = None
    label_problem: LabelProblem | None = None
    teaching: Teaching | None = None
    earlier: int = 0
    carried: float | None = None
    distilled: float | None = None

    @property
    def current(self) -> int:
        """The number of labels of the current target."""
        return self.rows - self.earlier

    @property
    def is_adapted(self) -> bool:
        """Whether the model was fitted to the current target, or checked by labels from it."""
        return self.current > 0 or (self.rule == ADAPT and not self.rows and self.head != CONTROL)

    @property
    def fine_tuned(self) -> bool:
        """Whether the exported model is no head, but was fine-tuned on a teacher's answers or on the head's."""
        return self.distilled is not None or (self.teaching is not None and self.teaching.done)

    def __str__(self) -> str:
        if self.distilled is None:
            return self._how()
        return (
            f"{self._how()} It reads tokens, so a stock classifier was distilled from it, which gives the same answer "
            f"on {self.distilled:.0%} of held-out rows."
        )

    def _how(self) -> str:
        if self.rule == BY_ID:
            return f"The {'control' if self.head == CONTROL else 'last layer'} was picked by hand, and not by labels."
        if self.rule == BY_NAME:
            return "The last layer was refitted to ignore a named cue, with no target label."
        labels = f"{self.rows:,} label{'s' * (self.rows != 1)}"
        if self.earlier:
            labels += f" ({self.earlier:,} of them from earlier targets)"
        if self.teaching and self.teaching.done:
            return (
                f"The classifier was fine-tuned on the target rows, with the answers of a teacher that had {labels}. "
                "An estimate on those rows flatters it."
            )
        if self.rule == ADAPT:
            return self._adaptation(labels)
        rule = self.rule.replace("_", "-") + (" accuracy" if self.rule.startswith("worst") else "")
        if self.head != CONTROL:
            return f"Of the candidate last layers, the one with the highest {rule} on {labels} was chosen."
        return f"The control was kept: no other last layer has a clearly higher {rule} on {labels}."

    def _adaptation(self, labels: str) -> str:
        if self.head == CONTROL:
            return f"The control was kept: {labels} gave no reason to change it."
        if self.head == BLIND:
            return f"The last layer was refitted to ignore a named cue, and {labels} gave no reason to change it."
        if not self.rows:
            return "With no label yet, the last layer was refitted with the unlabelled target rows."
        return f"The last layer was refitted with {labels}."


def choose_head(
    logit_blocks: Iterable[Tensor],
    labels: np.ndarray,
    ids: Sequence[str],
    rule: str = "accuracy",
    groups: np.ndarray | None = None,
) -> Choice:
    """Choose among `ids`, of which the first is the control, given logits in blocks of (rows, heads, classes).

    Ties go to the control, and then to the likelier head. Probabilities come from a Bayesian bootstrap over the rows,
    with one imagined row in the control's favour and one against it: for accuracy, that is a uniform prior on which
    of the two is right where they differ.
    """
    require_choice("rule", rule, RULES)
    right, likelihood = _row_scores(logit_blocks, labels)
    scores = likelihood if rule == "likelihood" else right
    cells = {"worst_group": labels if groups is None else groups, "worst_class": labels}.get(
        rule, np.zeros_like(labels)
    )
    members = [np.flatnonzero(cells == cell) for cell in np.unique(cells)]
    totals = np.min([scores[rows].mean(0) for rows in members], axis=0)
    tied = totals >= totals.max() - 1e-9
    best = 0 if tied[0] else int(np.where(tied, likelihood.sum(0), -np.inf).argmax())

    rng, draws = np.random.default_rng(0), max(100, min(_DRAWS, _WEIGHTS_AT_ONCE // len(labels)))
    weights = (rng.standard_exponential((draws, len(rows))) for rows in members)
    drawn = np.min([w @ scores[rows] / w.sum(1, keepdims=True) for w, rows in zip(weights, members, strict=True)], 0)
    imagined = np.subtract(*rng.standard_exponential((2, draws))) * len(members) / len(labels)
    probability = float((drawn[:, best] - drawn[:, 0] + imagined > 0).mean()) if best else 0.0
    return Choice(
        head=ids[best if probability >= NEEDED_PROBABILITY else 0],
        rule=rule,
        rows=len(labels),
        best=ids[best],
        right=int(right[:, best].sum()),
        control_right=int(right[:, 0].sum()),
        chance_better=probability,
        chance_best=float((1 / (tops := drawn >= drawn.max(1, keepdims=True) - 1e-9).sum(1) * tops[:, best]).mean()),
    )


def selections_among(splits: Iterable[str]) -> list[str]:
    """Return the splits that choose heads."""
    return Role.SELECTION.among(splits)


def selection_for(split: str, selections: Collection[str]) -> str | None:
    """Return the selection split that chooses the head for `split`, or None if the control stands."""
    if split in selections:
        return split
    if Role.TEST.has(split) and (own := Role.SELECTION + suffix(split)) in selections:
        return own
    return "selection" if "selection" in selections else None


def main_selection(selections: Collection[str]) -> str | None:
    """Return the selection split that chooses the head in `model/`."""
    return next(iter(selections)) if len(selections) == 1 else selection_for("test", selections)


def _row_scores(logit_blocks: Iterable[Tensor], labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each head is right on each row, and its log-likelihood there, (rows, heads) each."""
    right, likelihood, start = [], [], 0
    for logits in logit_blocks:
        truth = torch.tensor(labels[start : start + len(logits)])
        right.append(logits.argmax(-1) == truth[:, None])
        probabilities = logits.double().softmax(-1)[torch.arange(len(truth)), :, truth]
        likelihood.append((probabilities + _LEAST_PROBABILITY).log())
        start += len(logits)
    return torch.cat(right).double().numpy(), torch.cat(likelihood).numpy()
