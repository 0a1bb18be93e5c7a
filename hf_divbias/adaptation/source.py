"""The source: rows like the training ones, on which a repair should not forget what the control knew."""

import numpy as np
from scipy.special import log_softmax, softmax

from hf_divbias.adaptation.decision import expected_confusion, score, score_answers
from hf_divbias.adaptation.estimate import SourceScores
from hf_divbias.adaptation.hypotheses import Posterior
from hf_divbias.features.affine import TINY, Affine, Scaling, centred, minimise, weighted_sum
from hf_divbias.heads.control import ranks_in_class, rare_classes_first

_HELD_OUT = 5  # One training row in so many of each class is never replayed, and shows what is forgotten.
_MOST_ROWS = 1000  # Of each of the two parts.
_LEAST_TARGET_ROWS = 40  # With fewer, nothing shows whether a change is harmless on the target.
_SOURCE_WEIGHT, _RIDGE = 4.0, 1e-3
_ITERATIONS, _WORK = (40, 400), 2**23  # A large problem is solved only roughly, which does as well.
_MOST_COST = 0.012  # On the target, by the head's own probabilities. These favour it: the true cost is far lower.
_BIAS_UNIT = 0.2  # Gives the bias about the curvature of a weight.
_STEPS = (1.0, 0.8, 0.6, 0.45, 0.3, 0.15)


def split_source(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the training rows to replay, and of those to hold out. Both cycle through the classes."""
    order = rare_classes_first(labels)
    held = ranks_in_class(labels[order]) % _HELD_OUT == _HELD_OUT - 1
    return order[~held][:_MOST_ROWS], order[held][:_MOST_ROWS]


def keep_source(
    head: Affine, control: Affine, source: np.ndarray, target: np.ndarray, fitted: Posterior, metric: str
) -> Affine:
    """Move a head towards the control's answers on the source, in directions that hardly matter on the target.

    The change is fitted on each half of the target rows, and scaled down until it costs next to nothing on the other.
    `source` and `target` hold features, (rows, features), the latter those of the sample in `fitted`.
    """
    if len(target) < _LEAST_TARGET_ROWS:
        return head
    halves, logits = [np.arange(len(target)) % 2 == half for half in (0, 1)], head(target)
    wanted, moves = softmax(control(source), 1), np.empty_like(logits)
    changes = [_change(head(source), wanted, source, target[half]) for half in halves]
    for change, half in zip(changes, halves, strict=True):
        moves[~half] = change(target[~half])

    def expected(step: float) -> float:
        return score(expected_confusion(softmax(fitted.logits, 1), logits + step * moves), metric, fitted.present)

    least = expected(0) - _MOST_COST
    step = next((step for step in _STEPS if expected(step) >= least), 0.0)
    return weighted_sum([head, *changes], [1, step / 2, step / 2])


def source_scores(
    control: np.ndarray, model: np.ndarray, labels: np.ndarray, metric: str, unseen_by_control: bool = True
) -> SourceScores:
    """Score two classifiers' answers, (rows,), on rows like the training ones."""
    before, after = (score_answers(answers, labels, metric) for answers in (control, model))
    return SourceScores(len(labels), before, after, unseen_by_control)


def without_memory(model: np.ndarray, control: np.ndarray, refitted: np.ndarray) -> np.ndarray:
    """Return the logits that a model built on the control would have on training rows, had it not seen them.

    All are (rows, classes). `refitted` comes from a control that was fitted without these rows, at any scale.
    """
    model, control, refitted = (centred(logits) for logits in (model, control, refitted))
    spread = control - control.mean(0)
    share = np.clip((model * spread).sum() / (np.square(spread).sum() + TINY), 0, 1)
    return model + share * (refitted * spread.std() / ((refitted - refitted.mean(0)).std() + TINY) - control)


def _change(logits: np.ndarray, wanted: np.ndarray, source: np.ndarray, target: np.ndarray) -> Affine:
    """Minimise the cross-entropy on the source rows plus half the mean squared change of the target rows' logits."""
    scaling = Scaling(target.mean(0), Scaling.of(source).length)
    old, new = (np.pad(scaling(rows), ((0, 0), (0, 1)), constant_values=_BIAS_UNIT) for rows in (source, target))
    weights = 1 / np.bincount(answers := wanted.argmax(1))[answers]
    weights, shape = (_SOURCE_WEIGHT * weights / weights.sum())[:, None], (old.shape[1], logits.shape[1])
    old, new = old.astype(float), new.astype(float)  # In float32, rounding would decide where the search ends.

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        fit = flat.reshape(shape)
        logs, moved = log_softmax(logits + old @ fit, 1), new @ fit
        value = np.square(moved).sum() / len(new) / 2 + _RIDGE * flat @ flat / 2 - (weights * wanted * logs).sum()
        slope = new.T @ moved / len(new) + _RIDGE * fit + old.T @ (weights * (np.exp(logs) - wanted))
        return float(value), slope.ravel()

    iterations = int(np.clip(_WORK // (old.size * shape[1]), *_ITERATIONS))
    fit = minimise(loss, np.zeros(shape).ravel(), iterations, tolerance=1e-12)[0].reshape(shape)
    return scaling.head(fit[:-1], _BIAS_UNIT * fit[-1])
