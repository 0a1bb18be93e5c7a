"""Weights for rows from a weak model's errors, and the refit of AFR (Qiu, Potapczynski, Izmailov and Wilson, 2023)."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from hf_divbias.training.layer_fit import LayerFit

_FOCUSES = torch.arange(0, 10.01, 0.1).tolist()  # Up to the highest γ of the paper.
_ERROR_SHARE = 0.5  # With more, the refitted layer does best by answering the opposite of the first.


def error_weights(logits: Tensor, labels: Tensor, focus: float) -> Tensor:
    """Return exp(-focus · the true class's probability) for each row, scaled to even classes and a sum of 1.

    The paper evens the classes before the errors are weighed. The class with the most errors then takes over.
    """
    weights = (-focus * logits.softmax(1).gather(1, labels[:, None])[:, 0]).exp()
    weights = weights / labels.bincount(weights)[labels]
    return weights / weights.sum()


def even_focus(logits: Tensor, labels: Tensor) -> float:
    """Return the least focus at which the errors hold half of the weight, or 0 if there are none."""
    wrong = logits.argmax(1) != labels
    enough = (focus for focus in _FOCUSES if error_weights(logits, labels, focus)[wrong].sum() >= _ERROR_SHARE)
    return round(next(enough, _FOCUSES[-1]), 1) if wrong.any() else 0.0


def fit_reweighted(
    features: np.ndarray, labels: np.ndarray, first: Mapping[str, Tensor], focus: float | None, strength: float
) -> tuple[dict[str, Tensor], float]:
    """Refit the layer `first` on rows that it has not seen, with most weight on its errors. Return the focus too."""
    fit, truth = LayerFit(features, first, strength, anchored=True), torch.tensor(labels)
    focus = even_focus(fit.logits().detach(), truth) if focus is None else focus
    weights = error_weights(fit.logits().detach(), truth, focus)
    fit.minimise(lambda logits: nn.functional.cross_entropy(logits, truth, reduction="none") @ weights)
    return fit.weights(), focus
