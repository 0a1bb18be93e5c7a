"""Edit cues out of training rows and into them, and compute the features of the results."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
from PIL import Image

from hf_divbias.auditing.cue import Cue
from hf_divbias.auditing.regions import Region
from hf_divbias.auditing.sample import Row, Sample
from hf_divbias.data.images import encoded
from hf_divbias.errors import UserError
from hf_divbias.heads.kind import Columns

Pairs = tuple[np.ndarray, np.ndarray]
"""Features that differ in the cue alone, (pairs, features) each."""

_STRUCK_ROWS, _PLANTED_TEXTS = 8000, 1000
_CHANGED_IMAGES, _LEAST_CHANGED = 160, 20
_LARGEST_EXACT = 256  # A larger image is kept as a JPEG, or thousands would not fit in memory.


class Editor:
    """Edits a sample of training rows. Each distinct result goes through the backbone once.

    Args:
        features: Those of the unchanged rows, (rows, features).

    Attributes:
        present: For each cue, a mask of the rows that have it.
    """

    def __init__(
        self, sample: Sample, features: np.ndarray, cues: Sequence[Cue], encode: Callable[[Columns], np.ndarray]
    ) -> None:
        self.sample, self.features, self.labels, self._encode = sample, features, np.asarray(sample.labels), encode
        self.present = {cue: cue.present(sample) for cue in cues}
        self._rng = np.random.default_rng(0)
        self._known: dict[tuple, np.ndarray] = {}
        for cue, present in self.present.items():
            if cue.needs_donor and (not present.any() or (present.all() and not isinstance(cue, Region))):
                raise UserError(
                    f"{'Every' if present.any() else 'No'} training row has {cue.name}, so it cannot be ignored. "
                    "Give the training rows that were audited."
                )

    def without_cues(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of rows, and their features once all cues that can be removed are."""
        masks = {cue: cue.to_remove(self.sample) for cue in self.present if cue.repair == "removal"}
        having = np.any([np.zeros(len(self.sample), bool), *masks.values()], axis=0)
        struck, others = np.flatnonzero(having)[:_STRUCK_ROWS], np.flatnonzero(~having)

        def removed(index: int) -> Row:
            row = self.sample.row(index)
            for cue in (cue for cue, present in masks.items() if present[index]):
                row = cue.removed(row, self._rng)
            return row

        features = self._features_of(map(removed, struck.tolist()))
        return np.concatenate([struck, others]), np.vstack([features, self.features[others]])

    @cached_property
    def contrasts(self) -> dict[Cue, Pairs]:
        """For each cue, some rows without it and with it."""
        return {cue: self._contrasts(cue, present) for cue, present in self.present.items()}

    def _contrasts(self, cue: Cue, present: np.ndarray) -> Pairs:
        having, lacking = np.flatnonzero(present), np.flatnonzero(~present)
        if isinstance(cue, Region):  # It is only added: set against another scene, that scene's effect would count too.
            present, lacking, most = np.zeros_like(present), np.arange(len(present)), (0, 2 * _LEAST_CHANGED)
        elif self.sample.form == "image":
            most = (max(_LEAST_CHANGED, _CHANGED_IMAGES // len(self.present)),) * 2
        else:
            most = (_STRUCK_ROWS if cue.repair == "removal" else _PLANTED_TEXTS), _PLANTED_TEXTS

        def both(index: int) -> Iterable[Row | int]:
            row, donors = self.sample.row(index), lacking if present[index] else having
            donor = self.sample.row(int(self._rng.choice(donors))) if cue.needs_donor and len(donors) else row
            return (index if one is row else one for one in cue.contrast(row, present[index], donor, self._rng))

        indices = [*having[: most[0]].tolist(), *lacking[: most[1]].tolist()]
        features = self._features_of(one for index in indices for one in both(index))
        return features[::2], features[1::2]

    def _features_of(self, rows: Iterable[Row | int]) -> np.ndarray:
        """Return (rows, features). An index stands for an unchanged row."""
        keys: list[tuple] = []
        new: dict[tuple, list] = {}
        for row in rows:
            if isinstance(row, int):
                self._known[(row,)] = self.features[row]
                keys.append((row,))
                continue
            cells = [_stored(cell) if isinstance(cell, Image.Image) else cell for cell in row]
            keys.append(tuple(one if isinstance(one, str) else hashlib.sha256(one["bytes"]).digest() for one in cells))
            if keys[-1] not in self._known:
                new[keys[-1]] = cells
        if new:
            columns = dict(zip(self.sample.columns, zip(*new.values(), strict=True), strict=False))
            self._known |= zip(new, self._encode(columns), strict=True)
        return np.reshape([self._known[key] for key in keys], (len(keys), self.features.shape[1])).astype(np.float32)


def _stored(image: Image.Image) -> dict:
    return {"bytes": encoded(image, "PNG" if min(image.size) <= _LARGEST_EXACT else "JPEG"), "path": None}
