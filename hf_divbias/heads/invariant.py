"""The IRM penalty on a last layer, taken over many rows at once, so that no batch's noise enters it."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from sklearn.feature_selection import f_classif
from torch import Tensor, nn

from hf_divbias.heads.control import fit_control, rare_classes_first
from hf_divbias.heads.layer_fit import LayerFit
from hf_divbias.objectives.irm import environment_terms

_VALIDATED_ROWS = 6000
_SIGNIFICANCE = 0.05
_WEIGHTS = [digit * 10.0**power for power in range(6) for digit in (1, 3)]
_LEAST_SKILL, _LEAST_SHARE = 0.05, 0.5  # Of the plain layer's lead over a constant, and of each class's answers.


def fit_invariant(
    features: np.ndarray,
    labels: np.ndarray,
    environments: np.ndarray,
    plain: Mapping[str, Tensor],
    weight: float,
    form: str,
) -> tuple[Mapping[str, Tensor], float]:
    """Raise the penalty's weight in steps up to `weight`, and return the layer and the weight that it was fitted at.

    A constant answer has no penalty, and wins where no invariant classifier exists. So the answer is the last layer
    on the way that keeps some of the unpenalised one's skill, and half of its answers for each class. It is `plain`,
    at the weight 0, if there is no such layer, or if the environments do not differ and so only noise could be fitted.
    """
    truth, codes = torch.tensor(labels), torch.tensor(environments)
    members = codes.unique()[:, None] == codes
    terms = partial(environment_terms, labels=truth, members=members, form="scalar" if form == "unbiased" else form)
    fit = LayerFit(features, plain, _strength(features, labels, max(2, len(plain["weight"]))), anchored=False)

    def fitted_at(factor: float) -> tuple[float, Tensor]:
        def loss(logits: Tensor) -> Tensor:
            risks, penalties = terms(logits)
            return risks.mean() + factor * penalties.mean()

        fit.minimise(loss)
        logits = fit.logits().detach()
        shares = torch.bincount(truth, (members / members.sum(1, keepdim=True)).mean(0), logits.shape[1])
        skill = torch.special.entr(shares).sum() - terms(logits)[0].mean()
        return float(skill), logits.argmax(1).bincount(minlength=logits.shape[1])

    first_skill, first_answers = fitted_at(0.0)
    found = plain, 0.0
    if not _differ(fit.logits().detach(), truth, members):
        return found
    for factor in [*(lower for lower in _WEIGHTS if lower < weight), weight]:
        skill, answers = fitted_at(factor)
        if skill >= _LEAST_SKILL * first_skill and (answers + 1 >= _LEAST_SHARE * first_answers).all():
            found = fit.weights(), factor
    return found


def _strength(features: np.ndarray, labels: np.ndarray, classes: int) -> float:
    """Take the most that a plain fit can bear. With less, the layer meets the penalty by learning single rows."""
    sample = rare_classes_first(labels)[:_VALIDATED_ROWS]
    return fit_control(features[sample], labels[sample], classes)[1] * len(labels) / len(sample)


def _differ(logits: Tensor, labels: Tensor, members: Tensor) -> bool:
    """Say whether the rows' risks, or their slopes, differ between the environments by more than chance."""
    risks = nn.functional.cross_entropy(logits, labels, reduction="none")[:, None]
    slopes = (logits.softmax(1) - nn.functional.one_hot(labels, logits.shape[1])) * logits
    values = torch.cat([risks, slopes.sum(1, keepdim=True), slopes], dim=1).numpy()
    chances = np.nan_to_num(f_classif(values, members.int().argmax(0).numpy())[1], nan=1.0)
    return bool(min(chances[:2].min(), chances[2:].min() * logits.shape[1]) * 3 < _SIGNIFICANCE)
