"""Read and replace the last layer of a model that is being trained, and compute the features that enter it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn

from hf_divbias.data.rows import subset
from hf_divbias.errors import UserError
from hf_divbias.models.last_layer import find_last_layer, last_layer_input
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.training.data import TrainerData

Weights = Mapping[str, Tensor]
"""A `weight`, (outputs, features), and a `bias`, (outputs,), if the layer has one."""

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class LastLayer:
    """The last linear layer of a trainer's model.

    Attributes:
        path: The layer's name in the model. None stands for the first head of a `MultiHeadModel`.
    """

    data: TrainerData
    path: str | None

    @property
    def linear(self) -> nn.Module:
        """The module, looked up afresh, since `model_init` replaces the model."""
        return self.data.trainer.model.get_submodule(self.path)

    @classmethod
    def find(cls, data: TrainerData, rows: Dataset) -> "LastLayer | None":
        """Try the model on one row. Return None unless its logits come from one trainable linear layer."""
        if isinstance(data.model, MultiHeadModel):
            return cls(data, None)
        model = data.trainer.model
        device = next(model.parameters()).device
        path = find_last_layer(model, {name: value.to(device) for name, value in data.rows(rows).inputs([0]).items()})
        return cls(data, path) if path and model.get_submodule(path).weight.requires_grad else None

    @classmethod
    def require(cls, data: TrainerData, rows: Dataset, who: str) -> "LastLayer":
        """Like `find`, but raise an error that names `who`, the setting or method that needs the layer."""
        if (found := cls.find(data, rows)) is None:
            raise UserError(f"{who} needs a model whose logits come straight from one linear layer, as is usual.")
        return found

    def read(self) -> Weights:
        """Return a copy of the weights, on the CPU."""
        return {name: value.float().cpu().clone() for name, value in self._tensors().items()}

    def write(self, weights: Weights) -> None:
        """Replace the weights in place, so that an optimiser keeps hold of them."""
        for name, value in self._tensors().items():
            value.copy_(weights[name])

    def features(self, rows: Dataset, indices: np.ndarray, whole_head: bool = False) -> np.ndarray:
        """Return what the layer now reads of some training rows, (rows, features). Every process must call this.

        With `whole_head`, a head with hidden layers gives what the first of them reads.
        """
        data = self.data
        data.trainer.model.eval()
        if whole_head and self.path is None:
            return data.features(rows, "train")[indices]
        if data.cached:
            cached, parts = data.features(rows, "train"), np.array_split(indices, 1 + len(indices) // _ROWS_AT_ONCE)
            device = data.model.device
            return torch.cat([self._under_head(torch.tensor(cached[n], device=device)).cpu() for n in parts]).numpy()
        inference = data.inference(self._inputs_of, self._tensors()["weight"].shape[1])
        return torch.cat(list(inference.blocks(data.rows(subset(rows, indices)), "Features of train"))).numpy()

    def _tensors(self) -> Weights:
        if self.path is not None:
            return {name: value.data for name, value in self.linear.named_parameters()}
        bank = self.data.model.bank
        return {"weight": bank.weights[-1].data[0], "bias": bank.biases[-1].data[0]}

    def _inputs_of(self, **inputs: Tensor) -> Tensor:
        model = self.data.model
        if self.path is None:
            return self._under_head(model.encode(**inputs))
        return last_layer_input(self.data.trainer.model, self.path, **inputs)

    @torch.no_grad()
    def _under_head(self, features: Tensor) -> Tensor:
        bank = self.data.model.bank
        *hidden, _ = bank(features)
        return nn.functional.leaky_relu(hidden[-1][0], bank.negative_slope) if hidden else bank.standardise(features)
