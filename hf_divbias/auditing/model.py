"""Wrap a torch model as a function of raw texts or images, which is what an audit calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from hf_divbias.auditing.sample import Row
from hf_divbias.data.rows import Preprocessor

_BATCH_SIZE = 16


@dataclass(frozen=True)
class RowFunction:
    """Gives raw rows to `function`, which takes a batch of model inputs and returns (rows, width)."""

    function: Callable[..., Tensor]
    preprocessor: Preprocessor
    device: torch.device
    progress: tqdm | None = None

    def __call__(self, rows: Sequence[Row]) -> np.ndarray:
        """Return the results in the rows' order. Texts of like length share a batch, so that little is padded."""
        order = np.argsort([sum(len(cell) for cell in row if isinstance(cell, str)) for row in rows], kind="stable")
        alone = np.array([self.preprocessor.needs_own_batch(rows[index]) for index in order], dtype=bool)
        shared = order[~alone]
        batches = [shared[start : start + _BATCH_SIZE] for start in range(0, len(shared), _BATCH_SIZE)]
        batches += list(order[alone, None])
        results = torch.cat([self._batch([rows[index] for index in batch]) for batch in batches])
        return results.numpy()[np.argsort(np.concatenate(batches))]

    @torch.no_grad()
    def _batch(self, rows: Sequence[Row]) -> Tensor:
        inputs = self.preprocessor([dict(zip(self.preprocessor.columns, row, strict=True)) for row in rows])
        results = self.function(**{name: value.to(self.device) for name, value in inputs.items()})
        if self.progress is not None:
            self.progress.update(len(rows))
        return results.float().cpu()
