"""Heads that are fitted with the selection labels.

They are ridge regressions on one-hot labels, since those have an exact leave-one-out form: each row is then judged by
a head that did not see it, at no further cost.
"""

import numpy as np
import torch
from torch import nn

from hf_divbias.heads.kind import Candidate, FitData, HeadKind
from hf_divbias.heads.linear import Moments, Spectrum
from hf_divbias.heads.pool import Pool
from hf_divbias.metrics.calibration import best_scale

RIDGE = 0.25


class LabelsAlone(HeadKind):
    """`worths` says how many selection rows the whole training set counts as in each head. With none, it is DFR."""

    description, uses_labels = "fitted on the selection rows alone (DFR)", True
    worths = {"dfr": 0}

    def fit(self, pool: Pool, data: FitData) -> dict[str, Candidate]:
        assert data.selection is not None
        return label_heads(data.train.moments, data.selection.features, data.selection.labels, self.worths)


class Blend(LabelsAlone):
    """The training rows count too."""

    description = "fitted on the selection rows and on the training set, which counts as {training_worth} of them"
    family, worths = "labels", {"blend-1": 5, "blend-2": 30, "blend-3": 150}


def label_heads(
    train: Moments, features: np.ndarray, labels: np.ndarray, worths: dict[str, int]
) -> dict[str, Candidate]:
    """Return a head for each worth of the training rows, given the selection rows."""
    classes, truth = len(train.means), torch.tensor(labels)
    spectrum, rows = Spectrum.of(_with_one(train.rows)), _with_one(train.space(features))
    wanted = nn.functional.one_hot(truth, classes) - 1 / classes
    products = train.shares[:, None] * _with_one(train.means)
    products = products - products.mean(0)  # The training rows' mean of (centred one-hot label) × row.
    found = {}
    for name, worth in worths.items():
        prior, white = spectrum.whiten(worth * products, worth, RIDGE), spectrum.whiten(rows, worth, RIDGE)
        left, sizes, right = torch.linalg.svd(white, full_matrices=False)
        weight = prior + ((wanted - white @ prior.T).T @ left * (sizes / (1 + sizes**2))) @ right
        leverage = left.square() @ (sizes**2 / (1 + sizes**2))
        held_out = wanted - (wanted - white @ weight.T) / (1 - leverage).clamp_min(1e-6)[:, None]
        scale = best_scale(held_out, labels)
        weight = scale * spectrum.whiten(weight, worth, RIDGE)
        details = {"training_worth": worth} if worth else {}
        accuracy = {"held_out_accuracy": float((held_out.argmax(1) == truth).double().mean())}
        found[name] = Candidate(train.space.head(weight[:, :-1], weight[:, -1]), details | accuracy, scale * held_out)
    return found


def _with_one(rows: torch.Tensor) -> torch.Tensor:
    return nn.functional.pad(rows, (0, 1), value=1.0)
