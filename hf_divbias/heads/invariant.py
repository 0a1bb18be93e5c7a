"""The IRM penalty on a last layer, taken over many rows at once, so that no batch's noise enters it."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hf_divbias.heads.layer_fit import LayerFit
from hf_divbias.objectives.irm import environment_terms

_STRENGTH = 3.0  # With a weaker one, the layer meets the penalty by learning single rows.
_WEIGHTS = [digit * 10.0**power for power in range(6) for digit in (1, 3)]
_LEAST_SKILL, _LEAST_SHARE = 0.05, 0.5  # Of the plain layer's lead over a constant, and of each class's answers.


def fit_invariant(
    features: np.ndarray,
    labels: np.ndarray,
    environments: np.ndarray,
    like: Mapping[str, Tensor],
    weight: float,
    form: str,
) -> tuple[dict[str, Tensor], float]:
    """Raise the penalty's weight in steps up to `weight`, and return the layer and the weight that it was fitted at.

    A constant answer has no penalty, and wins where no invariant classifier exists. So the answer is the last
    layer on the way that keeps some of the plain one's skill, and half of its answers for each class.
    """
    truth, codes = torch.tensor(labels), torch.tensor(environments)
    members = codes.unique()[:, None] == codes
    terms = partial(environment_terms, labels=truth, members=members, form="scalar" if form == "unbiased" else form)
    fit = LayerFit(features, like, _STRENGTH, anchored=False)

    def fitted_at(factor: float) -> tuple[float, Tensor]:
        def loss(logits: Tensor) -> Tensor:
            risks, penalties = terms(logits)
            return risks.mean() + factor * penalties.mean()

        fit.minimise(loss)
        logits = fit.logits().detach()
        counts = torch.bincount(truth, (members / members.sum(1, keepdim=True)).mean(0), logits.shape[1])
        skill = torch.special.entr(counts).sum() - terms(logits)[0].mean()
        return float(skill), logits.argmax(1).bincount(minlength=logits.shape[1])

    plain_skill, plain_answers = fitted_at(0.0)
    layer, reached = fit.weights(), 0.0
    for factor in [*(lower for lower in _WEIGHTS if lower < weight), weight]:
        skill, answers = fitted_at(factor)
        if skill >= _LEAST_SKILL * plain_skill and (answers + 1 >= _LEAST_SHARE * plain_answers).all():
            layer, reached = fit.weights(), factor
    return layer, reached
