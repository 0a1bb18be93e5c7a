"""Fit one linear layer to all rows at once, under any loss of its logits."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from hf_divbias.data.rows import sample_indices
from hf_divbias.heads.linear import MOST_RANK, Space, Spectrum
from hf_divbias.objectives.irm import two_sided

_ITERATIONS, _CURVATURE = 50, 0.2  # The second is about that of a cross-entropy in its logits.


class LayerFit:
    """Minimises a mean loss plus `strength` / 2 / rows times the squared weights, for features of length 1.

    Args:
        features: (rows, features).
        start: The layer's `weight`, and its `bias` if it has one.
        anchored: Whether the weights are held near `start`, rather than near 0.
    """

    def __init__(self, features: np.ndarray, start: Mapping[str, Tensor], strength: float, anchored: bool) -> None:
        space, self.biased = Space.of(features), "bias" in start
        self.space = space if self.biased else Space(torch.zeros_like(space.centre), space.length)
        self.rows, self.ridge = self.space(features), strength / len(features)
        self.spectrum = Spectrum.of(self.rows[sample_indices(len(features), MOST_RANK)])
        weight = start["weight"] * anchored
        self.anchor = weight * self.space.length
        self.steps = torch.zeros_like(weight, requires_grad=True)
        self.bias = start["bias"] * anchored + weight @ self.space.centre if self.biased else torch.zeros(len(weight))
        self.bias.requires_grad_(self.biased)

    def logits(self) -> Tensor:
        """Return the present ones, (rows, classes)."""
        return two_sided(self.rows @ (self.anchor + self._change()).T + self.bias)

    @torch.enable_grad()
    def minimise(self, loss: Callable[[Tensor], Tensor]) -> None:
        """Go on from the present weights."""
        optimizer = torch.optim.LBFGS(
            [self.steps, self.bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
        )

        def closure() -> Tensor:
            optimizer.zero_grad()
            value = loss(self.logits()) + self.ridge / 2 * self._change().square().sum()
            value.backward()
            return value

        optimizer.step(closure)

    @torch.no_grad()
    def weights(self) -> dict[str, Tensor]:
        """Return the layer, for the features as they came."""
        ((weight, bias),) = self.space.head(self.anchor + self._change(), self.bias)
        return {"weight": weight} | ({"bias": bias} if self.biased else {})

    def _change(self) -> Tensor:
        """Steps are taken in whitened features, where L-BFGS needs far fewer."""
        return self.spectrum.whiten(self.steps, 1.0, self.ridge / _CURVATURE + 1e-9)
