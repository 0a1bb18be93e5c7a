"""A model, the rows that it was last fitted or adapted to, and the files that months_nightly.py gives it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from nightly_tasks import Features

from hf_divbias import Adapter
from hf_divbias.features.affine import Affine
from hf_divbias.heads.control import fit_control

SIZES = (100, 300, 600)
NO_SHIFT, NEW_SHARES = "no shift", "other class shares"

_TRAINING_ROWS, _TARGET_ROWS, _ROUNDS = 500, 300, 4
_SIGNED = 0.9  # The share of the rows whose signature gives their class away.
_SPREAD = 0.7  # Of the logarithms of the factors on the classes' shares.


@dataclass(frozen=True)
class Night:
    """One file.

    Attributes:
        loss: The accuracy that the model loses on all rows from which the file was drawn, not on the file alone.
        strange: A mask of the rows of a new class, or from another source.
    """

    kind: str
    features: np.ndarray
    loss: float
    strange: np.ndarray


class Draw:
    """Trains on some of a task's rows, and perhaps adapts to others with 32 labels. The files come from the rest.

    A task of more than three classes has one held back, which comes later as a new class.
    """

    def __init__(self, task: Features, seed: int, adapted: bool) -> None:
        self.task, self.rng = task, np.random.default_rng([seed, adapted])
        counts = np.bincount(task.labels)
        held = self.rng.choice(np.flatnonzero(counts >= np.median(counts))) if len(counts) > 3 else len(counts)
        self.ids = np.where(
            np.arange(len(counts)) == held, -1, np.arange(len(counts)) - (np.arange(len(counts)) > held)
        )
        self.labels, self.new = self.ids[task.labels], np.flatnonzero(task.labels == held)
        known = self.rng.permutation(np.flatnonzero(task.labels != held))
        train, target, self.rest = np.split(known, [_TRAINING_ROWS, _TRAINING_ROWS + _TARGET_ROWS * adapted])
        self.known, self.known_labels, self.target = self.rows(train), self.labels[train], None
        self.head = fit_control(self.known, self.known_labels, self.labels.max() + 1)[0]
        if adapted:
            self._adapt(self.rows(target), self.labels[target])

    def _adapt(self, target: np.ndarray, labels: np.ndarray) -> None:
        adapter = Adapter().fit(self.known, self.known_labels, target, control=self.head.layers())
        for _ in range(_ROUNDS):
            asked = adapter.query(8)
            adapter.update(target[asked], labels[asked])
            self.known, self.known_labels = (
                np.vstack([self.known, target[asked]]),
                np.r_[self.known_labels, labels[asked]],
            )
        self.head, self.target = Affine.of(adapter.layers_), target

    def rows(self, indices: np.ndarray, signed: float = _SIGNED) -> np.ndarray:
        """Return these rows' features. In a signed task, this share of them has its class's signature."""
        versions = (self.labels[indices] + (self.rng.random(len(indices)) > signed)) % len(self.task.source)
        return self.task.source[versions, indices]

    def nights(self, size: int, repeats: int) -> Iterator[Night]:
        """Yield one file with each shift that the task allows, and so many with no shift and with other shares."""
        none, usual = np.zeros(size, bool), self._accuracy(_SIGNED)
        for _ in range(repeats):
            yield Night(NO_SHIFT, self.rows(self._some(size)), 0.0, none)
            factors = np.exp(_SPREAD * self.rng.normal(size=self.labels.max() + 1))[self.labels[self.rest]]
            drawn = self.rng.choice(self.rest, size, replace=False, p=factors / factors.sum())
            yield Night(NEW_SHARES, self.rows(drawn), 0.0, none)
        for signed in (0.7, 0.5, 0.1) if len(self.task.source) > 1 else ():
            kind = f"shortcut right in {signed:.0%}"
            yield Night(kind, self.rows(self._some(size), signed), usual - self._accuracy(signed), none)
        for share in (share for share in (0.05, 0.07, 0.1) if share * size <= len(self.new)):
            yield self._mixed(f"new class, {share:.0%}", self.task.source[0, self.new], share, size, share * usual)
        if len(self.task.foreign):
            labels = self.ids[self.task.foreign_labels]
            foreign = self.task.foreign[labels >= 0]
            loss = usual - np.mean(self.head(foreign).argmax(1) == labels[labels >= 0])
            for share in (share for share in (0.1, 0.25, 0.5) if share * size <= len(foreign)):
                yield self._mixed(f"another source, {share:.0%}", foreign, share, size, share * loss)

    def _some(self, count: int) -> np.ndarray:
        return self.rng.permutation(self.rest)[:count]

    def _accuracy(self, signed: float) -> float:
        right = [self.head(rows[self.rest]).argmax(1) == self.labels[self.rest] for rows in self.task.source]
        own = self.labels[self.rest] % len(right)
        return float(
            signed * np.choose(own, right).mean() + (1 - signed) * np.choose((own + 1) % len(right), right).mean()
        )

    def _mixed(self, kind: str, others: np.ndarray, share: float, size: int, loss: float) -> Night:
        count = round(share * size)
        rows = np.vstack([self.rng.permutation(others)[:count], self.rows(self._some(size - count))])
        order = self.rng.permutation(len(rows))
        return Night(kind, rows[order], float(loss), order < count)
