"""Signs that the labels are wrong."""

import numpy as np
from scipy import sparse

from hf_divbias.adaptation.estimate import LabelProblem, Rival
from hf_divbias.adaptation.hypotheses import Posterior
from hf_divbias.features.affine import centred, label_log_probabilities

_LEAST_ALIKE, _MOST_AGREED = 8, 0.7  # Labels of one class, and that class's share in the control's answers.
_LEAST_SWAPPED, _LEAST_PAIRED, _MOST_UNSWAPPED = 3, 10, 0.15  # Rows each way, rows in all, and a share of those.
_LEAST_NOISY = {False: 32, True: 64}  # Labels, by whether there is a shift. Under one, a signal takes more to find.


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
    if len(labels) >= _LEAST_NOISY[shifted] and not any(
        _tells(own, labels) for own in (fitted.held_out, control.labelled)
    ):
        return LabelProblem.NO_SIGNAL
    return None


def _tells(logits: np.ndarray, labels: np.ndarray) -> bool:
    """Say whether some multiple of the logits makes the labels likelier than their class shares alone do."""
    varying = centred(logits - logits.mean(0))
    shares = np.log(np.bincount(labels, minlength=logits.shape[1]) + 0.5)
    factors = np.array([0, 0.25, 0.5, 1, 2])[:, None, None] / (varying.std() or 1)
    return bool(label_log_probabilities(shares + factors * varying, labels).sum(1).argmax())
