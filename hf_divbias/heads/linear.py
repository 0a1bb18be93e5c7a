"""The space that linear heads are fitted in, logistic regression there, and the training rows' moments."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from hf_divbias.data.rows import sample_indices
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


MOST_RANK = 2048

_MOST_NUMBERS = 2**23  # Of the sample that a covariance is taken from.
_NUMBERS_AT_ONCE, _FEW_ROWS = 2**20, 512
_NOISE_RANK = 128


@dataclass(frozen=True)
class Spectrum:
    """The mean outer product Σ of some rows, as its eigenvalues, (rank,), and eigenvectors, (features, rank)."""

    values: Tensor
    vectors: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Spectrum":
        """Decompose whichever of the two Gram matrices is smaller."""
        wide = len(rows) < rows.shape[1]
        values, vectors = torch.linalg.eigh(((rows @ rows.T if wide else rows.T @ rows) / len(rows)).double())
        kept = values > 1e-6 * values.max().clamp_min(1e-12)
        values, vectors = values[kept].float(), vectors[:, kept].float()
        return cls(values, rows.T @ vectors / (len(rows) * values).sqrt() if wide else vectors)

    def whiten(self, rows: Tensor, scale: float, floor: float, power: float = -0.5) -> Tensor:
        """Return rows × (scale · Σ + floor · I)^power."""
        change = (scale * self.values + floor) ** power - floor**power
        return rows * floor**power + (rows @ self.vectors * change) @ self.vectors.T

    def shrunk(self, rows: Tensor, shrinkage: float, power: float = -0.5) -> Tensor:
        """Like `whiten`, with this share of Σ replaced by a multiple of the identity."""
        variance = max(float(self.values.sum()), 1e-3) / len(self.vectors)
        return self.whiten(rows, 1 - shrinkage, shrinkage * variance, power)


@dataclass(frozen=True)
class Moments:
    """The training rows in their own `Space`.

    Attributes:
        means: Of each class, over all rows, (classes, features).
        shares: Of each class, (classes,).
        rows: A sample, (rows, features), with its `labels`.
    """

    space: Space
    means: Tensor
    shares: Tensor
    rows: Tensor
    labels: Tensor

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray, classes: int) -> "Moments":
        """Measure the features, (rows, features), without reading all of them in at once."""
        space, truth, width = Space.of(features), torch.tensor(labels), features.shape[1]
        sums, step = torch.zeros(classes, width), max(1, _NUMBERS_AT_ONCE // width)
        for start in range(0, len(features), step):
            sums.index_add_(0, truth[start : start + step], space(features[start : start + step]))
        counts = truth.bincount(minlength=classes)
        indices = sample_indices(len(features), MOST_RANK if width > MOST_RANK else min(20_000, _MOST_NUMBERS // width))
        means = sums / counts.clamp_min(1)[:, None]
        return cls(space, means, counts / len(labels), space(features[indices]), truth[indices])

    @property
    def residuals(self) -> Tensor:
        """The sample less its class means."""
        return self.rows - self.means[self.labels]

    def noise_basis(self) -> Tensor:
        """Return A, (features, rank), whose A·Aᵀ is the main part of the covariance within classes, up to a factor."""
        spectrum = Spectrum.of(self.residuals)
        values, vectors = spectrum.values[-_NOISE_RANK:], spectrum.vectors[:, -_NOISE_RANK:]
        return vectors * (values / values.mean()).sqrt() if len(values) else torch.zeros(len(vectors), 1)

    def few_rows(self) -> tuple[Tensor, Tensor]:
        """Return some rows of the sample with their features as they came, and their labels."""
        indices = sample_indices(len(self.rows), _FEW_ROWS)
        return self.rows[indices] * self.space.length + self.space.centre, self.labels[indices]
