"""The class means and covariance of the training rows, in torch."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hf_divbias.data.rows import sample_indices
from hf_divbias.features.affine import Scaling
from hf_divbias.models.bank import Head

MOST_RANK = 2048

_MOST_NUMBERS = 2**23  # Of the sample that a covariance is taken from.
_NUMBERS_AT_ONCE = 2**20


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
    """The training rows after their own `Scaling`.

    Attributes:
        means: Of each class, over all rows, (classes, features).
        shares: Of each class, (classes,).
        rows: A sample, (rows, features), with its `labels`.
    """

    scaling: Scaling
    means: Tensor
    shares: Tensor
    rows: Tensor
    labels: Tensor

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray, classes: int) -> "Moments":
        """Measure the features, (rows, features), without reading all of them in at once."""
        scaling, truth, width = Scaling.of(features), torch.tensor(labels), features.shape[1]
        sums, step = torch.zeros(classes, width), max(1, _NUMBERS_AT_ONCE // width)
        for start in range(0, len(features), step):
            sums.index_add_(0, truth[start : start + step], torch.tensor(scaling(features[start : start + step])))
        counts = truth.bincount(minlength=classes)
        indices = sample_indices(len(features), MOST_RANK if width > MOST_RANK else min(20_000, _MOST_NUMBERS // width))
        means = sums / counts.clamp_min(1)[:, None]
        return cls(scaling, means, counts / len(labels), torch.tensor(scaling(features[indices])), truth[indices])

    @property
    def residuals(self) -> Tensor:
        """The sample less its class means."""
        return self.rows - self.means[self.labels]

    def scaled(self, features: np.ndarray) -> Tensor:
        """Scale other rows as the training rows were."""
        return torch.from_numpy(self.scaling(features))

    def head(self, weight: Tensor, bias: Tensor) -> Head:
        """Turn a layer on the scaled features, with `weight` (classes, features), into one on the unscaled ones."""
        return self.scaling.head(weight.detach().T.numpy(), bias.detach().numpy()).layers()
