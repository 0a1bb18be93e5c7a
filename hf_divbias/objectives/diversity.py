"""The penalty on heads whose input gradients are alike."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_divbias.objectives import gradients
from hf_divbias.objectives.gradients import NEGATIVE_SLOPE, SCORES
from hf_divbias.objectives.similarities import FEATURE_BY_FEATURE, SIMILARITIES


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

    Example:
        Two linear heads that read different features do not overlap. Two that read the same one do.

        >>> import torch
        >>> from hf_divbias.objectives import diversity_penalty
        >>> weights = torch.tensor([[[1.0, 0.0], [-1.0, 0.0]], [[0.0, 1.0], [0.0, -1.0]]])
        >>> logits = torch.ones(5, 2) @ weights.mT
        >>> float(diversity_penalty([weights], [logits])), float(diversity_penalty([weights[[0, 0]]], [logits]))
        (0.0, 4.0)
    """
    if score not in SCORES or similarity not in SIMILARITIES:
        raise ValueError(f"score must be one of {SCORES}, and similarity one of {tuple(SIMILARITIES)}.")
    logits = outputs[-1].float()
    heads, rows, _ = logits.shape
    if heads < 2:
        return logits.new_zeros(())
    count, function = heads * (heads - 1) * rows, SIMILARITIES[similarity]
    by_feature = function in FEATURE_BY_FEATURE
    with torch.autocast(logits.device.type, enabled=False):
        if by_feature and gradients.has_gradient_table(weights, score):
            table, chosen = gradients.gradient_table(weights[0], logits, score)
            return _PairSum.apply(table, chosen, similarity == "overlap") / count
        factors = gradients.gradient_factors(weights, outputs, score, negative_slope)
        return gradients.TiledMean.apply(*factors, lambda u, scratch, _: function(u, scratch), by_feature, count)


class _PairSum(torch.autograd.Function):
    """Σ_{i≠j} a_i · a_j = ‖Σa_i‖² − Σ‖a_i‖² over a `gradient_table`, where a is u or |u|. No row's u is formed."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, chosen: Tensor, magnitudes: bool) -> Tensor:
        sizes = table.abs() if magnitudes else table
        half = (chosen.T @ (chosen @ sizes)).addcmul_(sizes, chosen.sum(0)[:, None], value=-1)
        value = torch.dot(half.flatten(), sizes.flatten())
        ctx.save_for_backward(half.mul_(torch.sign(table, out=sizes)) if magnitudes else half)
        return value

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * (2 * upstream), None, None
