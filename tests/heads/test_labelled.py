import numpy as np
import pytest
import torch

from hf_divbias.heads.labelled import RIDGE, Blend, LabelsAlone, label_heads
from hf_divbias.heads.linear import Moments
from hf_divbias.models.bank import apply_head

WORTHS = LabelsAlone.worths | Blend.worths


def literal_ridge(train, train_labels, rows, labels, worth):
    """Solve the normal equations, with each training row weighted by worth / their number."""
    inputs = np.pad(np.concatenate([train, rows]), ((0, 0), (0, 1)), constant_values=1).astype(float)
    wanted = np.eye(3)[np.concatenate([train_labels, labels])] - 1 / 3
    weighted = inputs.T * np.repeat([worth / len(train), 1], [len(train), len(rows)])
    solved = np.linalg.solve(weighted @ inputs + RIDGE * np.eye(inputs.shape[1]), weighted @ wanted)
    return lambda new: new @ solved[:-1] + solved[-1]


@pytest.mark.parametrize("width", [4, 90])
def test_heads_and_their_held_out_logits_are_those_of_literal_fits(width):
    rng = np.random.default_rng(width)
    labels = rng.choice(3, 62, p=[0.5, 0.3, 0.2])
    features = (5 + rng.normal(size=(62, width)) + np.eye(3, width)[labels]).astype(np.float32)
    train = Moments.of(features[:50], labels[:50], 3)
    scaled, own = train.space(features).numpy(), np.arange(50, 62)
    for name, found in label_heads(train, features[own], labels[own], WORTHS).items():

        def fit(places, worth=WORTHS[name]):
            return literal_ridge(scaled[:50], labels[:50], scaled[places], labels[places], worth)

        logits, wanted = apply_head(found.head, torch.tensor(features), 0).numpy(), fit(own)(scaled)
        scale = np.linalg.norm(logits) / np.linalg.norm(wanted)
        np.testing.assert_allclose(logits / scale, wanted, atol=1e-4)
        held_out = [fit(own[own != place])(scaled[place]) for place in own]
        np.testing.assert_allclose(found.held_out / scale, held_out, atol=1e-4)
