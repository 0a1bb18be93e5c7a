import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from hf_divbias.features.affine import Scaling
from hf_divbias.heads import control
from hf_divbias.heads.control import fit_control, fit_logistic


def rows(count, shares, signal=1.5, width=20, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(shares), count, p=shares)
    return (3 + rng.normal(size=(count, width)) + signal * np.eye(len(shares), width)[labels]).astype(
        np.float32
    ), labels


def test_it_is_scikit_learns_balanced_regression_times_a_factor():
    features, labels = rows(400, [0.7, 0.2, 0.1])
    head, strength = fit_control(features, labels, 3)
    scaled = Scaling.of(features)(features)
    wanted = (
        LogisticRegression(C=1 / strength, class_weight="balanced", tol=1e-8)
        .fit(scaled, labels)
        .decision_function(scaled)
    )
    found = head(features) - head(features).mean(1, keepdims=True)
    np.testing.assert_allclose(found * np.linalg.norm(wanted) / np.linalg.norm(found), wanted, atol=0.03)


@pytest.mark.parametrize("shape", [(60, 5), (12, 40)])
def test_logistic_regression_agrees_with_scikit_learn(shape):
    features = (3 + 2 * np.random.default_rng(0).normal(size=shape)).astype(np.float32)
    labels, scaled = np.arange(len(features)) % 3, Scaling.of(features)(features)
    wanted = LogisticRegression(C=2, tol=1e-8).fit(scaled, labels).predict_proba(scaled)
    np.testing.assert_allclose(softmax(fit_logistic(features, labels, 3, 0.5)(features), 1), wanted, atol=3e-3)


def test_a_rare_class_is_not_given_up():
    head, (features, labels) = fit_control(*rows(2000, [0.97, 0.03]), 2)[0], rows(2000, [0.5, 0.5], seed=1)
    assert (head(features).argmax(1)[labels == 1] == 1).mean() > 0.7


def test_noise_is_regularised_more_than_a_signal_among_uneven_scales():
    scales = np.r_[0.1, 0.1, np.ones(18)].astype(np.float32)
    (features, labels), noise = rows(600, [0.5, 0.5], 3), rows(600, [0.5, 0.5], 0)
    assert fit_control(features * scales, labels, 2)[1] < fit_control(*noise, 2)[1]


def test_reading_in_blocks_changes_nothing(monkeypatch):
    features, labels = rows(300, [0.5, 0.5])
    whole = fit_control(features, labels, 2)[0](features)
    monkeypatch.setattr(control, "_NUMBERS_AT_ONCE", 1000)
    assert fit_control(features, labels, 2)[0](features) == pytest.approx(whole, abs=0.02)


def test_a_class_with_one_row_or_none():
    features, labels = rows(30, [0.5, 0.5])
    labels[0] = 2
    assert np.isfinite(fit_control(features, labels, 4)[0](features)).all()
