"""A running mean of the weights (Izmailov et al., UAI 2018; Cha et al., NeurIPS 2021)."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model, save_model
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from hf_divbias.training.saving import StatefulCallback

_FILE = "average.safetensors"


class WeightAverage(StatefulCallback):
    """Averages a module over the last `share` of the updates, and loads the mean into it when training ends."""

    def __init__(self, module: nn.Module, share: float) -> None:
        self.module, self.share = module, share
        self.mean = AveragedModel(module, avg_fn=_running_mean, use_buffers=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if state.max_steps - state.global_step < math.ceil(self.share * state.max_steps):
            self.mean.update_parameters(self.module)

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self.mean.n_averaged:
            self.module.load_state_dict(self.mean.module.state_dict())

    def save(self, checkpoint: Path) -> None:
        save_model(self.mean, str(checkpoint / _FILE))

    def load(self, checkpoint: Path) -> None:
        load_model(self.mean, checkpoint / _FILE)


def _running_mean(mean: Tensor, latest: Tensor, count: Tensor | int) -> Tensor:
    """Counters, positions and masks take their latest value. On CUDA, torch's own function fails on them."""
    if not mean.is_floating_point():
        return latest
    return torch.where(latest == mean, mean, mean + (latest - mean) / (count + 1))  # A mask may hold -inf.
