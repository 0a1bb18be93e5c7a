"""How alike the heads' input gradients are.

Each function is a `gradients.Term` of u, (heads, rows, features): a sum over rows and ordered pairs of different heads.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Similarity = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]


def overlap(u: Tensor, scratch: Tensor) -> tuple[Tensor, None]:
    """|u_i| · |u_j|, with element-wise magnitudes. S = ‖Σ|u_i|‖² − Σ‖u_i‖², so no pair is formed."""
    total = torch.abs(u, out=scratch).sum(0)
    return u.addcmul_(torch.sign(u, out=scratch), total, value=-1), None


def dot(u: Tensor, scratch: Tensor) -> tuple[Tensor, None]:
    """u_i · u_j, as published. S = ‖Σu_i‖² − Σ‖u_i‖², which has no lower bound."""
    return u.sub_(u.sum(0)), None


def absolute(u: Tensor, scratch: Tensor) -> tuple[Tensor, None]:
    """|u_i · u_j|."""
    return -_mix(_products(u).sign_(), u), None


def squared(u: Tensor, scratch: Tensor) -> tuple[Tensor, Tensor]:
    """(u_i · u_j)²."""
    products = _products(u)
    return -2 * _mix(products, u), products.square().sum()


def cosine(u: Tensor, scratch: Tensor) -> tuple[Tensor, Tensor]:
    """The squared cosine of the angle between u_i and u_j."""
    lengths = u.norm(dim=-1, keepdim=True).clamp_min(1e-8)
    directions = u / lengths
    descent, value = squared(directions, scratch)
    return (descent - directions * (descent * directions).sum(-1, keepdim=True)) / lengths, value


def _products(u: Tensor) -> Tensor:
    """Return u_i · u_j as (rows, heads, heads), with zeros where i = j."""
    products = u.transpose(0, 1) @ u.permute(1, 2, 0)
    products.diagonal(dim1=1, dim2=2).zero_()
    return products


def _mix(weights: Tensor, u: Tensor) -> Tensor:
    """Return Σ_j weights[row, i, j] · u_j, in the shape of u."""
    return (weights @ u.transpose(0, 1)).transpose(0, 1)


SIMILARITIES: dict[str, Similarity] = {f.__name__: f for f in (overlap, dot, absolute, squared, cosine)}

FEATURE_BY_FEATURE = (overlap, dot)
"""Those that are sums over the features, and so can be found on a few features at a time."""
