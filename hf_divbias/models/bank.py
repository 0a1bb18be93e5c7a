"""Many heads of one shape, held as stacked tensors."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from transformers import initialization

STATISTICS_MOMENTUM = 0.05
UNUSED_MARGIN = 20.0  # The logit of a class that a head does not know lies so far under the mean of the others.

Head = list[tuple[Tensor, Tensor]]
"""One head's layers, each a weight (outputs, inputs) and a bias (outputs,). It reads the features as they come."""


class HeadBank(nn.Module):
    """Linear or MLP heads that read the same features, after those are centred and divided by one number.

    Attributes:
        weights: For each layer, (heads, outputs, inputs).
        biases: For each layer, (heads, outputs).
    """

    centre: Tensor
    scale: Tensor
    batches_seen: Tensor

    def __init__(self, num_heads: int, layer_sizes: Sequence[int], negative_slope: float) -> None:
        super().__init__()
        self.negative_slope = negative_slope
        shapes = [(num_heads, outputs, inputs) for inputs, outputs in pairwise(layer_sizes)]
        self.weights = nn.ParameterList(torch.empty(shape) for shape in shapes)
        self.biases = nn.ParameterList(torch.empty(shape[:2]) for shape in shapes)
        self.register_buffer("centre", torch.empty(layer_sizes[0]))
        self.register_buffer("scale", torch.empty(()))
        self.register_buffer("batches_seen", torch.empty(()))

    def reset_parameters(self) -> None:
        """Draw each head's values from ±1/√inputs, sparing those that a checkpoint has filled."""
        for weight, bias in zip(self.weights, self.biases, strict=True):
            bound = weight.shape[-1] ** -0.5
            initialization.uniform_(weight, -bound, bound)
            initialization.uniform_(bias, -bound, bound)
        initialization.zeros_(self.centre)
        initialization.ones_(self.scale)
        initialization.zeros_(self.batches_seen)

    def standardise(self, features: Tensor) -> Tensor:
        """Return the features as the first layer reads them."""
        return (features.to(self.weights[0].dtype) - self.centre) / self.scale

    def forward(self, features: Tensor, dropout: float = 0.0) -> list[Tensor]:
        """Return each layer's output before its activation, (heads, rows, outputs). The last are the logits.

        Heads stay in float32 under mixed precision: they cost little, and centring needs the digits. `dropout` acts on
        each layer's input; the heads share the mask of the features, so the first layer is still one product.
        """
        with torch.autocast(features.device.type, enabled=False):
            (first, first_bias), *rest = zip(self.weights, self.biases, strict=True)
            standard = nn.functional.dropout(self.standardise(features), dropout)
            joined = nn.functional.linear(standard, first.flatten(0, 1), first_bias.flatten())
            outputs = [joined.unflatten(1, first_bias.shape).transpose(0, 1).contiguous()]
            for weight, bias in rest:
                hidden = nn.functional.dropout(nn.functional.leaky_relu(outputs[-1], self.negative_slope), dropout)
                outputs.append(torch.baddbmm(bias[:, None], hidden, weight.mT))
            return outputs

    def set_statistics(self, mean: Tensor, variance: Tensor | float) -> None:
        """Set the features' mean, (features,), and their variance averaged over features."""
        self.centre = mean.to(self.centre)
        self.scale = torch.as_tensor(variance).clamp_min(1e-12).sqrt().to(self.scale)

    @torch.no_grad()
    def track_statistics(self, features: Tensor) -> None:
        """Move the statistics towards those of a batch, (rows, features), for a backbone that is being trained."""
        features = features.float()
        self.batches_seen = self.batches_seen + 1
        rate = self.batches_seen.reciprocal().clamp_min(STATISTICS_MOMENTUM)
        mean = self.centre.lerp(features.mean(0), rate)
        variance = (features - mean).square().mean()
        self.set_statistics(mean, self.scale.square().lerp(torch.where(variance > 0, variance, 1.0), rate))

    @torch.no_grad()
    def head(self, index: int) -> Head:
        """Return copies of one head's weights and biases, with the centring and scaling folded into the first."""
        layers = [(w[index].clone(), b[index].clone()) for w, b in zip(self.weights, self.biases, strict=True)]
        weight, bias = layers[0]
        weight /= self.scale
        bias -= weight @ self.centre
        return layers

    @torch.no_grad()
    def set_head(self, index: int, head: Head) -> None:
        """Undo `head`: make these layers, which read the features as they come, one of the bank's heads."""
        for weights, biases, (weight, bias) in zip(self.weights, self.biases, head, strict=True):
            weights[index], biases[index] = weight, bias
        self.biases[0][index] += self.weights[0][index] @ self.centre
        self.weights[0][index] *= self.scale

    @torch.no_grad()
    def resize(self, kept: int, classes: int) -> None:
        """Keep the outputs of the first classes, and fill up to `classes` with ones that no head ever answers."""
        for layers, margin in ((self.weights, 0.0), (self.biases, UNUSED_MARGIN)):
            own = layers[-1][:, :kept]
            layers[len(layers) - 1] = nn.Parameter(
                torch.cat([own, *[own.mean(1, keepdim=True) - margin] * (classes - kept)], 1)
            )

    @classmethod
    def of(cls, heads: Sequence[Head], negative_slope: float, device: torch.device) -> "HeadBank":
        """Stack heads of one shape."""
        first = heads[0][0][0]
        bank = cls(len(heads), [first.shape[1], *(len(bias) for _, bias in heads[0])], negative_slope)
        for layer, values in enumerate(zip(*heads, strict=True)):
            bank.weights[layer], bank.biases[layer] = (
                nn.Parameter(torch.stack([torch.as_tensor(part).to(device).float() for part in parts]))
                for parts in zip(*values, strict=True)
            )
        bank.centre, bank.scale, bank.batches_seen = torch.zeros(first.shape[1]), torch.ones(()), torch.zeros(())
        return bank.to(device)


def apply_head(head: Head, features: Tensor, negative_slope: float) -> Tensor:
    """Return one head's logits, (rows, classes)."""
    values = nn.functional.linear(features, *head[0])
    for layer in head[1:]:
        values = nn.functional.linear(nn.functional.leaky_relu(values, negative_slope), *layer)
    return values
