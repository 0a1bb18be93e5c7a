"""Heads that are independent of one another on unlabelled target rows.

The class means are split into parts that vary independently there: two for one shortcut, three for two, four for three.
Each part gives a linear discriminant that is blind to the others. The rows cannot say which part is the true signal:
selection does. One more head takes the means whole, and only follows the target's offset from the training rows.
"""

import logging
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from hf_divbias.data.rows import sample_indices
from hf_divbias.features.repeats import Repeats
from hf_divbias.heads.kind import Candidate, FitData, Provenance
from hf_divbias.heads.linear import Moments, Spectrum
from hf_divbias.heads.pool import HeadKind, Pool
from hf_divbias.heads.split import MANY_CLASSES, Parts, splits
from hf_divbias.models.multi_head import CONTROL

logger = logging.getLogger(__name__)

# The split costs rows × (parts × classes)².
MOST_CLASSES, MOST_ROWS = 1000, 4000
_MOST_PARTS = 4

# The share of the within-class covariance that is replaced by a multiple of the identity: for the split, and for the
# head of a part that is known exactly or is all noise.
SHRINKAGE, _HEAD_SHRINKAGES = 0.4, (0.3, 0.9)
# With no shortcut the gain is up to about twice that of chance, since classes have structure of their own. That part
# does not shrink with more rows, so rows count only up to a number.
_CLEAR_GAIN, _TRUSTED_ROWS = 3.0, 700
_APART = 40.0  # The factor on these heads' prior if the gain is clear. Otherwise they mostly win by chance.


class Target(HeadKind):
    """One for each part of each split."""

    description = "fitted with the unlabelled target rows, to one of {parts} independent parts of the training signal"
    prior, switch = 0.3, "target_heads"

    def fit(self, pool: Pool, data: FitData) -> dict[str, Candidate]:
        if data.target is None:
            return {}
        if data.train.classes > MOST_CLASSES:
            logger.warning(f"The target rows give no heads: that is limited to {MOST_CLASSES:,} classes.")
            return {}
        rows = data.target[sample_indices(len(data.target), MOST_ROWS)]
        rows = rows[Repeats.of(data.train.features, data.train.labels, rows).distinct(rows)]
        return target_heads(data.train.moments, rows, torch.tensor(pool.answers_of(CONTROL, rows)))

    def describe(self, provenance: Provenance) -> str:
        if provenance.details["parts"] == 1:
            return "fitted on the training rows, and shifted to where the unlabelled target rows lie"
        return super().describe(provenance)

    def prior_of(self, provenance: Provenance) -> float:
        return self.prior * (_APART if provenance.details["apart"] else 1)


def target_heads(train: Moments, target: np.ndarray, control: Tensor) -> dict[str, Candidate]:
    """Return up to ten heads, given the target's features and the class that the control gives each of those rows."""
    spectrum, shares, classes = Spectrum.of(train.residuals), train.shares.clamp_min(1e-9), len(train.means)
    whole, rows = (spectrum.shrunk(values, SHRINKAGE) for values in (train.means, train.scaled(target)))
    noise = spectrum.shrunk(train.residuals, SHRINKAGE).square().sum(1).mean() * (classes - 1) / len(rows)
    found: dict[str, Candidate] = {}
    most = _MOST_PARTS if classes <= MANY_CLASSES else 2
    every = list(islice(splits(whole, shares, rows, control), most))
    for parts in every:
        details = {"parts": len(parts.means), "apart": parts is not every[0] and _apart(every, rows)}
        centred = parts.means - (shares @ parts.means)[:, None]
        for index, size in enumerate(centred.square().sum(2) @ shares):
            shrinkage = float(np.interp(noise / size.clamp_min(1e-12), (0, 1), _HEAD_SHRINKAGES))
            means, offset = (
                spectrum.shrunk(spectrum.shrunk(v, SHRINKAGE, 0.5), shrinkage) for v in (centred, parts.offset)
            )
            others = means[torch.arange(len(means)) != index].flatten(0, 1)
            weight, bias = blind_discriminant(means[index], others, offset, shares)
            head = train.head(spectrum.shrunk(weight, shrinkage), bias)
            found[f"target-{len(found) + 1}"] = Candidate(head, details)
    return found


def _apart(found: list[Parts], rows: Tensor) -> bool:
    """Say whether two parts fit the rows better than one by far more than their further parameters explain."""
    by_chance = rows.var(0, correction=0).sum() * (found[0].means.shape[1] - 1) / min(len(rows), _TRUSTED_ROWS) / 2
    return bool(found[1].fit - found[0].fit > _CLEAR_GAIN * by_chance > 0)


def blind_discriminant(means: Tensor, others: Tensor, offset: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Return the best linear classifier for classes at `means` + `offset` under white noise that ignores `others`."""
    _, sizes, directions = torch.linalg.svd(others, full_matrices=False)
    directions = directions[sizes > 1e-3 * sizes[:1]]
    weight = means - means @ directions.T @ directions
    return weight, shares.log() - (weight * (means / 2 + offset)).sum(1)
