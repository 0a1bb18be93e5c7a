"""Labelled rows of the current target and of earlier ones."""

from dataclasses import dataclass

import numpy as np

_OLDEST = 3  # Targets before this one count as one, which bounds the time.


@dataclass(frozen=True)
class Labels:
    """Features, (rows, features), with each row's class index and its age: 0 for the current target, 1 for the last."""

    rows: np.ndarray
    classes: np.ndarray
    ages: np.ndarray

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, which: np.ndarray | slice) -> "Labels":
        return Labels(self.rows[which], self.classes[which], self.ages[which])

    def __add__(self, other: "Labels") -> "Labels":
        return Labels(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def current(self) -> "Labels":
        """Those of the current target."""
        return self[self.ages == 0]

    @property
    def earlier(self) -> "Labels":
        """The others."""
        return self[self.ages > 0]

    def drifting(self, design: np.ndarray, correlation: float) -> np.ndarray:
        """Widen a design matrix, (rows, width), so that each target has weights of its own.

        Under a standard normal prior, those of successive targets then have this `correlation`: they are a first-order
        autoregression. The current target's are the first `width`.
        """
        steps = np.minimum(np.searchsorted(np.union1d(self.ages, [0]), self.ages), _OLDEST)
        order = np.arange(1 + steps.max(initial=0))
        factor = np.linalg.cholesky(correlation ** np.abs(order[:, None] - order)).astype(design.dtype)
        return (factor[steps][:, :, None] * design[:, None]).reshape(len(design), -1)
