"""The two-phase early stopping of Dranker, He and Belinkov (NeurIPS 2021)."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor, nn

STOPPING_RULES = ("none", "strict", "tolerant")
ROUNDS_PER_EPOCH = 5

_STATE, _WEIGHTS = "stopping.json", "last_good.safetensors"


@dataclass
class Progress:
    """The state of early stopping. A round is one evaluation; it is bad if it does not improve on earlier ones.

    Attributes:
        switch_step: The step at which the warm-up was cut short, if it was.
        lowest: The lowest objective, validation risk and training risk of all earlier rounds, in either phase.
        training_risk: The sum of the training risk in this round, and the number of batches.
    """

    bad_rounds: int = 0
    switch_step: int | None = None
    stopped: bool = False
    lowest: list[float] | None = None
    training_risk: list[float] = field(default_factory=lambda: [0.0, 0])


class Stopper:
    """Judges each round of validation, and keeps the weights of the last one that was not bad."""

    def __init__(self, rule: str, patience: int) -> None:
        self.rule, self.patience = rule, patience
        self.progress = Progress()
        self.weights: dict[str, Tensor] = {}

    def note_training_risk(self, risk: float) -> None:
        """Count one training batch."""
        self.progress.training_risk[0] += risk
        self.progress.training_risk[1] += 1

    def out_of_patience(self, model: nn.Module, objective: float, risk: float, constrained: bool) -> bool:
        """Record a round. After `patience` bad ones in a row, restore the last good weights and return True."""
        progress = self.progress
        total, batches = progress.training_risk
        values = [objective, risk, total / batches]
        if self._is_bad(values, constrained):
            progress.bad_rounds += 1
        else:
            progress.bad_rounds = 0
            self.weights = {name: value.detach().cpu().clone().contiguous() for name, value in _moving(model).items()}
        progress.lowest = list(map(min, zip(values, progress.lowest or values, strict=True)))
        progress.training_risk = [0.0, 0]
        if progress.bad_rounds < self.patience:
            return False
        progress.bad_rounds = 0
        self.restore(model)
        return True

    def restore(self, model: nn.Module) -> None:
        """Give the model the weights of the last round that was not bad."""
        model.load_state_dict(self.weights, strict=False)

    def save(self, checkpoint: Path) -> None:
        """Write the state into a checkpoint."""
        save_file(self.weights, checkpoint / _WEIGHTS)
        (checkpoint / _STATE).write_text(json.dumps(asdict(self.progress)))

    def load(self, checkpoint: Path) -> None:
        """Read the state from a checkpoint, if that was written with early stopping on."""
        if (checkpoint / _STATE).exists():
            self.progress = Progress(**json.loads((checkpoint / _STATE).read_text()))
            self.weights = load_file(checkpoint / _WEIGHTS)

    def _is_bad(self, values: list[float], constrained: bool) -> bool:
        if self.progress.lowest is None:
            return False
        (objective, risk, training_risk), (best, best_risk, best_training_risk) = values, self.progress.lowest
        overfit = training_risk < best_training_risk and risk >= best_risk
        if self.rule == "strict":
            return objective >= best or overfit
        return (objective >= best + 0.2 * abs(best) or overfit) if constrained else objective >= best + 0.1 * abs(best)


def _moving(model: nn.Module) -> dict[str, Tensor]:
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    return {name: value for name, value in model.state_dict().items() if name not in frozen}
