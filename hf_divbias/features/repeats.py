"""Find large groups of near-duplicates among the target rows, such as one template with changing numbers."""

from dataclasses import dataclass

import numpy as np

from hf_divbias.data.rows import sample_indices
from hf_divbias.features.affine import Scaling

REFERENCE_ROWS, NEIGHBOURS = 500, 10
_MOST_SEARCHED = 2000
_RADIUS = 0.5  # Of the usual squared distance between related training rows. Changed numbers alone reached 0.44.
_ROUNDING = 1e-4  # Features that set related rows no farther apart than this cannot show what is a repeat.
_LEAST_ROWS, _LEAST_SHARE = 8, 0.05  # A smaller group distorts nothing. So many rows must also lie in no group.
_MOST_AROUND = 0.2  # The rows out to twice the radius, beside those in the group. A dense region has no such gap.


@dataclass(frozen=True)
class Repeats:
    """Groups of near-duplicates. Each is a ball around one of the scaled `centres`, and `radii` are squared."""

    scaling: Scaling
    centres: np.ndarray
    radii: np.ndarray

    @classmethod
    def of(cls, train: np.ndarray, labels: np.ndarray, target: np.ndarray) -> "Repeats":
        """Search the target's features, (rows, features). The training rows show how far apart different rows lie."""
        used = sample_indices(len(train), REFERENCE_ROWS)
        scaling = Scaling.of(train[used])
        radius = _RADIUS * _spacing(scaling(train[used]), labels[used])
        rows = scaling(target[sample_indices(len(target), _MOST_SEARCHED)])
        distances, left, found = squared_distances(rows, rows), np.ones(len(rows), bool), {}
        while radius > _ROUNDING and left.any():
            inside, around = ((distances[:, left] < reach).sum(1) for reach in (radius, 2 * radius))
            sizes = inside * (left & (around - inside <= _MOST_AROUND * inside))
            if sizes.max() < max(_LEAST_ROWS, _LEAST_SHARE * left.sum()):
                break
            own = distances[centre := int(sizes.argmax())]
            found[centre] = float(np.clip(2 * np.median(own[left & (own < radius)]), radius / 2, 2 * radius))
            left &= own >= found[centre]
        found = found if left.sum() >= _LEAST_ROWS else {}
        return cls(scaling, rows[list(found)], np.array(list(found.values())))

    def first_copies(self, rows: np.ndarray, labels: np.ndarray | int = 0) -> np.ndarray:
        """Return for each row, (rows,), the index of the first in its group with the same label, or else its own."""
        firsts = np.arange(len(rows))
        if len(self.centres) and len(rows):
            distances = squared_distances(self.scaling(rows), self.centres) / self.radii
            inside = np.flatnonzero(distances.min(1) < 1)
            groups = (distances.argmin(1) + len(self.centres) * labels)[inside]
            _, first, codes = np.unique(groups, return_index=True, return_inverse=True)
            firsts[inside] = inside[first[codes]]
        return firsts

    def distinct(self, rows: np.ndarray) -> np.ndarray:
        """Return the indices that remain when each group counts once."""
        return np.unique(self.first_copies(rows))


def squared_distances(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return (rows, others)."""
    lengths = [np.einsum("ij,ij->i", side, side) for side in (rows, others)]
    return lengths[0][:, None] + lengths[1] - 2 * rows @ others.T


def kth_smallest(distances: np.ndarray, rank: int) -> np.ndarray:
    """Return each row's value of this rank, counted from 0, or its largest."""
    rank = min(rank, distances.shape[1] - 1)
    return np.partition(distances, rank, 1)[:, rank]


def _spacing(rows: np.ndarray, labels: np.ndarray) -> float:
    """Return the usual squared distance to the tenth neighbour, or that within a class if it is less."""
    distances = squared_distances(rows, rows)
    within = distances[np.triu(labels[:, None] == labels, 1)]
    return float(min(np.median(kth_smallest(distances, NEIGHBOURS)), np.median(within))) if len(within) else 0.0
