"""Fit one linear layer to all rows at once, under any smooth loss of its logits."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from hf_divbias.data.rows import sample_indices
from hf_divbias.heads.linear import MOST_RANK, Spectrum
from hf_divbias.objectives.irm import two_sided

_MAX_ITERATIONS, _HISTORY = 2000, 30
_CURVATURE = 0.2  # About that of a cross-entropy in its logits.


class LayerFit:
    """Minimises a mean loss plus `strength` / 2 / rows times the squared weights, on features scaled to length 1.

    It works in float64: under a large penalty weight, float32 stops far from the minimum, wherever rounding takes it.

    Args:
        features: (rows, features).
        start: The layer's `weight`, (outputs, features), and its `bias`, (outputs,), if it has one.
        strength: The L2 strength.
        anchored: Whether the L2 penalty pulls the weights towards `start`, rather than towards 0.

    Attributes:
        position: The current solution, as a change from the anchor in preconditioned coordinates, with the bias last.
    """

    def __init__(self, features: np.ndarray, start: Mapping[str, Tensor], strength: float, anchored: bool) -> None:
        rows, self.biased = torch.tensor(features, dtype=torch.float64), "bias" in start
        self.centre, self.length = rows.mean(0) * self.biased, float(rows.var(0, correction=0).sum().sqrt()) or 1.0
        self.rows, self.ridge = rows.sub_(self.centre).div_(self.length), strength / len(features)
        spectrum = Spectrum.of(self.rows[sample_indices(len(features), MOST_RANK)].float())
        self.spectrum = Spectrum(spectrum.values.double(), spectrum.vectors.double())
        weight = start["weight"].double() * anchored
        bias = start["bias"] * anchored + weight @ self.centre if self.biased else 0.0
        self.anchor = weight * self.length, bias
        self.position = torch.zeros(len(weight), weight.shape[1] + 1, dtype=torch.float64)

    def logits(self) -> Tensor:
        """Return the current logits, (rows, classes)."""
        return self._logits(*self._change(self.position))

    @torch.enable_grad()
    def minimise(self, loss: Callable[[Tensor], Tensor], tolerance: float = 1e-9) -> None:
        """Run L-BFGS from the current solution, until no entry of the gradient exceeds `tolerance`."""

        def value_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
            position = torch.tensor(flat, requires_grad=True)
            weight, bias = self._change(position.view_as(self.position))
            value = loss(self._logits(weight, bias)) + self.ridge / 2 * weight.square().sum()
            return value.item(), torch.autograd.grad(value, position)[0].numpy()

        options = {"maxiter": _MAX_ITERATIONS, "maxcor": _HISTORY, "gtol": tolerance, "ftol": 0}
        start = self.position.numpy().ravel()
        found = optimize.minimize(value_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
        self.position = torch.tensor(found.x).view_as(self.position)

    def weights(self) -> dict[str, Tensor]:
        """Return the layer for the unscaled features, in float32."""
        weight, bias = self._change(self.position)
        weight = (self.anchor[0] + weight) / self.length
        bias = self.anchor[1] + bias - weight @ self.centre
        return {"weight": weight.float()} | ({"bias": bias.float()} if self.biased else {})

    def _logits(self, weight: Tensor, bias: Tensor) -> Tensor:
        return two_sided(self.rows @ (self.anchor[0] + weight).T + self.anchor[1] + bias)

    def _change(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Return the change of the weight and of the bias. Whitening the features saves L-BFGS most of its steps.

        Adding one number to all logits of a row changes no prediction, so the change is centred over the classes.
        Otherwise the IRM penalty could be lowered along that direction without bound on the bias.
        """
        position = position - position.mean(0) if len(position) > 1 else position
        weight = self.spectrum.whiten(position[:, :-1], 1.0, self.ridge / _CURVATURE + 1e-9)
        return weight, position[:, -1] * self.biased
