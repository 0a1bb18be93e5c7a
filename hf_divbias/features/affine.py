"""Heads as NumPy arrays, which can be evaluated, scaled and summed. `Head` is the form in which a model stores them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from scipy import linalg, optimize
from scipy.special import log_softmax

from hf_divbias.features.store import feature_statistics
from hf_divbias.models.bank import UNUSED_MARGIN, Head

TINY = 1e-9


@dataclass(frozen=True, eq=False)
class HiddenLayers:
    """An MLP without its last layer. Each of the layers is followed by a leaky ReLU."""

    layers: Sequence["Affine"]
    negative_slope: float

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        for layer in self.layers:
            rows = layer(rows)
            rows = np.where(rows > 0, rows, self.negative_slope * rows)
        return rows


@dataclass(frozen=True)
class Affine:
    """A linear function of the features and, for MLP heads, of their last hidden layers.

    Attributes:
        weight: On the features, (features, classes).
        bias: (classes,).
        hidden: For each MLP, the weight on its last hidden layer, (units, classes).
    """

    weight: np.ndarray
    bias: np.ndarray
    hidden: Mapping[HiddenLayers, np.ndarray] = field(default_factory=dict)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        logits = rows @ self.weight.astype(np.float32) + self.bias
        return sum((layers(rows) @ weight for layers, weight in self.hidden.items()), logits)

    @classmethod
    def of(cls, head: Sequence[tuple[Any, Any]], negative_slope: float = 0.0) -> "Affine":
        """Convert layers, each a weight (outputs, inputs) and a bias (outputs,), as tensors or arrays."""
        arrays = ([torch.as_tensor(part).detach().cpu().double().numpy() for part in layer] for layer in head)
        *first, last = (cls(weight.T, bias) for weight, bias in arrays)
        if not first:
            return last
        unused = np.zeros((len(first[0].weight), len(last.bias)))
        return cls(unused, last.bias, {HiddenLayers(first, negative_slope): last.weight})

    def layers(self) -> Head:
        """Return the same function as one linear layer or, if it has hidden layers, as one wide MLP."""
        layers = self._side_by_side() if self.hidden else [self]
        return [(torch.tensor(one.weight.T).float().contiguous(), torch.tensor(one.bias).float()) for one in layers]

    def plus(self, bias: np.ndarray) -> "Affine":
        """Return the head with these numbers added to its logits."""
        return replace(self, bias=self.bias + bias)

    def times(self, factor: float) -> "Affine":
        """Return the head with its logits multiplied."""
        hidden = {layers: weight * factor for layers, weight in self.hidden.items() if factor}
        return Affine(self.weight * factor, self.bias * factor, hidden)

    def mixed(self, matrix: np.ndarray) -> "Affine":
        """Return the head whose logits are this one's times a matrix, (classes, new classes)."""
        hidden = {layers: weight @ matrix for layers, weight in self.hidden.items()}
        return Affine(self.weight @ matrix, self.bias @ matrix, hidden)

    def with_unused_classes(self, count: int) -> "Affine":
        """Return the head with further classes that it never answers, as `HeadBank.resize` adds them."""
        known = len(self.bias)
        return self.with_mean_classes(count).plus(-UNUSED_MARGIN * (np.arange(known + count) >= known))

    def with_mean_classes(self, count: int) -> "Affine":
        """Return the head with further classes, each of which has the mean of the others' logits."""
        known = len(self.bias)
        return self.mixed(np.hstack([np.eye(known), np.full((known, count), 1 / known)])) if count else self

    def _side_by_side(self) -> list["Affine"]:
        """Join the MLPs. A shallower term passes a leaky ReLU f unchanged, as x = (f(x) - f(-x)) / (1 + slope)."""
        slope, no_bias = next(iter(self.hidden)).negative_slope, np.zeros_like(self.bias)
        terms = [[*mlp.layers, Affine(weight, no_bias)] for mlp, weight in self.hidden.items()]
        terms += [[Affine(self.weight, no_bias)]] if self.weight.any() else []
        depth, difference = max(map(len, terms)), np.kron([[1], [-1]], np.eye(len(no_bias))) / (1 + slope)
        for term in terms:
            while len(term) < depth:
                term[-1:] = Affine(np.kron([1, -1], term[-1].weight), np.tile(no_bias, 2)), Affine(difference, no_bias)
        first, *middle, last = ([layer.weight for layer in level] for level in zip(*terms, strict=True))
        joined = [np.hstack(first), *(linalg.block_diag(*level) for level in middle), np.vstack(last)]
        biases = [np.concatenate([term[index].bias for term in terms]) for index in range(depth - 1)]
        return list(map(Affine, joined, [*biases, self.bias]))


