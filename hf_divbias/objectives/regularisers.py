"""The regularisers that Teney et al. (CVPR 2022) compare with. Each acts on one head at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hf_divbias.objectives import gradients


@dataclass(frozen=True)
class _Norm:
    """Σ |u|^power over the features: of u's positive part if `rectified`, and of h · u if `times_features`."""

    power: int
    rectified: bool = False
    times_features: bool = False


_NORMS = {
    "gradient_l1": _Norm(1),
    "jacobian": _Norm(2),
    "rectified": _Norm(2, rectified=True),
    "feature_gradient_l1": _Norm(1, times_features=True),
    "feature_gradient_l2": _Norm(2, times_features=True),
}
REGULARISERS = (*_NORMS, "spectral")


def regulariser_penalty(
    weights: Sequence[Tensor],
    outputs: Sequence[Tensor],
    features: Tensor,
    regulariser: str,
    score: str = "margin",
    negative_slope: float = gradients.NEGATIVE_SLOPE,
) -> Tensor:
    """Return a regulariser's value, averaged over heads and rows. Below, u is a head's input gradient.

    Args:
        weights: For each layer, the heads' weights, (heads, outputs, inputs).
        outputs: For each layer, its output before any activation, (heads, rows, outputs). The last are the logits.
        features: What the first layer reads, h, (rows, features). As a factor it counts as a constant.
        regulariser: `gradient_l1` (Σ|u|), `jacobian` (Σu²), `rectified` (Σ max(u, 0)²), `feature_gradient_l1`
            (Σ|h·u|), `feature_gradient_l2` (Σ(h·u)²) or `spectral` (Σ logits², spectral decoupling).
        score: What is differentiated: the top `logit`, its `margin` over the mean of the others, or its `probability`.
        negative_slope: That of the leaky ReLUs; 0 for plain ones.

    Example:
        >>> import torch
        >>> from hf_divbias.objectives import regulariser_penalty
        >>> weights, features = torch.tensor([[[1.0, 2.0], [0.0, 0.0]]]), torch.ones(5, 2)
        >>> float(regulariser_penalty([weights], [features @ weights.mT], features, "jacobian"))
        5.0
    """
    if score not in gradients.SCORES or regulariser not in REGULARISERS:
        raise ValueError(f"score must be one of {gradients.SCORES}, and regulariser one of {REGULARISERS}.")
    logits = outputs[-1].float()
    count = logits.shape[0] * logits.shape[1]
    if regulariser == "spectral":
        return logits.square().sum() / count
    norm = _NORMS[regulariser]
    with torch.autocast(logits.device.type, enabled=False):
        factors = features.detach().float().abs() ** norm.power if norm.times_features else None
        if gradients.has_gradient_table(weights, score):
            table, chosen = gradients.gradient_table(weights[0], logits, score)
            sizes = (table.relu() if norm.rectified else table.abs()) ** norm.power
            return (sizes * (chosen.sum(0)[:, None] if factors is None else chosen.T @ factors)).sum() / count
        slopes, weight = gradients.gradient_factors(weights, outputs, score, negative_slope)
        return gradients.TiledMean.apply(slopes, weight, partial(_term, norm, factors), True, count)


def _term(
    norm: _Norm, factors: Tensor | None, u: Tensor, scratch: Tensor, tile: tuple[slice, slice]
) -> tuple[Tensor, Tensor | None]:
    factor = 1.0 if factors is None else factors[tile]
    if norm.power == 2:
        return (u.relu_() if norm.rectified else u).mul_(-factor), None
    descent = torch.sign(u, out=scratch).mul_(-0.5 * factor)
    return descent, -2 * torch.dot(descent.flatten(), u.flatten())
