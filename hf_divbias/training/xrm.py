"""Cross-risk minimisation (XRM; Pezeshki, Bouchacourt, Ibrahim, Ballas, Vincent and Lopez-Paz, ICML 2024).

Two linear twins learn from halves of the rows. Each takes over the other's confident mistakes as labels, so both come
to follow the simplest cue alone. The rows that either then gets wrong are those in which that cue fails.

Unlike the paper's, they read whitened features. The cue that wins is then the one that divides the rows most cleanly,
and not the one of the largest variance, which in a pretrained backbone is often the true signal.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from hf_divbias.data.rows import sample_indices
from hf_divbias.heads.linear import MOST_RANK, Space, Spectrum

_STEPS, _RATE, _BIAS_RATE, _MOMENTUM = 200, 10.0, 0.1, 0.9
_MOST_DIRECTIONS, _ROWS_PER_DIRECTION = 128, 10


@dataclass(frozen=True)
class Twins:
    """Their weights, (2, features, classes), and biases, (2, 1, classes), in `space`."""

    space: Space
    weight: Tensor
    bias: Tensor

    @classmethod
    @torch.enable_grad()
    def fit(cls, features: np.ndarray, labels: np.ndarray, classes: int, seed: int) -> "Twins":
        """Train on all of these rows at once, (rows, features)."""
        space, generator = Space.of(features), torch.Generator().manual_seed(seed)
        spectrum = Spectrum.of(space(features[sample_indices(len(labels), MOST_RANK)]))
        main = slice(-min(_MOST_DIRECTIONS, max(2, len(labels) // _ROWS_PER_DIRECTION)), None)
        whitening = spectrum.vectors[:, main] * (spectrum.values[main] * len(spectrum.values[main])).rsqrt()
        rows, targets, every = space(features) @ whitening, torch.tensor(labels), torch.arange(len(labels))
        shuffled = torch.randperm(len(labels), generator=generator)
        owner = shuffled[targets[shuffled].argsort(stable=True)].argsort() % 2  # Each class is halved.
        weight, bias = (torch.zeros(2, size, classes, requires_grad=True) for size in (rows.shape[1], 1))
        optimizer = torch.optim.SGD([weight], _RATE, _MOMENTUM)
        optimizer.add_param_group({"params": [bias], "lr": _BIAS_RATE})
        for _ in range(_STEPS):
            logits, cells = rows @ weight + bias, owner * classes + targets
            risks = nn.functional.cross_entropy(logits[owner, every], targets, reduction="none")
            optimizer.zero_grad()
            ((risks / cells.bincount()[cells]).sum() / classes).backward()
            optimizer.step()
            confidence, answers = logits.detach()[1 - owner, every].softmax(1).max(1)
            flipped = torch.rand(len(labels), generator=generator) < (confidence * classes - 1) / (classes - 1)
            targets = torch.where(flipped, answers, targets)
        return cls(space, whitening @ weight.detach(), bias.detach())

    def err(self, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Say for each row whether either twin is wrong."""
        return ((self.space(features) @ self.weight + self.bias).argmax(-1).numpy() != labels).any(0)
