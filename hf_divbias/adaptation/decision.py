"""From calibrated logits to the answers that are best under a metric."""

import numpy as np
from scipy import sparse
from scipy.special import softmax

from hf_divbias.adaptation.hypotheses import Posterior
from hf_divbias.features.affine import Affine, label_log_probabilities

_TEMPERATURE_DEVIATION = 0.4  # The prior deviation of the log temperature.
# The bias for each unit by which a class's expected recall falls short. Equalising the recalls in full trusted them too
# much, and lost 10 points of the worst class.
_RECALL_BIAS, _RECALL_STEPS = 3.0, 30


def final_head(fitted: Posterior, bias: np.ndarray) -> Affine:
    """Return the head to export, with the metric's bias, at a temperature that fits the leave-one-out logits."""
    logs = np.linspace(-1.5, 0.5, 21)
    fits = np.array([label_log_probabilities(np.exp(log) * fitted.held_out, fitted.labels).sum() for log in logs])
    factor = np.exp(softmax(fits - (logs / _TEMPERATURE_DEVIATION) ** 2 / 2) @ logs) if len(fitted.labels) else 1.0
    return fitted.head.plus(bias).times(float(factor))


def metric_bias(fitted: Posterior, metric: str, groups: np.ndarray | None = None) -> np.ndarray:
    """Return what to add to the logits, (classes,), so that the top class is the best answer under this metric.

    For `worst_group`, `groups` may hold a code for each row of the target sample. A group is a class within one code.
    """
    uniform = fitted.to_uniform
    if metric in ("accuracy", "balanced_accuracy"):
        return uniform * (metric == "balanced_accuracy")
    if not len(fitted.labels):  # The recalls that the head expects would then lift classes that may be absent.
        return uniform
    probabilities = softmax(fitted.logits, 1)
    if metric == "macro_f1":
        tried = [share * uniform for share in np.linspace(0, 1, 11)]
        return max(
            tried, key=lambda b: score(expected_confusion(probabilities, fitted.logits + b), metric, fitted.present)
        )
    members = np.ones((1, len(probabilities))) if groups is None else 1.0 * (np.unique(groups)[:, None] == groups)
    bias, sizes = uniform, members @ probabilities
    for step in range(_RECALL_STEPS):
        answers = (fitted.logits + bias).argmax(1)[:, None] == np.arange(len(bias))
        recalls = ((members @ (probabilities * answers) + 1) / (sizes + 1)).min(0)
        shortfalls = (recalls[fitted.present].mean() - recalls) * fitted.present
        bias = bias + (uniform + _RECALL_BIAS * shortfalls - bias) / (step + 2)
    return bias


def expected_confusion(probabilities: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Return the counts, (true classes, predicted classes), if labels follow `probabilities` and answers `logits`."""
    rows = len(logits)
    answers = np.ones(rows, probabilities.dtype), logits.argmax(1), np.arange(rows + 1)
    return probabilities.T @ sparse.csr_array(answers, shape=logits.shape)


def score(confusion: np.ndarray, metric: str, present: np.ndarray | None = None) -> float:
    """Return a metric of a confusion matrix, (true classes, predicted classes). The groups are the classes.

    Only the rows of the classes that are `present`, a mask (classes,), count.
    """
    own = confusion if present is None else confusion * present[:, None]
    return score_counts(own.diagonal(), own.sum(1), own.sum(0), metric)


def score_answers(answers: np.ndarray, labels: np.ndarray, metric: str) -> float:
    """Return a metric of some answers, (rows,), given their labels."""
    size = max(answers.max(), labels.max()) + 1
    right, true, predicted = (np.bincount(own, minlength=size) for own in (labels[answers == labels], labels, answers))
    return score_counts(right, true, predicted, metric)


def score_counts(right: np.ndarray, true: np.ndarray, predicted: np.ndarray, metric: str) -> float:
    """Return a metric from each class's numbers of right answers, rows and answers. Absent classes are left out."""
    right, true, predicted = (counts[true > 0] for counts in (right, true, predicted))
    if metric == "accuracy":
        return float(right.sum() / true.sum())
    if metric == "macro_f1":
        return float((2 * right / (true + predicted)).mean())
    return float((right / true).min() if metric == "worst_group" else (right / true).mean())
