"""Fits of one layer to many rows: under the penalty, on a first layer's errors, and by twins."""

import numpy as np
import pytest
import torch

from hf_divbias.heads.control import fit_control, fit_logistic
from hf_divbias.training.afr_solver import error_weights, even_focus
from hf_divbias.training.irm_solver import fit_invariant
from hf_divbias.training.layer_fit import LayerFit
from hf_divbias.training.xrm import Twins

LIKE = {"weight": torch.zeros(2, 4), "bias": torch.zeros(2)}


def rows(strengths, seed, signal=1.0, count=4000):
    """Return features of a true signal, a loud cue and noise, the labels, the environments, and where the cue fails."""
    rng, environments = np.random.default_rng(seed), np.arange(count) % len(strengths)
    labels, fails = rng.integers(2, size=count), rng.random(count) > np.take(strengths, environments)
    features = rng.normal(size=(count, 4))
    features[:, 0] += signal * (2 * labels - 1)
    features[:, 1] = 3 * (2 * (labels ^ fails) - 1)
    return features.astype(np.float32) + 5, labels, environments, fails


def answers(layer, features):
    return (torch.tensor(features) @ layer["weight"].T + layer["bias"]).argmax(1).numpy()


def test_with_a_plain_loss_it_is_logistic_regression():
    features, labels, *_ = rows([0.8], 0, count=300)
    fit, truth = LayerFit(features, LIKE, 2.0, anchored=False), torch.tensor(labels)
    fit.minimise(lambda logits: torch.nn.functional.cross_entropy(logits, truth))
    ((weight, _),) = fit_logistic(features, labels, 2, 2.0).layers()
    torch.testing.assert_close(fit.weights()["weight"], weight, atol=2e-3, rtol=0)


@pytest.mark.parametrize("form", ["per_class", "scalar", "variance"])
@pytest.mark.parametrize("seed", range(2))
def test_the_penalty_drops_a_cue_whose_strength_differs(form, seed):
    train, (features, labels, *_) = rows([0.7, 0.95], seed)[:3], rows([0.0], 9)
    plain, (layer, reached) = fit_invariant(*train, LIKE, 1e-6, form)[0], fit_invariant(*train, LIKE, 1000, form)
    assert reached == 1000
    assert np.mean(answers(plain, features) == labels) < 0.65
    assert np.mean(answers(layer, features) == labels) > 0.76  # The true signal alone gives 0.84.


def test_a_rare_class_keeps_half_of_the_plain_layers_answers():
    features, labels, environments, _ = rows([0.7, 0.95], 0)
    kept = (labels == 0) | (np.arange(len(labels)) < 200)
    features, labels, environments = features[kept], labels[kept], environments[kept]
    plain = dict(zip(LIKE, fit_control(features, labels, 2)[0].layers()[0], strict=True))
    layer, _ = fit_invariant(features, labels, environments, plain, 1000, "per_class")
    assert answers(layer, features).sum() >= labels.sum() / 2 - 1


def test_environments_that_do_not_differ_leave_the_layer_as_it_is():
    assert fit_invariant(*rows([0.8, 0.8], 0)[:3], LIKE, 1000, "per_class") == (LIKE, 0)


def test_the_weight_is_held_back_where_only_a_constant_is_invariant():
    features, labels, environments, _ = rows([0.7, 0.95], 0, signal=0)
    layer, reached = fit_invariant(features, labels, environments, LIKE, 1e5, "per_class")
    assert 0 < reached < 1000
    assert np.mean(answers(layer, features) == labels) > 0.6


@pytest.mark.parametrize("seed", range(3))
def test_the_twins_err_where_the_loud_cue_fails(seed):
    features, labels, _, fails = rows([0.95], seed, count=600)
    assert np.mean(Twins.fit(features, labels, 2, seed).err(features, labels) == fails) > 0.99


def test_hand_computed_weights_of_errors():
    logits, labels = torch.tensor([[3.0, 1], [1, 3], [1, 1]]).log(), torch.tensor([0, 0, 1])
    expected = torch.tensor([1 / (1 + np.e**2), 1 / (1 + np.e**-2), 1]).float()
    torch.testing.assert_close(error_weights(logits, labels, 4), expected / expected.sum())
    logits = torch.tensor([[3.0, 1]] * 4 + [[1, 3]]).log()  # The error has half of the weight at exp(focus / 2) = 4.
    assert even_focus(logits, torch.zeros(5, dtype=torch.long)) == 2.8
    assert even_focus(logits[:4], torch.zeros(4, dtype=torch.long)) == 0
