"""Fit a last layer under the IRM or V-REx penalty, on many rows at once so that the penalty has no batch noise."""

import warnings
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from sklearn.feature_selection import f_classif
from torch import Tensor, nn

from hf_divbias.data.rows import sample_indices
from hf_divbias.heads.control import MOST_VALIDATED, fit_control, rare_classes_first
from hf_divbias.heads.linear import MOST_RANK, Spectrum
from hf_divbias.objectives.irm import two_sided
from hf_divbias.training.layer_fit import LayerFit

_SIGNIFICANCE = 0.01  # For each of three tests of two layers.
_L2_DIVISORS = (1, 10, 100, 1000)
_PENALTY_PATH = [digit * 10.0**power for power in range(6) for digit in (1, 3)]
_PATH_TOLERANCE = 1e-4
_MIN_COMPONENTS_PER_CLASS = 4
_MIN_SKILL, _MIN_SHARE = 0.05, 0.5  # Of the unpenalised layer's lead over a constant, and of each class's predictions.


def fit_invariant(
    features: np.ndarray,
    labels: np.ndarray,
    environments: np.ndarray,
    plain: Mapping[str, Tensor],
    weight: float,
    form: str,
    balance_classes: bool = False,
) -> tuple[Mapping[str, Tensor], float]:
    """Return the layer under the penalty, and the penalty weight that it was fitted at.

    A constant classifier has no penalty, and wins where no useful invariant one is within reach. In that case weaker
    L2 regularisation is tried, and then a lower penalty weight. The result is `plain`, at the weight 0, if nothing
    else will do, or if the environments do not differ, so that only noise could be fitted.

    Args:
        features: (rows, features).
        labels: Class indices, (rows,).
        environments: Integers, (rows,).
        plain: The layer that plain training gave.
        weight: The penalty weight to aim for.
        form: One of `PENALTY_FORMS`.
        balance_classes: Weight the rows so that all classes count alike within each environment.
    """
    truth, averaging = torch.tensor(labels), _averaging(labels, environments, balance_classes)
    objective, found = partial(penalised_risk, truth, averaging, form), (plain, 0.0)
    constant_risk = torch.special.entr(truth.bincount(averaging.mean(0))).sum()
    plain_logits = two_sided(nn.functional.linear(torch.tensor(features), plain["weight"], plain.get("bias")))
    classes = plain_logits.shape[1]
    plain_counts = _prediction_counts(plain_logits).minimum(truth.bincount(minlength=classes))
    strength = _l2_strength(features, labels, classes)
    for divisor in _L2_DIVISORS:
        fit, best = LayerFit(features, plain, strength / divisor, anchored=False), None
        fit.minimise(partial(objective, 0.0), _PATH_TOLERANCE)
        logits = fit.logits()
        if divisor == 1 and not any(_environments_differ(one, truth, environments) for one in (logits, plain_logits)):
            break
        max_risk = constant_risk - _MIN_SKILL * (constant_risk - objective(0.0, logits))
        min_counts = _MIN_SHARE * _prediction_counts(logits).maximum(plain_counts) - 1
        for factor in [*(lower for lower in _PENALTY_PATH if lower < weight), weight]:
            fit.minimise(partial(objective, factor), _PATH_TOLERANCE)
            logits = fit.logits()
            useful = objective(0.0, logits) <= max_risk and (_prediction_counts(logits) >= min_counts).all()
            best = (fit.position, factor) if useful and factor > found[1] else best
        if best:
            fit.position, factor = best
            fit.minimise(partial(objective, factor))
            found = fit.weights(), factor
        if found[1] == weight:
            break
    return found


