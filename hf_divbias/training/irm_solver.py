"""The IRM penalty on a last layer, taken over many rows at once, so that no batch's noise enters it."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from sklearn.feature_selection import f_classif
from torch import Tensor, nn

from hf_divbias.heads.control import MOST_VALIDATED, fit_control, rare_classes_first
from hf_divbias.objectives.irm import environment_terms, two_sided
from hf_divbias.training.layer_fit import LayerFit

_SIGNIFICANCE = 0.01  # For each of three tests of two layers.
_WEAKENINGS = (1, 10, 100, 1000)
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
    """Return the layer under the penalty, and the weight that it was fitted at.

    A constant answer has no penalty, and wins where no invariant classifier is within reach. So weaker regularisation
    is tried, and then a lower weight. The answer is `plain`, at the weight 0, if nothing else will do, or if the
    environments do not differ and so only noise could be fitted.
    """
    truth, codes = torch.tensor(labels), torch.tensor(environments)
    members, found = codes.unique()[:, None] == codes, (plain, 0.0)
    terms = partial(environment_terms, labels=truth, members=members, form="scalar" if form == "unbiased" else form)
    shares = torch.bincount(truth, (members / members.sum(1, keepdim=True)).mean(0))
    plain_logits = two_sided(nn.functional.linear(torch.tensor(features), plain["weight"], plain.get("bias")))
    classes = plain_logits.shape[1]
    plain_answers = plain_logits.argmax(1).bincount(minlength=classes).minimum(truth.bincount(minlength=classes))
    strongest = _strength(features, labels, classes)
    for weakening in _WEAKENINGS:
        fit = LayerFit(features, plain, strongest / weakening, anchored=False)
        for factor in [0.0, *(lower for lower in _WEIGHTS if lower < weight), weight]:
            fit.minimise(partial(_objective, terms, factor))
            logits = fit.logits().detach()
            skill = torch.special.entr(shares).sum() - terms(logits)[0].mean()
            answers = logits.argmax(1).bincount(minlength=classes)
            if not factor:
                least_skill, least_answers = _LEAST_SKILL * skill, _LEAST_SHARE * answers.maximum(plain_answers) - 1
                if weakening == 1 and not any(_differ(one, truth, members) for one in (logits, plain_logits)):
                    return found
            elif factor > found[1] and skill >= least_skill and (answers >= least_answers).all():
                found = fit.weights(), factor
        if found[1] == weight:
            break
    return found


def _objective(terms: Callable[[Tensor], tuple[Tensor, Tensor]], weight: float, logits: Tensor) -> Tensor:
    risks, penalties = terms(logits)
    return risks.mean() + weight * penalties.mean()


def _strength(features: np.ndarray, labels: np.ndarray, classes: int) -> float:
    """Take the most that a plain fit can bear. With less, the layer meets the penalty by learning single rows."""
    sample = rare_classes_first(labels)[:MOST_VALIDATED]
    return fit_control(features[sample], labels[sample], classes)[1] * len(labels) / len(sample)


def _differ(logits: Tensor, labels: Tensor, members: Tensor) -> bool:
    """Say whether the rows' risks, or their slopes, differ between the environments by more than chance."""
    risks = nn.functional.cross_entropy(logits, labels, reduction="none")[:, None]
    slopes = (logits.softmax(1) - nn.functional.one_hot(labels, logits.shape[1])) * logits
    values = torch.cat([risks, slopes.sum(1, keepdim=True), slopes], dim=1).numpy()
    with warnings.catch_warnings(action="ignore"):  # Of constant columns, which give NaN.
        chances = np.nan_to_num(f_classif(values, members.int().argmax(0).numpy())[1], nan=1.0)
    return bool(min(chances[:2].min(), chances[2:].min() * logits.shape[1]) < _SIGNIFICANCE)
