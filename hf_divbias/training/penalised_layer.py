"""A model that trains plainly, and has its last layer fitted under the penalty whenever it is scored, saved or done."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file, save_file

from hf_divbias import processes
from hf_divbias.heads.control import rare_classes_first
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.irm_solver import fit_invariant, fit_on_main_components
from hf_divbias.training.last_layer import LastLayer, Weights
from hf_divbias.training.saving import StatefulCallback

_FILE = "plain_layer.safetensors"
_MIN_ROWS = 2000


class PenalisedLayer(StatefulCallback):
    """Swaps the last layer between its plainly trained weights and those fitted under the penalty.

    Attributes:
        plain: The layer as training left it, while the model holds the penalised one.
        reached: The penalty's weight in the latest fit.
    """

    def __init__(self, trainer: BaseTrainer, layer: LastLayer) -> None:
        self.trainer, self.layer, self.reached = trainer, layer, trainer.args.penalty_weight
        self.plain: Weights | None = None
        self._latest: tuple[Weights, float] | None = None
        self._latest_step = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._latest, self._latest_step, self.plain = None, state.global_step, None

    def apply(self, final: bool) -> None:
        """Fit the penalised layer and put it in.

        To bound the cost of evaluations, a fit before the `final` one reads no more rows than were trained on since
        the previous fit.
        """
        trainer, args, step = self.trainer, self.trainer.args, self.trainer.state.global_step
        trained = (step - self._latest_step) * trainer.pooled_batch_size * args.gradient_accumulation_steps
        most = args.penalty_rows if final or trainer.data.cached else min(args.penalty_rows, max(trained, _MIN_ROWS))
        self.plain = self.layer.read()
        if self._latest is None or step != self._latest_step:
            self._latest, self._latest_step = self._fit(self.plain, most), step
        weights, self.reached = self._latest
        self.layer.write(weights)

    def _fit(self, plain: Weights, max_rows: int) -> tuple[Weights, float]:
        """Inferred environments may differ widely in their classes, so those are balanced within each."""
        trainer, args, rows = self.trainer, self.trainer.args, self.trainer.train_dataset
        environments, inferred = trainer.training_environments().codes, trainer.inferred is not None
        strata = trainer.training_groups().codes if inferred else environments
        usable = np.arange(len(strata)) if trainer.held_out is None else np.flatnonzero(trainer.held_out)
        indices = np.sort(usable[rare_classes_first(strata[usable])[:max_rows]])
        given = self.layer.features(rows, indices), trainer.data.labels(rows, "train")[indices], environments[indices]
        fit = fit_invariant if trainer.held_out is None else fit_on_main_components
        return processes.on_main(lambda: fit(*given, plain, args.penalty_weight, args.penalty_form, inferred))

    def undo(self) -> None:
        """Put the plain layer back."""
        if self.plain is not None:
            self.layer.write(self.plain)
        self.plain = None

    @contextmanager
    def as_control(self) -> Iterator[None]:
        """Put the plain layer into the finished model for the length of the context."""
        assert self.plain is not None
        penalised = self.layer.read()
        self.layer.write(self.plain)
        try:
            yield
        finally:
            self.layer.write(penalised)

    def recall(self, checkpoint: Path) -> None:
        """Read the plain layer and the weight reached from a checkpoint, unless it holds only the model."""
        if (checkpoint / _FILE).exists():
            self.plain = stored = load_file(checkpoint / _FILE)
            self.reached = float(stored.pop("reached"))

    def save(self, checkpoint: Path) -> None:
        assert self.plain is not None
        save_file({**self.plain, "reached": self.plain["weight"].new_tensor(self.reached)}, checkpoint / _FILE)

    def load(self, checkpoint: Path) -> None:
        self.recall(checkpoint)
        self.undo()
