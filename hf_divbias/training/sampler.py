"""The order of the training rows."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.utils.data import Sampler


class StreamSampler(Sampler[int]):
    """Takes rows from each stratum in turn, so that any run of rows is balanced to within one row.

    Each stratum is shuffled again whenever it runs out, and an epoch continues where the last one stopped. Every
    batch is therefore full, without dropping or padding rows, and the order depends only on the seed and the epoch.
    The sampler is the same in all processes, and Accelerate divides its batches among them.

    Args:
        strata: Each row's stratum, (rows,). One stratum for all gives plain shuffling. Rows of -1 are never drawn.
        rows_per_update: An epoch is the fewest whole updates that take in all of the largest stratum.
    """

    def __init__(self, strata: np.ndarray, rows_per_update: int, seed: int) -> None:
        _, sizes = np.unique(strata[strata >= 0], return_counts=True)
        self.members = np.split(np.argsort(strata, kind="stable")[-sizes.sum() :], sizes.cumsum()[:-1])
        self.length = -(-int(sizes.max()) * len(sizes) // rows_per_update) * rows_per_update
        self.seed, self._epoch = seed, torch.zeros((), dtype=torch.int64, device="cpu")

    @property
    def epoch(self) -> int:
        """The epoch that was last set."""
        return int(self._epoch)

    def share_epoch(self) -> None:
        """Let the copies in a loader's workers follow `set_epoch`, as those may outlive an epoch."""
        self._epoch.share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Move to the piece of the streams that belongs to this epoch."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        count, start = len(self.members), self.epoch * self.length
        order = np.empty(self.length, dtype=np.int64)
        for offset in range(count):
            first, stratum = divmod(start + offset, count)
            order[offset::count] = self._stream(stratum, first, len(order[offset::count]))
        return map(int, order)

    def _stream(self, stratum: int, first: int, count: int) -> np.ndarray:
        rows = self.members[stratum]
        passes = range(first // len(rows), (first + count) // len(rows) + 1)
        shuffles = [np.random.default_rng([self.seed, stratum, number]).permutation(rows) for number in passes]
        return np.concatenate(shuffles)[first % len(rows) :][:count]
