"""Signs that the labels are wrong."""

import numpy as np
from scipy import sparse

from hf_divbias.adaptation.estimate import LabelProblem, Rival
from hf_divbias.adaptation.hypotheses import Posterior
from hf_divbias.features.affine import centred, label_log_probabilities

_LEAST_ALIKE, _MOST_AGREED = 8, 0.7  # Labels of one class, and that class's share in the control's answers.
_LEAST_SWAPPED, _LEAST_PAIRED, _MOST_UNSWAPPED = 3, 10, 0.15  # Rows each way, rows in all, and a share of those.
_LEAST_NOISY = 128  # Labels. With fewer, a weak signal may not have shown yet.
_WEAK, _STRONG = 1.0, 3.0  # Log-likelihood ratios.


def label_problem(fitted: Posterior, control: Rival, shifted: bool) -> LabelProblem | None:
    """Compare the labels with the control's answers and with the leave-one-out logits."""
    labels, classes = fitted.labels, control.sample.shape[1]
    if len(labels) < _LEAST_ALIKE:
        return None
    if not np.ptp(labels):
        return LabelProblem.ONE_CLASS if np.mean(control.sample.argmax(1) == labels[0]) < _MOST_AGREED else None
    counts = sparse.csr_array((np.ones(len(labels)), (labels, control.labelled.argmax(1))), shape=(classes, classes))
    for one, other in zip(*(counts.minimum(counts.T) >= _LEAST_SWAPPED).nonzero(), strict=True):
        kept = counts[one, one] + counts[other, other]
        total = kept + counts[one, other] + counts[other, one]
        if total >= _LEAST_PAIRED and kept <= _MOST_UNSWAPPED * total:
            return LabelProblem.SWAPPED
    guessed = np.log(np.bincount(labels)[labels] / len(labels)).sum()
    refuted = not shifted and guessed - label_log_probabilities(control.labelled / 2, labels).sum() > _STRONG
    evidence = max(_evidence(own, labels) for own in (fitted.held_out, control.labelled))
    lacking = evidence < _STRONG if refuted else evidence < _WEAK and len(labels) >= _LEAST_NOISY
    return LabelProblem.NO_SIGNAL if lacking else None


def _evidence(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return how far the best multiple of the logits lifts the labels' log-likelihood over their class shares'."""
    varying = centred(logits - logits.mean(0))
    shares = np.log(np.bincount(labels, minlength=logits.shape[1]) + 0.5)
    factors = np.array([0, 0.1, 0.25, 0.5, 1, 2])[:, None, None] / (varying.std() or 1)
    fits = label_log_probabilities(shares + factors * varying, labels).sum(1)
    return float(fits.max() - fits[0])