def weighted_sum(heads: Sequence[Affine], factors: Sequence[float] | np.ndarray) -> Affine:
    """Return the head whose logits are the weighted sum of these heads' logits."""
    parts = [head.times(factor) for head, factor in zip(heads, factors, strict=True)]
    hidden: dict[HiddenLayers, np.ndarray] = {}
    for layers, weight in (item for part in parts for item in part.hidden.items()):
        hidden[layers] = hidden.get(layers, 0) + weight
    return Affine(np.sum([part.weight for part in parts], 0), np.sum([part.bias for part in parts], 0), hidden)


@dataclass(frozen=True)
class Scaling:
    """Centres features, and divides them by one number so that a row's mean squared length is 1."""

    centre: np.ndarray
    length: float

    @classmethod
    def of(cls, rows: np.ndarray) -> "Scaling":
        """Measure the rows, (rows, features). They are read in blocks, so they may be mapped from disk."""
        mean, variance = feature_statistics(rows)
        return cls(mean.float().numpy(), (variance * rows.shape[1]) ** 0.5 or 1.0)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return ((rows - self.centre) / self.length).astype(np.float32, copy=False)

    def head(self, weight: np.ndarray, bias: np.ndarray) -> Affine:
        """Turn a layer on the scaled features, with `weight` (features, classes), into one on the unscaled ones."""
        weight = weight.astype(float) / self.length
        return Affine(weight, bias - self.centre @ weight)


def centred(logits: np.ndarray) -> np.ndarray:
    """Subtract each row's mean logit, which changes no probability."""
    return logits - logits.mean(-1, keepdims=True)


def label_log_probabilities(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the log-probability of each row's label, given logits (..., rows, classes)."""
    return log_softmax(logits, -1)[..., np.arange(len(labels)), labels]


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's loss, (rows,), and its gradient with respect to the logits, (rows, classes)."""
    logs, own = log_softmax(logits, 1), (np.arange(len(labels)), labels)
    gradient = np.exp(logs)
    gradient[own] -= 1
    return -logs[own], gradient


def minimise(
    loss: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    iterations: int = 100,
    tolerance: float = 1e-6,
) -> tuple[np.ndarray, float]:
    """Run L-BFGS on a function that returns its value and gradient. Return the minimiser and the minimum."""
    found = optimize.minimize(
        loss, start, jac=True, method="L-BFGS-B", options={"maxiter": iterations, "ftol": tolerance}
    )
    return found.x, float(found.fun)


def solve_ridge(rows: np.ndarray, ridge: float) -> np.ndarray:
    """Return the matrix, (features, rows), that maps regression targets to the weights of a ridge regression."""
    wide = rows.shape[1] > len(rows)
    gram = (rows @ rows.T if wide else rows.T @ rows) / len(rows)
    inverse = np.linalg.inv(gram + np.float32(ridge) * np.eye(len(gram), dtype=np.float32))
    return (rows.T @ inverse if wide else inverse @ rows.T) / len(rows)


def gini_impurity(probabilities: np.ndarray) -> np.ndarray:
    """Return each row's uncertainty: the probability that two labels drawn for it would differ."""
    return 1 - np.square(probabilities).sum(1)
