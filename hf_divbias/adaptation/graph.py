"""What the unlabelled target rows show: their nearest-neighbour graph, and self-training on their clusters."""

from dataclasses import dataclass

import numpy as np
from numpy.linalg import multi_dot
from scipy import sparse
from scipy.special import softmax

from hf_divbias.adaptation.sample import Sample
from hf_divbias.adaptation.shares import supported
from hf_divbias.auditing.shift import MOST_TESTED, Shift, measure_shift
from hf_divbias.data.rows import sample_indices
from hf_divbias.features.affine import TINY, Affine, Scaling, centred, solve_ridge, weighted_sum
from hf_divbias.features.repeats import Repeats

_NEIGHBOURS = 10  # 5 did as well.
_HOPS = 8  # After these, 6% of a diffusion is still under way.
_RIDGE = 0.003  # About the variance of one feature. Results were flat from 0.0005 to 0.02.
_DIFFUSION = 0.7  # The share of a row's values that is replaced by its neighbours' at each hop.
_LEAST_PURITY = 0.7  # Self-training gained on tasks from 0.74 up, and lost on most under 0.5.
_DUPLICATE = 0.25  # Of the usual squared distance to a neighbour.
_ASSUMED_SHIFT = Shift(0.9, 0.0)  # Where there are no real training rows to test against.
_SELF_ROUNDS = 3  # More gained nothing.
_SELF_SHRINKAGE = 0.3  # Keeps the discriminant's covariance, which has a rank too few, invertible.


