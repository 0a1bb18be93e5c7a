"""Find an image's features in the cache entries of other splits, so that no image meets one backbone twice."""

from pathlib import Path

import numpy as np

from hf_divbias.disk import cache_folder, cache_key, require_shared, staged
from hf_divbias.features.inference import Source
from hf_divbias.processes import on_main


class ImageIndex:
    """The whole entries of one backbone and processor. Each has a file `SHELF-ENTRY.keys`: an int64 for each row."""

    def __init__(self, name: str, keys: np.ndarray, width: int) -> None:
        self.name, self.keys, self.width, self.rows_reused = name, keys, width, 0
        self.entries, self.entry_of, self.index_in = on_main(self._look_up)

    @classmethod
    def of(cls, identity: object, source: Source, width: int) -> "ImageIndex | None":
        """Return the shelf for these rows, unless their features depend on their batch."""
        found = source.reuse_keys()
        return None if found is None else cls(cache_key(identity, found[0]), found[1], width)

    def known(self, rows: range) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices in this block whose features are on the shelf, and those features."""
        indices = np.flatnonzero(self.entry_of[rows.start : rows.stop] >= 0)
        owners, values = self.entry_of[indices + rows.start], np.empty((len(indices), self.width), dtype=np.float32)
        for number in np.unique(owners):
            stored = np.memmap(require_shared(self.entries[number]), dtype=np.float32, mode="r").reshape(-1, self.width)
            values[owners == number] = stored[self.index_in[indices[owners == number] + rows.start]]
        self.rows_reused += len(indices)
        return indices, values

    def add(self, entry: Path) -> None:
        """List the entry that now holds these rows, if it has any that the shelf lacked."""
        if (self.entry_of < 0).any():
            with staged(entry.with_name(f"{self.name}-{entry.stem}.keys")) as draft:
                draft.write_bytes(self.keys.tobytes())

    def _look_up(self) -> tuple[list[Path], np.ndarray, np.ndarray]:
        entries: list[Path] = []
        entry_of, index_in = np.full(len(self.keys), -1), np.zeros(len(self.keys), dtype=np.int64)
        for path in sorted(cache_folder("features").glob(f"{self.name}-*.keys")):
            entry, held = path.with_name(f"{path.stem.partition('-')[2]}.f32"), np.fromfile(path, dtype=np.int64)
            if len(held) and entry.exists() and entry.stat().st_size == 4 * self.width * len(held):
                order = held.argsort()
                nearest = order[np.searchsorted(held, self.keys, sorter=order).clip(max=len(held) - 1)]
                hits = (held[nearest] == self.keys) & (entry_of < 0)
                entry_of[hits], index_in[hits] = len(entries), nearest[hits]
                entries.append(entry)
        return entries, entry_of, index_in
