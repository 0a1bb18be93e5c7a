"""Which target rows the adaptation works on: near-duplicates count once, and small distinct parts are not missed."""

from dataclasses import dataclass

import numpy as np

from hf_divbias.data.rows import sample_indices
from hf_divbias.features.repeats import NEIGHBOURS, REFERENCE_ROWS, Repeats, kth_smallest, squared_distances

_MOST_ROWS, _MOST_NUMBERS = 2000, 2**25  # Of the sample. They bound a round's time and memory.
_SCREENED = 5  # Times as many rows are searched for distinct parts.
_LEAST_PART, _MOST_CANDIDATES, _MOST_PARTS = 4, 300, 8


@dataclass(frozen=True)
class Sample:
    """Indices among all target rows.

    Attributes:
        indices: Those of the sample, in order.
        parts: If the target is larger than the sample, one row from the middle of each small, distinct part.
    """

    indices: np.ndarray
    parts: np.ndarray

    @classmethod
    def of(cls, target: np.ndarray, repeats: Repeats) -> "Sample":
        """Sample the target's features, (rows, features)."""
        most = min(_MOST_ROWS, _MOST_NUMBERS // target.shape[1])
        screened = sample_indices(len(target), _SCREENED * most)
        kept = screened[repeats.distinct(target[screened])]
        parts = kept[_distinct_parts(repeats.scaling(target[kept]))] if len(kept) > most else kept[:0]
        return cls(np.union1d(kept[sample_indices(len(kept), most)], parts), parts)


def _distinct_parts(rows: np.ndarray) -> np.ndarray:
    """Return one index for each group of rows that lie much nearer to each other than to the bulk of the rows."""
    to_bulk = kth_smallest(squared_distances(rows, rows[sample_indices(len(rows), REFERENCE_ROWS)]), NEIGHBOURS)
    candidates = np.argsort(-to_bulk, kind="stable")[:_MOST_CANDIDATES]
    among = squared_distances(rows[candidates], rows[candidates])
    gaps = to_bulk[candidates] - kth_smallest(among, _LEAST_PART - 1)
    found: list[int] = []
    while len(found) < _MOST_PARTS and gaps.max() > np.median(to_bulk) / 2:
        found.append(best := int(gaps.argmax()))
        gaps[among[best] < to_bulk[candidates[best]]] = -np.inf
    return candidates[found]
