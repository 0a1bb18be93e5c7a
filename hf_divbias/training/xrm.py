"""Cross-risk minimisation (XRM; Pezeshki, Bouchacourt, Ibrahim, Ballas, Vincent and Lopez-Paz, ICML 2024).

Two linear classifiers, the twins, each learn from half of the rows. Each adopts the other's confident mistakes as
labels, so both come to follow the simplest cue alone. The rows that either then gets wrong are those where it fails.

Unlike the paper's twins, ours read whitened features. The cue that wins is then the one that divides the rows most
cleanly, and not the one with the largest variance, which in a pretrained backbone is often the true signal.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from hf_divbias.heads.control import rare_classes_first
from hf_divbias.heads.linear import MOST_RANK, Spectrum

_STEPS, _RATE, _BIAS_RATE, _MOMENTUM = 200, 10.0, 0.1, 0.9
_MAX_COMPONENTS, _ROWS_PER_COMPONENT = 128, 10


@dataclass(frozen=True)
class Twins:
    """Both classifiers: `weight` is (2, features, classes), and `bias` (2, 1, classes)."""

    weight: Tensor
    bias: Tensor

    @classmethod
    @torch.enable_grad()
    def fit(cls, features: np.ndarray, labels: np.ndarray, classes: int, seed: int) -> Self:
        """Train on all of these rows at once, (rows, features).

        Rows are weighted so that the given classes count alike. Otherwise the flipped labels drift to an even split
        of the rows, which cuts through the commonest class whatever the cue does.
        """
        generator, targets, every = torch.Generator().manual_seed(seed), torch.tensor(labels), torch.arange(len(labels))
        weights = 1 / targets.bincount()[targets]
        rows = torch.tensor(features)
        centre = weights @ rows / weights.sum()
        main = main_components(rows - centre, labels, _MAX_COMPONENTS)
        whitening = main.vectors * (main.values * len(main.values)).rsqrt()
        rows = (rows - centre) @ whitening
        shuffled = torch.randperm(len(labels), generator=generator)
        owner = shuffled[targets[shuffled].argsort(stable=True)].argsort() % 2  # Each class is halved.
        weight, bias = (torch.zeros(2, size, classes, requires_grad=True) for size in (rows.shape[1], 1))
        optimizer = torch.optim.SGD([weight], _RATE, _MOMENTUM)
        optimizer.add_param_group({"params": [bias], "lr": _BIAS_RATE})
        for _ in range(_STEPS):
            logits, cells = rows @ weight + bias, owner * classes + targets
            risks = nn.functional.cross_entropy(logits[owner, every], targets, reduction="none")
            optimizer.zero_grad()
            (risks @ (weights / cells.bincount(weights)[cells]) / classes).backward()
            optimizer.step()
            confidence, answers = logits.detach()[1 - owner, every].softmax(1).max(1)
            flipped = torch.rand(len(labels), generator=generator) < (confidence * classes - 1) / (classes - 1)
            targets = torch.where(flipped, answers, targets)
        unwhitened = whitening @ weight.detach()
        return cls(unwhitened, bias.detach() - centre[None] @ unwhitened)

    def answers(self, features: np.ndarray) -> np.ndarray:
        """Return the class that the twins together predict for each row, (rows,)."""
        return (torch.tensor(features) @ self.weight + self.bias).mean(0).argmax(-1).numpy()

    def errors(self, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return a mask, (rows,), of the rows that either twin gets wrong."""
        return ((torch.tensor(features) @ self.weight + self.bias).argmax(-1).numpy() != labels).any(0)


def main_components(rows: Tensor, labels: np.ndarray, most: int) -> Spectrum:
    """Return the largest components of the class-balanced variance of centred rows: one for ten rows, up to `most`."""
    sample = rare_classes_first(labels)[:MOST_RANK]
    weights = torch.tensor(1 / np.bincount(labels[sample])[labels[sample]]).float()
    spectrum = Spectrum.of(rows[sample] * (weights / weights.mean()).sqrt()[:, None])
    main = slice(-min(most, max(2, len(labels) // _ROWS_PER_COMPONENT)), None)
    return Spectrum(spectrum.values[main], spectrum.vectors[:, main])