@dataclass(frozen=True)
class TargetGraph:
    """A sample of the target rows, with a linear map that smooths features over their neighbours.

    The map is `(identity + ridge @ change) / length`. It is kept in factors, since features may be very many.

    Attributes:
        indices: Where the sample lies among all target rows, (sample,).
        parts: The positions in the sample of rows that stand for small, distinct parts of a large target.
        rows: The sample's features, (sample, features).
        graph: Averages over each row's neighbours, (sample, sample).
        ridge: Maps regression targets to weights on the scaled features, (features, sample).
        change: What diffusion over the graph adds to the scaled sample, (sample, features).
        smooth: The sample after the map, (sample, features).
        kernel: The inner products of those rows, (sample, sample).
        duplicate_distance: Scaled rows whose squared distance is under this are near-duplicates.
        self_trains: Whether there is a shift and the training classes are clusters, so that self-training may help.
    """

    indices: np.ndarray
    parts: np.ndarray
    rows: np.ndarray
    scaling: Scaling
    graph: sparse.csr_array
    ridge: np.ndarray
    change: np.ndarray
    length: float
    smooth: np.ndarray
    kernel: np.ndarray
    duplicate_distance: float
    shift: Shift
    self_trains: bool

    @classmethod
    def of(
        cls, train: np.ndarray, labels: np.ndarray, target: np.ndarray, repeats: Repeats, stand_ins: bool = False
    ) -> "TargetGraph":
        """Build the graph of a sample of the target rows, (rows, features), and compare them with the training rows."""
        sample = Sample.of(target, repeats)
        rows = np.asarray(target[sample.indices], np.float32)
        scaling = Scaling.of(rows)
        unit = scaling(rows)
        neighbours, ridge = _neighbours(unit), solve_ridge(unit, _RIDGE)
        graph = _graph(neighbours)
        change = _diffuse(graph, unit) - unit
        smooth = unit + multi_dot([unit, ridge, change])
        smooth /= (length := Scaling.of(smooth).length)
        near = _DUPLICATE * float(np.median(np.square(unit - unit[neighbours[:, -1]]).sum(1)))
        shift = _ASSUMED_SHIFT if stand_ins else measure_shift(train, labels, rows)
        self_trains = stand_ins or (shift.found and _purity(train, labels) > _LEAST_PURITY)
        kernel, indices, parts = smooth @ smooth.T, sample.indices, np.searchsorted(sample.indices, sample.parts)
        return cls(
            indices, parts, rows, scaling, graph, ridge, change, length, smooth, kernel, near, shift, self_trains
        )

    def transform(self, rows: np.ndarray) -> np.ndarray:
        """Scale and smooth any rows, (rows, features)."""
        unit = self.scaling(rows)
        return (unit + multi_dot([unit, self.ridge, self.change])) / self.length

    def head(self, weight: np.ndarray, bias: np.ndarray) -> Affine:
        """Turn a layer on the smoothed features, with `weight` (features, classes), into one on the plain ones."""
        weight = weight.astype(np.float32)
        return self.scaling.head((weight + multi_dot([self.ridge, self.change, weight])) / self.length, bias)

    def supported_classes(self, head: Affine) -> np.ndarray:
        """Return a mask of the classes, (classes,), that a head gives to enough rows together with their neighbours."""
        return supported(_diffuse(self.graph, softmax(head(self.rows), 1)))

    def evenness(self, head: Affine) -> float:
        """Return the effective number of classes in a head's smoothed answers, divided by the number of classes."""
        answers = _diffuse(self.graph, softmax(head(self.rows), 1)).argmax(1)
        return float(1 / np.square(np.bincount(answers) / len(answers)).sum() / len(head.bias))

    def towards_clusters(self, head: Affine, classes: np.ndarray, share: float, labelled: bool) -> Affine:
        """Mix a head with its self-trained version, among the `classes` of a mask, (classes,).

        Self-training gives every class a cluster, so the others keep their distance to the mean of these.

        Args:
            labelled: Whether the head was fitted to labels. If not, its mean logits may be the shift's doing, so they
                count for less, and its probabilities are spread over the graph.
        """
        if classes.sum() < 2:
            return head
        among = centred(np.eye(len(classes))[:, classes])
        own = head.mixed(among)
        mean = own(self.rows).mean(0) * (not labelled)
        trained = self._self_trained(own(self.rows) - mean, diffuse=not labelled)
        change = weighted_sum([trained, own.plus(mean / 2)], [share, -share])
        return weighted_sum([head, change.mixed(among.T)], [1, 1])

    def _self_trained(self, start: np.ndarray, diffuse: bool) -> Affine:
        """Return a linear head that follows the target's clusters, with logits as widely spread as those of `start`.

        Each round regresses the probabilities on the features, after spreading them over the graph if `diffuse`, and
        fits a linear discriminant to the regression's outputs.
        """
        unit = self.scaling(self.rows)
        logits, classes = start, start.shape[1]
        for _ in range(_SELF_ROUNDS):
            probabilities = softmax(logits, 1).astype(np.float32)
            wanted = probabilities - probabilities.mean(0)
            weight = self.ridge @ (_diffuse(self.graph, wanted) if diffuse else wanted)
            scores, shares = unit @ weight, probabilities.mean(0) + TINY
            means = probabilities.T @ scores / len(unit) / shares[:, None]
            within = scores.T @ scores / len(unit) - (means.T * shares) @ means
            floor = _SELF_SHRINKAGE * np.trace(within) / classes + TINY
            directions = np.linalg.solve(within + floor * np.eye(classes), means.T)
            bias = -(means * directions.T).sum(1) / 2
            logits = scores @ directions + bias
        return self.scaling.head(weight @ directions, bias).times(logit_spread(start) / logit_spread(logits))


def logit_spread(logits: np.ndarray) -> float:
    """Return how far logits, (rows, classes), differ from row to row."""
    return float(centred(logits - logits.mean(0)).std()) + TINY


def _purity(rows: np.ndarray, labels: np.ndarray) -> float:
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


def _diffuse(graph: sparse.csr_array, values: np.ndarray) -> np.ndarray:
    spread = values
    for _ in range(_HOPS):
        spread = (1 - _DIFFUSION) * values + _DIFFUSION * (graph @ spread)
    return spread
