"""The penalty on heads whose input gradients are alike."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_divbias.objectives.similarities import FEATURE_BY_FEATURE, SIMILARITIES, Similarity

SCORES = ("margin", "logit", "probability")
NEGATIVE_SLOPE = 0.01

# Values of the (heads, rows, features) tensor held at once. A CPU wants them in cache, a GPU wants few launches.
_CPU_CHUNK, _ACCELERATOR_CHUNK, _FEWEST_ROWS = 2**18, 2**26, 16


def diversity_penalty(
    weights: Sequence[Tensor],
    outputs: Sequence[Tensor],
    score: str = "margin",
    similarity: str = "overlap",
    negative_slope: float = NEGATIVE_SLOPE,
) -> Tensor:
    """Return the similarity of the heads' input gradients, averaged over rows and ordered pairs of heads.

    From Teney, Abbasnejad, Lucey and van den Hengel, "Evading the Simplicity Bias" (CVPR 2022), whose formula is
    `score="logit", similarity="dot"`. It needs no labels. The heads must be linear layers with leaky ReLUs between
    them: their input gradients are then products of weights and activation masks, and need no double backward.

    Args:
        weights: For each layer, the heads' weights, (heads, outputs, inputs).
        outputs: For each layer, its output before any activation, (heads, rows, outputs). The last are the logits.
        score: What is differentiated: the top `logit`, its `margin` over the mean of the others, or its `probability`.
        similarity: `overlap`, `dot`, `absolute`, `squared` or `cosine`.
        negative_slope: That of the leaky ReLUs; 0 for plain ones.
    """
    if score not in SCORES or similarity not in SIMILARITIES:
        raise ValueError(f"score must be one of {SCORES}, and similarity one of {tuple(SIMILARITIES)}.")
    logits = outputs[-1].float()
    heads, rows, _ = logits.shape
    if heads < 2:
        return logits.new_zeros(())
    with torch.autocast(logits.device.type, enabled=False):
        slopes = _score_slopes(logits, score)
        for weight, hidden in zip(weights[:0:-1], outputs[-2::-1], strict=True):
            slopes = torch.ops.aten.leaky_relu_backward(
                slopes @ weight.float(), hidden.detach().float(), negative_slope, False
            )
        return _MeanSimilarity.apply(slopes, weights[0].float(), SIMILARITIES[similarity], heads * (heads - 1) * rows)


def _score_slopes(logits: Tensor, score: str) -> Tensor:
    """Return the derivative of each head's score with respect to its logits, (heads, rows, classes)."""
    top = logits.detach().max(-1, keepdim=True).indices
    if score == "probability":
        probabilities = logits.softmax(-1)
        return probabilities.gather(-1, top) * (torch.zeros_like(logits).scatter_(-1, top, 1.0) - probabilities)
    others = -1 / max(logits.shape[-1] - 1, 1) if score == "margin" else 0.0
    return torch.full_like(logits, others).scatter_(-1, top, 1.0)


def _tile(weight: Tensor, similarity: Similarity) -> tuple[int, int]:
    """Return how many rows and features to take at once. Features are cut only where too few rows would fit."""
    heads, _, features = weight.shape
    room = (_CPU_CHUNK if weight.device.type == "cpu" else _ACCELERATOR_CHUNK) // heads
    if similarity in FEATURE_BY_FEATURE:
        features = min(features, 2 ** (room // (4 * _FEWEST_ROWS)).bit_length())
    return max(_FEWEST_ROWS, room // features), features


class _MeanSimilarity(torch.autograd.Function):
    """The similarity of u = slopes @ weight. Value and gradients are found together, so u is never held whole."""

    @staticmethod
    def forward(ctx: Any, slopes: Tensor, weight: Tensor, similarity: Similarity, terms: int) -> Tensor:
        rows, features = _tile(weight, similarity)
        parts = slopes.split(rows, dim=1)
        slope_descents = [part.new_zeros(part.shape) for part in parts] if ctx.needs_input_grad[0] else []
        weight_descents, values = [], []
        for block in weight.split(features, dim=2):
            block, transposed = block.contiguous(), block.mT.contiguous()
            weight_descents.append(torch.zeros_like(block))
            for place, part in enumerate(parts):
                descent, value = similarity(torch.bmm(part, block))
                weight_descents[-1].baddbmm_(part.mT, descent)
                if slope_descents:
                    slope_descents[place].baddbmm_(descent, transposed)
                if value is not None:
                    values.append(value)
        weight_descent = torch.cat(weight_descents, dim=2)
        ctx.save_for_backward(torch.cat(slope_descents, dim=1) if slope_descents else None, weight_descent)
        ctx.factor = -2 / terms
        # A similarity that gives no value is homogeneous of degree two in the weight: it is ½ ⟨weight, ∂S/∂weight⟩.
        return (torch.stack(values).sum() if values else -(weight * weight_descent).sum()) / terms

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        factor = upstream * ctx.factor
        return *(None if descent is None else descent * factor for descent in ctx.saved_tensors), None, None
