"""The heads' input gradients u, and sums over them, without a double backward.

Heads are linear layers with leaky ReLUs between them, so u = slopes @ first layer's weight, where the slopes are
products of the later weights and the activation masks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

SCORES = ("margin", "logit", "probability")
NEGATIVE_SLOPE = 0.01

# Values of the (heads, rows, features) tensor held at once. A CPU wants them in cache, a GPU wants few launches.
_CPU_CHUNK, _ACCELERATOR_CHUNK, _FEWEST_ROWS = 2**18, 2**26, 16

Term = Callable[[Tensor, Tensor, tuple[slice, slice]], tuple[Tensor, Tensor | None]]
"""Takes a tile of u and a spare one, which it may both overwrite, and the tile's rows and features. For its sum S it
returns -½ ∂S/∂u, and S itself unless that is homogeneous of degree two in u. The odd factor saves passes over the
step's largest tensor."""


def gradient_factors(
    weights: Sequence[Tensor], outputs: Sequence[Tensor], score: str, negative_slope: float
) -> tuple[Tensor, Tensor]:
    """Return slopes, (heads, rows, outputs), and a weight, (heads, outputs, features), whose product is u.

    Under one hidden layer the margin of two classes has one slope for each unit, up to its sign. That goes into the
    weight, and the slopes then need no gradient, which spares one of three products.
    """
    if len(weights) != 2 or outputs[-1].shape[-1] != 2 or score != "margin":
        return first_layer_slopes(weights, outputs, score, negative_slope), weights[0].float()
    hidden, logits, last = outputs[0].detach().float(), outputs[1].detach(), weights[1].float()
    signs = torch.where(logits[..., :1] >= logits[..., 1:], 1.0, -1.0).expand_as(hidden)
    slopes = torch.ops.aten.leaky_relu_backward(signs, hidden, negative_slope, False)
    return slopes, (last[:, 0] - last[:, 1])[..., None] * weights[0].float()


def first_layer_slopes(
    weights: Sequence[Tensor], outputs: Sequence[Tensor], score: str, negative_slope: float
) -> Tensor:
    """Return the derivative of each head's score with respect to its first layer's output, (heads, rows, outputs)."""
    logits = outputs[-1].float()
    top = logits.detach().max(-1, keepdim=True).indices
    if score == "probability":
        probabilities = logits.softmax(-1)
        slopes = probabilities.gather(-1, top) * (torch.zeros_like(logits).scatter_(-1, top, 1.0) - probabilities)
    else:
        slopes = torch.full_like(logits, _slope_of_others(logits, score)).scatter_(-1, top, 1.0)
    for weight, hidden in zip(weights[:0:-1], outputs[-2::-1], strict=True):
        slopes = torch.ops.aten.leaky_relu_backward(
            slopes @ weight.float(), hidden.detach().float(), negative_slope, False
        )
    return slopes


def has_gradient_table(weights: Sequence[Tensor], score: str) -> bool:
    """Say whether u depends on the row only through the predicted class, as it does for linear heads."""
    return len(weights) == 1 and score != "probability"


def gradient_table(weight: Tensor, logits: Tensor, score: str) -> tuple[Tensor, Tensor]:
    """Return u for each head and class, (heads · classes, features), and the rows that have it, (rows, the same)."""
    weight, logits = weight.float(), logits.detach().float().transpose(0, 1)
    if others := _slope_of_others(logits, score):
        weight = torch.add(others * weight.sum(1, keepdim=True), weight, alpha=1 - others)
    chosen = logits.new_zeros(logits.shape).scatter_(-1, logits.max(-1, keepdim=True).indices, 1.0)
    return weight.flatten(0, 1), chosen.flatten(1)


def _slope_of_others(logits: Tensor, score: str) -> float:
    return -1 / max(logits.shape[-1] - 1, 1) if score == "margin" else 0.0


def _tiles(slopes: Tensor, weight: Tensor, by_feature: bool) -> tuple[list[slice], list[slice]]:
    """Return the rows and the features to take at once. Features are cut only where too few rows would fit."""
    heads, _, features = weight.shape
    room = (_CPU_CHUNK if weight.device.type == "cpu" else _ACCELERATOR_CHUNK) // heads
    width = min(features, 2 ** (room // (4 * _FEWEST_ROWS)).bit_length()) if by_feature else features
    height = max(_FEWEST_ROWS, 2 ** (room // width - 1).bit_length())
    rows = [slice(start, start + height) for start in range(0, slopes.shape[1], height)]
    return rows, [slice(start, start + width) for start in range(0, features, width)]


class TiledMean(torch.autograd.Function):
    """A `Term` of u = slopes @ weight, divided by `count`. Value and gradients are found together, tile by tile.

    `by_feature` says that the term is a sum over the features, and so can be found on a few of them at a time.
    """

    @staticmethod
    def forward(ctx: Any, slopes: Tensor, weight: Tensor, term: Term, by_feature: bool, count: int) -> Tensor:
        row_tiles, feature_tiles = _tiles(slopes, weight, by_feature)
        parts = [slopes[:, rows] for rows in row_tiles]
        slope_descents = [part.new_zeros(part.shape) for part in parts] if ctx.needs_input_grad[0] else []
        weight_descents, values = [], []
        # Fresh memory for each tile would cost as much as its product.
        spare = slopes.new_empty(2, len(weight) * parts[0].shape[1] * weight[..., feature_tiles[0]].shape[2])
        for features in feature_tiles:
            block = weight[..., features].contiguous()
            transposed = block.mT.contiguous() if slope_descents else block.mT
            weight_descents.append(torch.zeros_like(block))
            for index, (rows, part) in enumerate(zip(row_tiles, parts, strict=True)):
                shape = torch.Size((*part.shape[:2], block.shape[2]))
                u, scratch = (one[: shape.numel()].view(shape) for one in spare)
                descent, value = term(torch.bmm(part, block, out=u), scratch, (rows, features))
                weight_descents[-1].baddbmm_(part.mT, descent)
                if slope_descents:
                    slope_descents[index].baddbmm_(descent, transposed)
                if value is not None:
                    values.append(value)
        weight_descent = torch.cat(weight_descents, dim=2)
        ctx.save_for_backward(torch.cat(slope_descents, dim=1) if slope_descents else None, weight_descent)
        ctx.factor = -2 / count
        # What is homogeneous of degree two in the weight equals ½ ⟨weight, ∂S/∂weight⟩.
        return (torch.stack(values).sum() if values else -torch.dot(weight.flatten(), weight_descent.flatten())) / count

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        factor = upstream * ctx.factor
        return *(None if descent is None else descent * factor for descent in ctx.saved_tensors), None, None, None
