"""A running mean of the weights (Izmailov et al., UAI 2018; Cha et al., NeurIPS 2021)."""

import math
from pathlib import Path
from typing import Any

from safetensors.torch import load_model, save_model
from torch import nn
from torch.optim.swa_utils import AveragedModel

from hf_divbias.training.saving import StatefulCallback

_FILE = "average.safetensors"


class WeightAverage(StatefulCallback):
    """Averages a module over the last `share` of the updates, and gives it that mean when training ends."""

    def __init__(self, module: nn.Module, share: float) -> None:
        self.module, self.share = module, share
        self.mean = AveragedModel(module, use_buffers=True)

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
