"""Follow every head's accuracy through training, for the setting `head_figures`."""

from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainerCallback

from hf_divbias.data.rows import sample_indices
from hf_divbias.data.task import Task
from hf_divbias.errors import UserError
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.diversity import DiversityTrainer

_POINTS, _TRACKED_ROWS, _MAPPED_ROWS = 25, 4096, 512


class HeadTracker(TrainerCallback):
    """Notes the accuracies in the trainer's history, which checkpoints keep. Nothing is ever chosen by them."""

    def __init__(self, trainer: BaseTrainer, task: Task) -> None:
        if not isinstance(trainer, DiversityTrainer) or not trainer.data.cached:
            raise UserError("head_figures needs the method diverse, with backbone_training frozen or first.")
        self.data, self.pool = trainer.data, trainer.pool
        names = [name for name in task.splits if name.startswith("test")]
        self.splits = {name: task.splits[name] for name in names or {"validation"} & {*task.splits} or ["train"]}
        self.labels = {name: self.data.labels(rows, name) for name, rows in self.splits.items()}
        trainer.add_callback(self)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        step, steps = state.global_step, state.max_steps
        if step == 1 or step * _POINTS // steps > (step - 1) * _POINTS // steps:
            state.log_history.append({"step": step, "head_accuracy": {n: self._accuracies(n) for n in self.splits}})

    def draw(self, history: list[dict], folder: Path) -> None:
        """Write the curves and, for raw pixels, the gradient maps."""
        from hf_divbias.reporting import figures  # Other runs need not wait for matplotlib.

        figures.write_curves(history, folder)
        if self.data.model.backbone is None:
            sample = [self._sample(name, _MAPPED_ROWS // len(self.splits) + 1)[0] for name in self.splits]
            figures.write_maps(self.data.model, np.concatenate(sample), folder)

    def _sample(self, name: str, most: int) -> tuple[np.ndarray, np.ndarray]:
        indices = sample_indices(len(self.labels[name]), most)
        return self.data.features(self.splits[name], name)[indices], self.labels[name][indices]

    def _accuracies(self, name: str) -> list[float]:
        features, labels = self._sample(name, _TRACKED_ROWS)
        return (self.pool.predict(features).heads[: 1 + self.pool.num_diverse] == labels).mean(1).round(4).tolist()
