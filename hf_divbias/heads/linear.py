"""Linear heads fitted by logistic regression."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from hf_divbias.features.store import feature_statistics
from hf_divbias.models.bank import Head

Linear = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Space:
    """Features, centred and divided by one number so that a training row has length 1 on average."""

    centre: Tensor
    length: float

    @classmethod
    def of(cls, features: np.ndarray) -> "Space":
        """Measure the training features, (rows, features)."""
        mean, variance = feature_statistics(features)
        return cls(mean.float(), (variance * features.shape[1]) ** 0.5 or 1.0)

    def __call__(self, features: np.ndarray) -> Tensor:
        return (torch.tensor(features) - self.centre) / self.length

    def head(self, weight: Tensor, bias: Tensor) -> Head:
        """Return a linear function of this space as a head that reads the features as they come."""
        weight = weight.float() / self.length
        return [(weight, bias.float() - weight @ self.centre)]


@torch.enable_grad()
def fit_logistic(rows: Tensor, labels: Tensor, classes: int, strength: float, weights: Tensor | None = None) -> Linear:
    """Minimise the weighted sum of cross-entropies plus `strength` / 2 times the squared weights.

    Args:
        rows: (rows, features).
    """
    basis = torch.linalg.qr(rows.T)[0] if 2 * len(rows) < rows.shape[1] else None  # The answer lies in the rows' span.
    rows = rows if basis is None else rows @ basis
    weights = torch.ones(len(rows)) if weights is None else weights
    weight, bias = torch.zeros(classes, rows.shape[1], requires_grad=True), torch.zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, history_size=20, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        risks = nn.functional.cross_entropy(rows @ weight.T + bias, labels, reduction="none")
        # The small charge on the bias keeps that of a class with no rows finite.
        value = (risks @ weights + strength / 2 * (weight.square().sum() + 0.01 * bias.square().sum())) / weights.sum()
        value.backward()
        return value

    optimizer.step(loss)
    return (weight if basis is None else weight @ basis.T).detach(), bias.detach()
