"""Linear heads on features, in NumPy: the small algebra that adapting to a distribution shift is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize

from hf_divbias.models.bank import Head

TINY = 1e-9


@dataclass(frozen=True)
class Affine:
    """A linear layer: `weight` is (features, classes), and `bias` (classes,)."""

    weight: np.ndarray
    bias: np.ndarray

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return rows @ self.weight.astype(np.float32) + self.bias

    @classmethod
    def of(cls, head: Head) -> "Affine":
        """Take a head of one layer."""
        ((weight, bias),) = head
        return cls(weight.T.cpu().double().numpy(), bias.cpu().double().numpy())

    def layers(self) -> Head:
        """Return it as the pool holds heads."""
        return [(torch.tensor(self.weight.T).float().contiguous(), torch.tensor(self.bias).float())]

    def plus(self, bias: np.ndarray) -> "Affine":
        """Return the head with these numbers added to its logits."""
        return Affine(self.weight, self.bias + bias)

    def times(self, factor: float) -> "Affine":
        """Return the head with its logits multiplied."""
        return Affine(self.weight * factor, self.bias * factor)


def blend(heads: Sequence[Affine], factors: Sequence[float] | np.ndarray) -> Affine:
    """Return the head whose logits are the weighted sum of these heads'."""
    parts = [head.times(factor) for head, factor in zip(heads, factors, strict=True)]
    return Affine(np.sum([part.weight for part in parts], 0), np.sum([part.bias for part in parts], 0))


@dataclass(frozen=True)
class Scaling:
    """Features, centred and divided by one number so that a row's mean squared length is 1."""

    centre: np.ndarray
    length: float

    @classmethod
    def of(cls, rows: np.ndarray) -> "Scaling":
        """Measure the rows, (rows, features)."""
        return cls(rows.mean(0), float(np.sqrt(rows.var(0).sum())) or 1.0)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return ((rows - self.centre) / self.length).astype(np.float32, copy=False)

    def head(self, weight: np.ndarray, bias: np.ndarray) -> Affine:
        """Return a linear function of this space as a head that reads the features as they come."""
        weight = weight.astype(float) / self.length
        return Affine(weight, bias - self.centre @ weight)


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    logits = logits - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def centred(logits: np.ndarray) -> np.ndarray:
    return logits - logits.mean(-1, keepdims=True)


def logit_spread(logits: np.ndarray) -> float:
    """Return how far logits, (rows, classes), differ from row to row."""
    return float(centred(logits - logits.mean(0)).std()) + TINY


def label_log_probabilities(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the log-probability of each row's label, given logits (..., rows, classes)."""
    return log_softmax(logits)[..., np.arange(len(labels)), labels]


def minimise(loss: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray) -> tuple[np.ndarray, float]:
    found = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 100, "ftol": 1e-6})
    return found.x, float(found.fun)


def solve_ridge(rows: np.ndarray, ridge: float) -> np.ndarray:
    """Return the matrix, (features, rows), that takes wanted outputs to the weights of a ridge regression."""
    wide = rows.shape[1] > len(rows)
    gram = (rows @ rows.T if wide else rows.T @ rows) / len(rows)
    inverse = np.linalg.inv(gram + np.float32(ridge) * np.eye(len(gram), dtype=np.float32))
    return (rows.T @ inverse if wide else inverse @ rows.T) / len(rows)


def doubt(probabilities: np.ndarray) -> np.ndarray:
    """Return the probability that two labels drawn for a row would differ."""
    return 1 - np.square(probabilities).sum(1)
