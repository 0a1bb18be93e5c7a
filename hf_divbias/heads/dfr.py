"""Deep feature reweighting: the last layer, fitted again on rows in which all groups are equally large.

From Kirichenko, Izmailov and Wilson, "Last Layer Re-Training is Sufficient for Robustness to Spurious Correlations"
(ICLR 2023).
"""

import numpy as np
import torch

from hf_divbias.heads.linear import Space, fit_logistic
from hf_divbias.models.bank import Head

STRENGTH = 0.01

_SUBSETS, _MOST_ROWS = 10, 10_000


def fit_dfr(
    space: Space, features: np.ndarray, labels: np.ndarray, groups: np.ndarray, classes: int, strength: float, seed: int
) -> Head:
    """Return the mean of the heads fitted on several balanced subsets, each as large as the smallest group allows."""
    rng, members = np.random.default_rng(seed), [np.flatnonzero(groups == group) for group in np.unique(groups)]
    size = min(*map(len, members), max(1, _MOST_ROWS // len(members)))
    fits = []
    for _ in range(1 if size * len(members) == len(labels) else _SUBSETS):
        indices = np.sort(np.concatenate([rng.choice(rows, size, replace=False) for rows in members]))
        fits.append(fit_logistic(space(features[indices]), torch.tensor(labels[indices]), classes, strength))
    return space.head(*(torch.stack(parts).mean(0) for parts in zip(*fits, strict=True)))