def fit_on_main_components(
    features: np.ndarray,
    labels: np.ndarray,
    environments: np.ndarray,
    plain: Mapping[str, Tensor],
    weight: float,
    form: str,
    balance_classes: bool = False,
) -> tuple[Mapping[str, Tensor], float]:
    """Like `fit_invariant`, on the plain layer's directions and the main components of a fine-tuned model's features.

    Each component differs between the environments by chance, by about 1 in units of χ². With more components than
    the χ² of the true difference, the layer could satisfy the penalty with that noise, and keep the shortcut.
    """
    rows, own = torch.tensor(features), plain["weight"]
    logits = two_sided(nn.functional.linear(rows, own, plain.get("bias")))
    chi_squared = _f_tests(logits, torch.tensor(labels), environments)[0].max() * (len(np.unique(environments)) - 1)
    count = max(int(chi_squared), _MIN_COMPONENTS_PER_CLASS * logits.shape[1])
    if count + len(own) >= features.shape[1]:
        return fit_invariant(features, labels, environments, plain, weight, form, balance_classes)
    main = Spectrum.of(rows[sample_indices(len(rows), MOST_RANK)] - rows.mean(0)).vectors[:, -count:]
    basis = torch.linalg.qr(torch.hstack([(own[1:] - own[0] if len(own) > 1 else own).T, main]))[0]
    start = {**plain, "weight": own @ basis}
    layer, reached = fit_invariant((rows @ basis).numpy(), labels, environments, start, weight, form, balance_classes)
    return ({**layer, "weight": layer["weight"] @ basis.T} if reached else plain), reached


def penalised_risk(labels: Tensor, averaging: Tensor, form: str, weight: float, logits: Tensor) -> Tensor:
    """Return the mean over environments of risk + `weight` × penalty, in the precision of the logits.

    Each row of `averaging`, (environments, rows), holds the weights of one environment's mean.
    """
    risks, slopes = (averaging @ values for values in _risks_and_slopes(logits, labels))
    if form == "variance":
        return risks.mean() + weight * risks.var(correction=0)
    slopes = slopes if form == "per_class" else slopes.sum(1)
    return risks.mean() + weight * slopes.square().sum() / len(risks)


def _risks_and_slopes(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's cross-entropy, (rows,), and its slope in a multiplier of each logit, (rows, classes)."""
    logs, targets = logits.log_softmax(1), nn.functional.one_hot(labels, logits.shape[1])
    return -(logs * targets).sum(1), (logs.exp() - targets) * logits


def _averaging(labels: np.ndarray, environments: np.ndarray, balance_classes: bool) -> Tensor:
    groups = environments * (labels.max() + 1) + labels * balance_classes
    weights = (np.unique(environments)[:, None] == environments) / np.bincount(groups)[groups]
    return torch.tensor(weights / weights.sum(1, keepdims=True))


def _prediction_counts(logits: Tensor) -> Tensor:
    return logits.argmax(1).bincount(minlength=logits.shape[1])


def _l2_strength(features: np.ndarray, labels: np.ndarray, classes: int) -> float:
    """Cross-validate an unpenalised logistic regression. With less L2, the layer satisfies IRM by memorising rows."""
    sample = rare_classes_first(labels)[:MOST_VALIDATED]
    return fit_control(features[sample], labels[sample], classes)[1] * len(labels) / len(sample)


def _environments_differ(logits: Tensor, labels: Tensor, environments: np.ndarray) -> bool:
    """Test whether the rows' risks, or their slopes, differ between the environments by more than chance."""
    p_values = _f_tests(logits, labels, environments)[1]
    return bool(min(p_values[:2].min(), p_values[2:].min() * logits.shape[1]) < _SIGNIFICANCE)


def _f_tests(logits: Tensor, labels: Tensor, environments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the F statistics and the p-values of the risk, the summed slope and each class's slope."""
    risks, slopes = _risks_and_slopes(logits, labels)
    values = torch.column_stack([risks, slopes.sum(1), slopes]).numpy()
    with warnings.catch_warnings(action="ignore"):  # Constant columns give NaN.
        statistics, p_values = f_classif(values, environments)
    return np.nan_to_num(statistics, posinf=1e9), np.nan_to_num(p_values, nan=1.0)
