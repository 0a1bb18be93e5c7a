"""Fits of one layer to many rows: under the penalty, on a first layer's errors, and by twins."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from hf_divbias.objectives import irm_penalty
from hf_divbias.training.afr import default_focus, error_weights, fit_reweighted
from hf_divbias.training.clusters import Clusters
from hf_divbias.training.inferred import find_cue, find_problem
from hf_divbias.training.irm_solver import fit_invariant, fit_on_main_components, penalised_risk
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


def logistic(features, labels, **settings):
    fit = LogisticRegression(tol=1e-9, **settings).fit(features.astype(float), labels)
    signs = torch.tensor([-0.5, 0.5])
    return {"weight": signs[:, None] * torch.tensor(fit.coef_).float(), "bias": signs * fit.intercept_.item()}


def uneven(sizes, seed, cue):
    """Return features, labels and where the cue fails. `sizes` count where it holds and fails, class by class."""
    rng = np.random.default_rng(seed)
    labels, fails = np.divmod(rng.permutation(np.repeat(np.arange(4), sizes)), 2)
    features = rng.normal(size=(len(labels), 12))
    features[:, 0] += 2 * labels - 1
    features[:, 1] += cue * (2 * (labels ^ fails) - 1)
    return features.astype(np.float32), labels, fails


def worst_group(layer, features, labels, fails):
    groups = 2 * labels + fails
    return (np.bincount(groups, answers(layer, features) == labels) / np.bincount(groups)).min()


def test_with_a_plain_loss_it_is_logistic_regression():
    features, labels, *_ = rows([0.8], 0, count=300)
    fit = LayerFit(features, LIKE, 2.0, anchored=False)
    fit.minimise(lambda logits: torch.nn.functional.cross_entropy(logits, torch.tensor(labels)))
    expected = logistic(features, labels, C=1 / features.var(0).sum())
    torch.testing.assert_close(fit.weights(), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("form", ["per_class", "scalar", "variance"])
def test_the_solver_minimises_the_public_penalty(form):
    logits = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
    labels, environments = torch.arange(12) % 3, torch.arange(12) % 2
    averaging = torch.stack([1 - environments, environments]) / 6
    expected = torch.nn.functional.cross_entropy(logits, labels) + 7 * irm_penalty(logits, labels, environments, form)
    torch.testing.assert_close(penalised_risk(labels, averaging, form, 7, logits), expected)


@pytest.mark.parametrize("form", ["per_class", "variance"])
def test_rounding_in_the_features_does_not_move_the_layer_at_the_default_weight(form):
    features, *rest = rows([0.7, 0.95], 0, count=600)
    rounded = np.nextafter(features, np.random.default_rng(0).choice([-99, 99], features.shape).astype(np.float32))
    (one, reached), (other, _) = (fit_invariant(own, *rest[:2], LIKE, 10_000, form) for own in (features, rounded))
    assert reached == 10_000
    torch.testing.assert_close(one, other, atol=1e-5, rtol=0)


@pytest.mark.parametrize("form", ["per_class", "scalar", "variance"])
@pytest.mark.parametrize("seed", range(2))
def test_the_penalty_drops_a_cue_whose_strength_differs(form, seed):
    train, (features, labels, *_) = rows([0.7, 0.95], seed)[:3], rows([0.0], 9)
    plain, (layer, reached) = fit_invariant(*train, LIKE, 1e-6, form)[0], fit_invariant(*train, LIKE, 1000, form)
    assert reached == 1000
    assert np.mean(answers(plain, features) == labels) < 0.65
    assert np.mean(answers(layer, features) == labels) > 0.76  # The true signal alone gives 0.84.


def test_on_few_rows_the_penalty_is_met_by_noise_unless_the_layer_reads_only_the_main_components():
    def widened(features):
        return np.hstack([features, np.random.default_rng(len(features)).normal(0, 0.8, (len(features), 200))])

    (features, *train), (test, labels, *_) = rows([0.7, 0.9], 0, count=600)[:3], rows([0.0], 9)
    features, test = (widened(own).astype(np.float32) for own in (features, test))
    plain = logistic(*rows([0.8], 5)[:2])
    plain["weight"] = torch.nn.functional.pad(plain["weight"], (0, 200))
    on_all, on_main = (
        np.mean(answers(fit(features, *train, plain, 1000, "per_class")[0], test) == labels)
        for fit in (fit_invariant, fit_on_main_components)
    )
    assert on_main > on_all + 0.1
    assert fit_on_main_components(features, train[0], np.arange(600) // 300, plain, 1000, "per_class") == (plain, 0)


def test_a_rare_class_keeps_half_of_the_plain_layers_answers():
    features, labels, environments, _ = rows([0.7, 0.95], 0)
    kept = (labels == 0) | (np.arange(len(labels)) < 200)
    features, labels, environments = features[kept], labels[kept], environments[kept]
    plain = logistic(features, labels, class_weight="balanced")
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
    assert np.mean(Twins.fit(features, labels, 2, seed).errors(features, labels) == fails) > 0.99


@pytest.mark.parametrize("seed", range(2))
def test_with_a_rare_class_the_twins_find_the_cue_and_irm_lifts_the_worst_group(seed):
    (features, labels, fails), test = uneven([1610, 90, 280, 20], seed, cue=2.5), uneven([500] * 4, 9, cue=2.5)
    failed, plain = Twins.fit(features, labels, 2, seed).errors(features, labels), logistic(features, labels)
    assert np.mean(failed == fails) > 0.98
    assert find_problem(features, labels, failed, ["common", "rare"]) is None
    layer, _ = fit_invariant(features, labels, failed.astype(int), plain, 10_000, "per_class", balance_classes=True)
    assert worst_group(layer, *test) > worst_group(plain, *test) + 0.4


def test_an_environment_of_almost_one_class_does_not_stand_for_that_class():
    (features, labels, fails), test = uneven([880, 820, 280, 20], 0, cue=2.5), uneven([500] * 4, 9, cue=2.5)
    plain = logistic(features, labels)
    layer, _ = fit_invariant(features, labels, fails, plain, 10_000, "per_class", balance_classes=True)
    assert worst_group(layer, *test) > worst_group(plain, *test) + 0.3


@pytest.mark.parametrize("sizes", [[880, 820, 280, 20], [950, 50, 950, 50]], ids=["uneven", "even"])
def test_rows_that_are_merely_hard_make_no_environment(sizes):
    features, labels, _ = uneven(sizes, 0, cue=0)
    failed = Twins.fit(features, labels, 2, 0).errors(features, labels)
    assert "hard or mislabelled" in find_problem(features, labels, failed, ["a", "b"])


def styled(sizes, seed, cue=6.0):
    """Return features with a strong signal and a louder style, labels and styles. `sizes` is (classes, styles)."""
    rng, classes = np.random.default_rng(seed), len(sizes)
    labels, styles = np.divmod(rng.permutation(np.repeat(np.arange(classes**2), np.ravel(sizes))), classes)
    features = rng.normal(size=(len(labels), 40))
    features[:, :classes] += 4 * np.eye(classes)[labels]
    features[:, classes : 2 * classes] += 1.5 * cue * np.eye(classes)[styles]
    features[:, classes : 2 * classes] += 1.3 * rng.normal(size=(len(labels), classes))
    return features.astype(np.float32) + 5, labels, styles


@pytest.mark.parametrize("sizes", [[[600, 35], [10, 100]], [[400, 12, 12], [6, 150, 6], [5, 5, 80]]], ids=len)
def test_clusters_find_a_style_that_the_twins_blur_with_the_signal(sizes):
    (features, labels, styles), (new, truth, new_styles) = styled(sizes, 0), styled(sizes, 1)
    cue, twins = find_cue(features, labels, [*"abc"][: len(sizes)], 0), Twins.fit(features, labels, len(sizes), 0)
    assert isinstance(cue, Clusters)
    assert np.sum(cue.errors(features, labels) != (styles != labels)) <= 2
    assert np.sum(cue.errors(new, truth) != (new_styles != truth)) <= 2
    assert np.sum(twins.errors(features, labels) != (styles != labels)) > 10


@pytest.mark.parametrize(
    ("sizes", "cue"),
    [([[300, 300], [60, 60]], 6), ([[600, 35], [10, 100]], 0), ([[600, 35], [0, 100]], 6), ([[600, 35], [0, 0]], 6)],
    ids=["unrelated to the class", "no style", "never fails in one class", "one class"],
)
def test_clusters_that_are_no_shortcut_are_not_taken(sizes, cue):
    features, labels, _ = styled(sizes, 0, cue)
    assert Clusters.find(features, labels, labels, 4) is None


def test_every_class_needs_rows_in_both_environments():
    features, labels, fails = uneven([200, 50, 60, 0], 0, cue=5)
    assert "fails in 0 of 60 training rows of the class 'b'" in find_problem(features, labels, fails > 0, ["a", "b"])


def test_afr_at_a_focus_of_1000():
    """In float32, exp(-1000 p) is 0 for all of these rows."""
    right, labels = torch.tensor([0.9, 0.901, 0.5, 0.99]).double(), torch.tensor([0, 0, 1, 1])
    logits = torch.stack([right, 1 - right], 1).log()
    logits[2:] = logits[2:].flip(1)
    expected = torch.tensor([np.e / (1 + np.e), 1 / (1 + np.e), 1, 0]).float() / 2
    torch.testing.assert_close(error_weights(logits.float(), labels, 1000), expected, atol=1e-4, rtol=0)
    features, labels, *_ = rows([0.9], 0, count=200)
    first = logistic(features, labels)
    layer, _ = fit_reweighted(features, labels, first, 1000, 1.0)
    assert layer["weight"].isfinite().all() and not layer["weight"].allclose(first["weight"], atol=0.01)


def test_hand_computed_weights_of_errors():
    logits, labels = torch.tensor([[3.0, 1], [1, 3], [1, 1]]).log(), torch.tensor([0, 0, 1])
    expected = torch.tensor([1 / (1 + np.e**2), 1 / (1 + np.e**-2), 1]).float()
    torch.testing.assert_close(error_weights(logits, labels, 4), expected / expected.sum())
    logits = torch.tensor([[3.0, 1]] * 4 + [[1, 3]]).log()  # The error has half of the weight at exp(focus / 2) = 4.
    assert default_focus(logits, torch.zeros(5, dtype=torch.long)) == 2.8
    assert default_focus(logits[:4], torch.zeros(4, dtype=torch.long)) == 0
