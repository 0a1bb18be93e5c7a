"""Another classifier as a candidate head."""

import numpy as np

from hf_divbias.features.affine import Scaling, centred, solve_ridge
from hf_divbias.heads.kind import Candidate
from hf_divbias.heads.pool import HeadKind

_RIDGE = 3e-4


class Imitation(HeadKind):
    """In a teacher's pool, it stands for the user's own classifier."""

    description, prior = "fitted to the answers of the classifier that you gave", 2.5


def imitation(features: np.ndarray, logits: np.ndarray) -> Candidate:
    """Regress a classifier's logits, (rows, classes), on other features of the same rows, (rows, features)."""
    scaling, logits = Scaling.of(features), centred(logits)
    weight = solve_ridge(scaling(features), _RIDGE) @ (logits - logits.mean(0))
    return Candidate(scaling.head(weight, logits.mean(0)).layers(), {})
