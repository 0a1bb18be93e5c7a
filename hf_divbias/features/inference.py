"""Run a model over many rows: batched, sorted by length, and shared out over the processes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from hf_divbias import processes
from hf_divbias.threads import use_threads

BATCH_SIZE = 32

_BATCHES_PER_BLOCK = 32


class Source(Protocol):
    """Rows that can be read as batches of model inputs. `data.rows.Rows` describes the methods."""

    thread_safe: bool

    def __len__(self) -> int: ...
    def inputs(self, indices: Sequence[int]) -> dict[str, Tensor]: ...
    def lengths(self, indices: range) -> list[int] | None: ...
    def unbatched(self, indices: range) -> list[int]: ...
    def digest(self) -> str: ...
    def reuse_keys(self) -> tuple[object, np.ndarray] | None: ...


Known = Callable[[range], tuple[np.ndarray, np.ndarray]]
"""Takes a block of rows. Returns the indices in it whose results need no computing, and those results."""


@dataclass(frozen=True)
class Inference:
    """Applies a function to many rows, in batches.

    Attributes:
        function: Takes a batch of model inputs, and returns (rows, *shape).
        workers: How many batches of images are made ahead, each in a thread. An accelerator gets at least one.
    """

    function: Callable[..., Tensor]
    shape: tuple[int, ...]
    device: torch.device
    batch_size: int
    dtype: torch.dtype = torch.float32
    quiet: bool = False
    workers: int = 0
    threads: int | None = None

    @property
    def block_size(self) -> int:
        """The number of rows that are sorted together, and handed on together."""
        return self.batch_size * _BATCHES_PER_BLOCK

    def blocks(self, source: Source, description: str, start: int = 0, known: Known | None = None) -> Iterator[Tensor]:
        """Yield float32 results on the CPU, in the rows' order, in every process.

        Each row is computed once, and in the same batch however many processes there are.
        """
        with self.progress(description, len(source), start) as progress:
            yield from self.counted_blocks(source, progress, start, known)

    def counted_blocks(
        self, source: Source, progress: tqdm, start: int = 0, known: Known | None = None
    ) -> Iterator[Tensor]:
        """Like `blocks`, with a progress bar that several sources may share."""
        for first in range(start, len(source), self.block_size):
            with use_threads(parallel=True, limit=self.threads):
                block = self._block(source, range(first, min(first + self.block_size, len(source))), progress, known)
            yield block

    def progress(self, description: str, rows: int, start: int = 0) -> tqdm:
        """Return a bar for so many rows, which only the first process draws."""
        hidden = self.quiet or processes.rank() != 0 or None  # With None, tqdm draws only on a terminal.
        return tqdm(desc=description, total=rows, initial=start, unit="row", disable=hidden)

    @torch.no_grad()
    def _block(self, source: Source, rows: range, progress: tqdm, known: Known | None) -> Tensor:
        lengths = source.lengths(rows)
        order = (
            torch.arange(len(rows)) if lengths is None else torch.tensor(lengths).argsort(descending=True, stable=True)
        )
        results = torch.zeros(len(rows), *self.shape, device=self.device)
        if known is not None:
            done, values = map(torch.from_numpy, known(rows))
            results[done] = values.to(self.device) * (processes.rank() == 0)
            order = order[~torch.isin(order, done)]
            progress.update(len(done))
        alone = torch.isin(order, torch.tensor(source.unbatched(rows), dtype=torch.long))
        parts = [part for part in (*order[~alone].split(self.batch_size), *order[alone].split(1)) if len(part)]
        own = parts[processes.rank() :: processes.world_size()]
        batches = self._inputs(source, [(indices + rows.start).tolist() for indices in own])
        with torch.autocast(self.device.type, enabled=False):  # Weights stay cast until the outermost one is left.
            for indices, inputs in zip(own, batches, strict=True):
                results[indices] = self._batch(inputs)
                progress.update(len(indices))
        progress.update(len(order) - sum(map(len, own)))
        return processes.summed(results).cpu()

    def _inputs(self, source: Source, batches: list[list[int]]) -> Iterator[dict[str, Tensor]]:
        """Yield each batch's inputs, and make the next ones while the model works."""
        ahead = max(self.workers, self.device.type != "cpu") if source.thread_safe else 0
        if not ahead:
            yield from map(source.inputs, batches)
            return
        waiting: deque[Future[dict[str, Tensor]]] = deque()
        with ThreadPoolExecutor(ahead) as pool:
            for indices in batches:
                waiting.append(pool.submit(source.inputs, indices))
                if len(waiting) > ahead:
                    yield waiting.popleft().result()
            yield from (batch.result() for batch in waiting)

    def _batch(self, inputs: dict[str, Tensor]) -> Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.function(**{name: value.to(self.device) for name, value in inputs.items()}).float()


def classifier_logits(model: PreTrainedModel, rows: Source, description: str) -> np.ndarray:
    """Return a classifier's logits, (rows, classes)."""
    inference = Inference(lambda **batch: model(**batch).logits, (model.config.num_labels,), model.device, BATCH_SIZE)
    return torch.cat(list(inference.blocks(rows, description))).nan_to_num().numpy()
