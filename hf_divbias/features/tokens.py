"""A frozen backbone's tokens, in a cache of bounded size."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from hf_divbias.disk import cache_folder, cache_key, lock, require_shared
from hf_divbias.errors import UserError
from hf_divbias.features.inference import Source
from hf_divbias.features.store import FeatureStore
from hf_divbias.models.encoder import TokenHeads
from hf_divbias.processes import on_main

logger = logging.getLogger(__name__)

MOST_SPLIT_BYTES, MOST_CACHE_BYTES = 2**31, 2**33

_FORMAT = 1
_NUMBERS_IN_BATCH = 2**21  # A block of 32 batches is held in float32.
_ROWS_AT_ONCE, _MEASURED_ROWS = 64, 512


class TokenStore:
    """Gives the tokens of rows, as records with the fields `features`, `tokens` (in float16) and `mask`.

    One split takes `MOST_SPLIT_BYTES` at most. Beyond `MOST_CACHE_BYTES` in all, the longest unused files are deleted.

    Args:
        store: That of the model's features. It counts the rows and the seconds.
    """

    def __init__(self, store: FeatureStore) -> None:
        self.store, self.model = store, store.model
        self.layer, self.width = (self.model.config.token_heads[name] for name in ("layer", "width"))

    def capacity(self, source: Source, order: np.ndarray) -> int:
        """Return how many rows, from the start of `order`, fit into `MOST_SPLIT_BYTES`."""
        taken = 0
        for count, longest in self._lengths(source, order):
            if (room := MOST_SPLIT_BYTES // self._record(longest).itemsize) < count:
                return max(taken, room, 1)
            taken = count
        return taken

    def tokens(self, source: Source, name: str) -> np.ndarray:
        """Return a record for each row, mapped from disk. Every process must call this."""
        *_, (_, longest) = self._lengths(source, np.arange(len(source)))
        record, key = self._record(longest), (_FORMAT, self.store.backbone, self.layer)
        path = on_main(lambda: cache_folder("tokens") / f"{cache_key(*key, source.digest())}.tokens")
        size = record.itemsize * len(source)
        with ExitStack() as held:
            on_main(lambda: held.enter_context(lock(path)) and None)
            if on_main(lambda: path.exists() and path.stat().st_size == size):
                on_main(lambda: os.utime(path))
            else:
                on_main(lambda: _make_room(path.parent, size))
                self._extract(source, record, path, name)
            return np.asarray(np.memmap(require_shared(path), dtype=record, mode="r", shape=(len(source),)))

    def features(self, source: Source, name: str) -> np.ndarray:
        """Return the model's features, (rows, features). Rows that fit the cache pass the backbone only once."""
        if self.capacity(source, np.arange(len(source))) < len(source):
            return self.store.features(source, name)
        assert self.model.token_heads is not None
        return joined_features(self.model.token_heads, self.tokens(source, name))

    def _record(self, longest: int) -> np.dtype:
        pooled = self.model.config.pooled_features
        fields = [("features", "f4", (pooled,)), ("tokens", "f2", (longest, self.width)), ("mask", "?", (longest,))]
        return np.dtype(fields, align=True)

    def _lengths(self, source: Source, order: np.ndarray) -> Iterator[tuple[int, int]]:
        """Yield growing numbers of rows, each with the most tokens that one of them has."""
        if self.model.config.modality == "image":
            with torch.no_grad():
                inputs = {name: value.to(self.model.device) for name, value in source.inputs([0]).items()}
                longest = self._encode(inputs)[1].shape[1]
            yield len(order), longest
            return
        longest = 1
        for start in range(0, len(order), _ROWS_AT_ONCE):
            part = order[start : start + _ROWS_AT_ONCE].tolist()
            longest = max(longest, source.inputs(part)["input_ids"].shape[1])
            yield start + len(part), longest

    def _encode(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        return self.model.eval()._with_tokens(inputs, self.layer)

    def _extract(self, source: Source, record: np.dtype, path: Path, name: str) -> None:
        began, partial, longest = time.perf_counter(), path.with_suffix(".partial"), record["mask"].shape[0]
        sizes = [int(np.prod(record[field].shape)) for field in ("features", "tokens", "mask")]

        def flat(**inputs: Tensor) -> Tensor:
            features, tokens, mask = self._encode(inputs)
            order = (~mask).to(torch.uint8).argsort(dim=1, stable=True)  # Padding goes last, whichever side had it.
            tokens, mask = tokens.take_along_dim(order[..., None], 1), mask.gather(1, order).float()
            spare = longest - mask.shape[1]
            tokens, mask = nn.functional.pad(tokens, (0, 0, 0, spare)), nn.functional.pad(mask, (0, spare))
            return torch.cat([features.float(), tokens.flatten(1), mask], dim=1)

        def append(block: Tensor) -> None:
            records = np.zeros(len(block), record)
            for field, part in zip(("features", "tokens", "mask"), block.split(sizes, 1), strict=True):
                own = torch.from_numpy(records[field])
                if not own.copy_(part.view(own.shape)).isfinite().all():
                    raise UserError(f"The backbone gives non-finite tokens for {name}. Its weights may be broken.")
            with partial.open("ab") as file:
                file.write(records.data)

        batch_size = min(self.store.inference.batch_size, max(1, _NUMBERS_IN_BATCH // sum(sizes)))
        inference = replace(self.store.inference, function=flat, shape=(sum(sizes),), batch_size=batch_size)
        on_main(lambda: partial.unlink(missing_ok=True))
        for block in inference.blocks(source, f"Tokens of {name}"):
            on_main(lambda block=block: append(block))  # type: ignore[misc]
        on_main(lambda: partial.replace(path))
        self.store.seconds += time.perf_counter() - began
        self.store.rows_extracted += len(source)


def token_batch(records: np.ndarray, indices: Sequence[int]) -> dict[str, Tensor]:
    """Return the tokens of some rows as a `MultiHeadModel` takes them. Padding that all of them have is cut off."""
    mask = records["mask"][list(indices)]
    longest = max(1, int(mask.sum(1).max()))
    tokens = records["tokens"][list(indices), :longest]
    return {"tokens": torch.from_numpy(tokens), "token_mask": torch.from_numpy(mask[:, :longest])}


@torch.no_grad()
def joined_features(heads: TokenHeads, records: np.ndarray) -> np.ndarray:
    """Return what the model's `encode` gives for these rows, (rows, features), without running the backbone."""
    parts = []
    for rows in _blocks(records):
        inputs = torch.from_numpy(records["features"][rows]), *token_batch(records, rows).values()
        parts.append(heads.joined(*(one.to(heads.query.device) for one in inputs)).cpu())
    return torch.cat(parts).numpy()


def token_statistics(records: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the tokens' mean, (width,), and their variance averaged over the width, from a sample of the rows."""
    count, sums, squares = 0, torch.zeros(()).double(), torch.zeros(()).double()
    sample = records[:: 1 + len(records) // _MEASURED_ROWS]
    for batch in (token_batch(sample, rows) for rows in _blocks(sample)):
        tokens = batch["tokens"][batch["token_mask"]].float()
        count, sums, squares = count + len(tokens), sums + tokens.sum(0), squares + tokens.square().sum(0)
    return (sums / count).float(), (squares / count - (sums / count).square()).mean().float()


def _blocks(records: np.ndarray) -> Iterator[list[int]]:
    return (part.tolist() for part in torch.arange(len(records)).split(_ROWS_AT_ONCE))


def _make_room(folder: Path, size: int) -> None:
    """Delete the longest unused files. A run that has one mapped keeps it until it ends."""
    files = {}
    for path in [*folder.glob("*.tokens"), *folder.glob("*.partial")]:
        with suppress(FileNotFoundError):  # Another run has just deleted it.
            files[path] = path.stat()
    excess = size + sum(facts.st_size for facts in files.values()) - MOST_CACHE_BYTES
    for path in sorted(files, key=lambda path: files[path].st_mtime):
        if excess > 0:
            with suppress(OSError):  # Windows refuses while it is mapped.
                path.unlink()
                excess -= files[path].st_size
