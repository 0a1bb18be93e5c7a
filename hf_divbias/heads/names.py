"""A head from the names of the classes alone (zero-shot classification)."""

import numpy as np

from hf_divbias.features.affine import TINY, Affine, Scaling, centred

_SPREAD = 3.0  # The deviation of the logits from row to row. Results were flat from 1.5 to 5.


def name_head(names: np.ndarray, target: np.ndarray) -> Affine:
    """Score each class by a row's similarity to its name, both measured from the mean of their own kind.

    Each class's scores are standardised on the target, or a name that is near to everything would take most rows.

    Args:
        names: The features of the classes' names, (classes, features).
        target: Those of unlabelled rows, (rows, features).
    """
    scaling, directions = Scaling.of(target), names - names.mean(0)
    directions /= (scaling(target) @ directions.T).std(0)[:, None] + TINY
    head = scaling.head(centred(directions.T), np.zeros(len(names)))
    return head.times(_SPREAD / (head(target).std() + TINY))
