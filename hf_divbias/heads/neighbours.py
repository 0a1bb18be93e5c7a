"""What the unlabelled target rows show: their graph of neighbours, and a head that follows their clusters."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from hf_divbias.auditing.shift import MOST_TESTED, Shift, measure_shift
from hf_divbias.data.rows import sample_indices
from hf_divbias.features.affine import TINY, Affine, Scaling, logit_spread, softmax, solve_ridge

_MOST_SAMPLED = 2000  # Bounds the time of a round, whatever the target's size.
_NEIGHBOURS = 10  # 5 did as well.
_HOPS = 8  # After these, 6% of a diffusion is still under way.
_RIDGE = 0.003  # About the variance of one feature. Results were flat from 0.0005 to 0.02.
_KERNEL_REACH = 0.7  # The share of a row's features that is replaced by its neighbours', hop after hop.
_LEAST_PURITY = 0.7  # Self-training gained on tasks from 0.74 up, and lost on most under 0.5.
_DUPLICATE = 0.25  # Of the usual squared distance to a neighbour.


@dataclass(frozen=True)
class TargetGraph:
    """What is learnt from the target rows with no label.

    Attributes:
        indices: Where the sample lies among all target rows, (sample,).
        rows: The sample's features as they came, (sample, features).
        graph: Averages over each row's neighbours, (sample, sample).
        ridge: Takes wanted outputs to weights in `space`, (features, sample).
        smoothing: A linear map that keeps what rows share with their neighbours, (features, features).
        smooth: The sample after that map, (sample, features).
        kernel: The products of those rows, (sample, sample).
        near: Rows whose squared distance in `space` is under this are near-duplicates.
        clustered: Whether the training classes are clusters, so that the target's clusters may be classes too.
    """

    indices: np.ndarray
    rows: np.ndarray
    space: Scaling
    graph: sparse.csr_array
    ridge: np.ndarray
    smoothing: np.ndarray
    smooth: np.ndarray
    kernel: np.ndarray
    near: float
    shift: Shift
    clustered: bool

    @classmethod
    def of(cls, train: np.ndarray, labels: np.ndarray, target: np.ndarray) -> "TargetGraph":
        """Study the target rows, (rows, features), beside the training rows and their labels."""
        indices = sample_indices(len(target), _MOST_SAMPLED)
        rows = np.asarray(target[indices], np.float32)
        space = Scaling.of(rows)
        unit = space(rows)
        neighbours, ridge = _neighbours(unit), solve_ridge(unit, _RIDGE)
        graph = _graph(neighbours)
        smoothing = np.eye(unit.shape[1], dtype=np.float32) + ridge @ (_diffuse(graph, unit, _KERNEL_REACH) - unit)
        smooth = unit @ smoothing
        length = Scaling.of(smooth).length
        smoothing, smooth = smoothing / length, smooth / length
        near = _DUPLICATE * float(np.median(np.square(unit - unit[neighbours[:, -1]]).sum(1)))
        shift, clustered = measure_shift(train, labels, target), purity(train, labels) > _LEAST_PURITY
        return cls(indices, rows, space, graph, ridge, smoothing, smooth, smooth @ smooth.T, near, shift, clustered)

    @property
    def self_trains(self) -> bool:
        """Whether following the target's clusters is worth trying."""
        return self.clustered and self.shift.found

    def smoothed(self, rows: np.ndarray) -> np.ndarray:
        """Map any rows as `smooth` was."""
        return self.space(rows) @ self.smoothing


def purity(rows: np.ndarray, labels: np.ndarray) -> float:
    """Return how often a row's neighbours share its class, as the classes' mean: 0 by chance, and 1 for always."""
    indices = sample_indices(len(rows), MOST_TESTED)
    rows, labels = rows[indices], np.unique(labels[indices], return_inverse=True)[1]
    counts = np.bincount(labels)
    alike = (labels[_neighbours(Scaling.of(rows)(rows))] == labels[:, None]).sum(1)
    agreement = np.bincount(labels, alike) / counts / np.clip(counts - 1, 1, _NEIGHBOURS)
    return float((agreement.mean() - 1 / len(counts)) / (1 - 1 / len(counts) + TINY))


def _neighbours(rows: np.ndarray) -> np.ndarray:
    """Return each row's nearest others by angle, (rows, neighbours), with the farthest of them last."""
    rows = rows / (np.linalg.norm(rows, axis=1, keepdims=True) + TINY)
    distances, count = -rows @ rows.T, int(np.clip(len(rows) - 1, 1, _NEIGHBOURS))
    np.fill_diagonal(distances, np.inf)
    return np.argpartition(distances, count - 1, 1)[:, :count]


def _graph(neighbours: np.ndarray) -> sparse.csr_array:
    rows, count = neighbours.shape
    entries = np.ones(rows * count, np.float32), neighbours.ravel(), count * np.arange(rows + 1)
    links = sparse.csr_array(entries, shape=(rows, rows))
    links = links + links.T
    return sparse.csr_array(links.multiply(1 / links.sum(1)[:, None]))


def _diffuse(graph: sparse.csr_array, values: np.ndarray, reach: float) -> np.ndarray:
    spread = values
    for _ in range(_HOPS if reach else 0):
        spread = (1 - reach) * values + reach * (graph @ spread)
    return spread


LABEL_REACH = 0.7  # Like `_KERNEL_REACH`, for probabilities. With labels the graph adds nothing.
_SELF_ROUNDS = 3  # More gained nothing.
_SELF_SHRINKAGE = 0.3  # Keeps the discriminant's covariance, which has a rank too few, invertible.
SELF_SHARE = 0.5  # The self-trained head only ever gets a share: alone, it lets a large class swallow a small one.


def self_trained(head: Affine, target: TargetGraph, reach: float) -> Affine:
    """Return a head that follows the target's clusters, with logits as widely spread as those of `head`.

    Each round spreads the probabilities over the graph, regresses them on the features, and fits a linear discriminant
    to the regression's outputs.
    """
    unit, start = target.space(target.rows), head(target.rows)
    logits, classes = start, start.shape[1]
    for _ in range(_SELF_ROUNDS):
        probabilities = softmax(logits).astype(np.float32)
        weight = target.ridge @ _diffuse(target.graph, probabilities - probabilities.mean(0), reach)
        scores, shares = unit @ weight, probabilities.mean(0) + TINY
        means = probabilities.T @ scores / len(unit) / shares[:, None]
        within = scores.T @ scores / len(unit) - (means.T * shares) @ means
        floor = _SELF_SHRINKAGE * np.trace(within) / classes + TINY
        directions = np.linalg.solve(within + floor * np.eye(classes), means.T)
        bias = -(means * directions.T).sum(1) / 2
        logits = scores @ directions + bias
    return target.space.head(weight @ directions, bias).times(logit_spread(start) / logit_spread(logits))
