"""Targets unlike the benchmark's, the source, and what the labels are said to show."""

import numpy as np
import pytest

from hf_divbias import Adapter
from hf_divbias.adaptation.decision import score, score_answers
from hf_divbias.adaptation.shares import presence, uniform_prior_bias
from hf_divbias.adaptation.source import split_source
from hf_divbias.heads.control import fit_control
from hf_divbias.metrics.functions import balanced_accuracy
from tests.adaptation.test_adapter import CONTROL, TRAIN, asked_fit, rows

MEANS = np.random.default_rng(0).normal(size=(7, 24))


def clusters(count, seed, classes=range(6), shift=0.0):
    """Six classes that lie well apart. The seventh mean is the direction of the shift."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(list(classes), count)
    return (MEANS[labels] + shift * MEANS[6] + rng.normal(size=(count, 24))).astype(np.float32), labels


SOURCE = clusters(360, 0)
SIX = fit_control(*SOURCE, 6)[0]


def rounds(adapter, features, labels, sizes=(8, 8, 8, 8)):
    for size in sizes:
        asked = adapter.query(size)
        adapter.update(features[asked], labels[asked])
    return adapter


@pytest.mark.parametrize("metric", ["balanced_accuracy", "macro_f1", "worst_group"])
@pytest.mark.parametrize("classes", [[2], [0, 3], [0, 1, 2, 5]])
def test_a_target_that_lacks_classes_is_not_harmed_and_they_stay_predictable(classes, metric):
    (target, labels), (test, truth) = clusters(200, 1, classes, 1), clusters(600, 2, classes, 1)
    adapter, control = Adapter(metric).fit(*SOURCE, target), balanced_accuracy(SIX(test).argmax(1), truth)
    assert adapter.shift_.found and balanced_accuracy(adapter.predict(test), truth) >= control - 0.01
    assert balanced_accuracy(rounds(adapter, target, labels).predict(test), truth) >= control - 0.01
    rounds(adapter, target, labels, (32,))  # Labels of one class count from 64 on.
    assert [recall is not None for recall in adapter.estimate().recalls] == [n in classes for n in range(6)]
    old, known = clusters(600, 3)
    assert min((adapter.predict(old[known == n]) == n).mean() for n in range(6)) > 0.8


def test_presence_by_hand():
    """With two classes and n labels of the first, the odds of the second are 2 · (n + 1)! · 3! / (n + 3)!."""
    odds = 12 / (11 * 10)
    np.testing.assert_allclose(presence(np.zeros(8, int), 2), [1, odds / (1 + odds)])
    assert presence(np.arange(20), 31)[-1] > 0.9 > 0.05 > presence(np.arange(40) % 4, 31)[-1]


def test_an_absent_class_is_not_lifted_and_a_rare_one_is():
    logits = np.log(np.tile([0.6, 0.39, 0.01], (10_000, 1)))
    rare, absent = (uniform_prior_bias(logits, np.arange(300) % classes) for classes in (3, 2))
    np.testing.assert_allclose(rare, -np.log([0.601, 0.391, 0.011]), atol=0.01)
    np.testing.assert_allclose(absent, -np.log([0.601, 0.391, 0.5]), atol=0.01)


def test_scores_leave_out_the_classes_without_rows():
    assert score(np.array([[3, 0, 1], [0, 2, 0], [9, 0, 0]]), "balanced_accuracy", np.array([1, 1, 0], bool)) == 0.875
    assert score_answers(np.array([0, 2, 1]), np.array([0, 0, 1]), "macro_f1") == pytest.approx((2 / 3 + 1) / 2)


def test_a_target_of_mostly_near_duplicates_gives_the_model_of_its_distinct_rows():
    target, labels = clusters(100, 1, shift=1)
    copies = target[0] + np.random.default_rng(0).normal(0, 0.2, (900, 24)).astype(np.float32)
    swollen, test = (np.vstack([target, copies]), np.r_[labels, [labels[0]] * 900]), clusters(500, 2, shift=1)[0]
    plain, other = (rounds(Adapter().fit(*SOURCE, own[0]), *own) for own in ((target, labels), swollen))
    np.testing.assert_allclose(other.predict_proba(test), plain.predict_proba(test), atol=1e-4)
    plain.update(target[:20], labels[:20], forget=True)
    other.update(np.vstack([target[:20], copies[:180]]), swollen[1][np.r_[:20, 100:280]], forget=True)
    np.testing.assert_allclose(other.predict_proba(test), plain.predict_proba(test), atol=1e-4)
    assert len(other.held_out_) == 200


def test_a_small_distinct_part_of_a_large_target_is_asked_about():
    target, _ = clusters(10_000, 1)
    part = np.random.default_rng(0).choice(10_000, 6, replace=False)
    target[part] += 3 * MEANS[6].astype(np.float32)
    assert np.isin(Adapter().fit(*SOURCE, target).query(8), part).sum() == 1


def test_the_source_is_kept_where_the_target_allows_it():
    """Two classes change places in the target, which also lies elsewhere along features of its own."""

    def moved(count, seed):
        features, labels = clusters(count, seed)
        features[:, :12], features[:, 12:] = 0, features[:, :12].copy()
        return features, np.array([1, 0, 2, 3, 4, 5])[labels]

    def source(count, seed):
        features, labels = clusters(count, seed)
        features[:, 12:] = features[:, :12] / 2
        return features, labels

    (target, labels), (test, truth), (old, known) = moved(300, 1), moved(600, 2), source(600, 3)
    adapter = rounds(Adapter().fit(*source(360, 0), target), target, labels, (32, 32))
    before = [np.mean(adapter._on_target(x).argmax(1) == y) for x, y in ((old, known), (test, truth))]
    assert adapter.score(old, known) > before[0] + 0.1 and adapter.score(test, truth) > before[1] - 0.02


def test_held_out_training_rows_are_a_fifth_of_each_class_and_never_replayed():
    labels = np.repeat([0, 1, 2], [50, 10, 3])
    replayed, held = split_source(labels)
    assert np.bincount(labels[held]).tolist() == [10, 2] and sorted([*replayed, *held]) == list(range(63))


def test_the_gain_is_held_by_its_interval_and_is_exactly_zero_for_an_unchanged_model():
    (test, truth), held, better = rows(3000, 99, True), 0, 0
    for seed in range(1, 11):
        adapter = asked_fit(*rows(300, seed, True), (16, 16))[0]
        true = balanced_accuracy(adapter.predict(test), truth) - balanced_accuracy(CONTROL(test).argmax(1), truth)
        gain, estimate = adapter.gain(), adapter.estimate()
        assert gain.value == pytest.approx(estimate.value - estimate.control)
        held, better = held + (gain.low <= true <= gain.high), better + (gain.low > 0)
    assert held >= 8 and better >= 8
    gain = asked_fit(*rows(400, 1))[0].gain()
    assert (gain.value, gain.low, gain.high) == (0, 0, 0)


def test_held_out_logits_do_not_learn_labels_that_are_noise():
    """Self-training on all labels would carry each of them back into its own row's logits."""
    rng = np.random.default_rng(0)
    wide = [np.c_[own, rng.normal(0, 0.6, (len(own), 200))] for own in (SOURCE[0], clusters(120, 1, shift=2)[0])]
    adapter, noise = Adapter().fit(wide[0], SOURCE[1], wide[1]), rng.integers(6, size=120)
    adapter.update(wide[1], noise)
    assert adapter.graph_.self_trains and np.mean(adapter.held_out_.argmax(1) == noise) < 0.25
    assert adapter.estimate().low < adapter.estimate().baseline + 0.05


@pytest.mark.parametrize(
    ("problem", "change"),
    [(None, lambda y: y), ("one_class", np.zeros_like), ("swapped", lambda y: 1 - y), ("no_signal", np.sort)],
)
def test_labels_that_look_wrong_are_named(problem, change):
    features, labels = rows(200, 4)
    assert Adapter().fit(*TRAIN, features).update(features[:64], change(labels[:64])).label_problem() == problem


def test_no_more_labels_are_wanted_once_the_rows_run_out():
    features, labels = rows(20, 1, True)
    adapter = Adapter().fit(*TRAIN, features).update(features, labels)
    assert adapter.is_learning() and not adapter.needs_more_labels()


@pytest.mark.parametrize("noise", [0, 1e-4])
def test_saturated_features_are_no_repeats(noise):
    labels = np.arange(200) % 2
    features = 50 * labels[:, None] + np.random.default_rng(0).normal(0, noise, (200, 8))
    assert len(Adapter().fit(features, labels, features[:100] + 1).graph_.rows) == 100


def test_a_few_labels_of_one_class_do_not_give_the_other_up():
    features, labels = rows(400, 1, True, share=0.05)
    adapter, common = Adapter().fit(*TRAIN, features), features[labels == 0]
    before = adapter.predict(features)
    assert (adapter.update(common[:32], [0] * 32).predict(features) == before).all() and adapter.estimate() is None
    assert adapter.update(common[32:100], [0] * 68).predict(features).mean() < before.mean() / 2


def test_with_no_label_a_class_is_not_split_with_one_that_the_control_confuses_it_with():
    target = clusters(300, 1, [2], 1)[0] + 0.3 * (MEANS[3] - MEANS[2]).astype(np.float32)
    target[:40] += 0.6 * (MEANS[3] - MEANS[2]).astype(np.float32)
    adapter, control = Adapter().fit(*SOURCE, target), SIX(target).argmax(1)
    assert adapter.graph_.self_trains and adapter.graph_.supported_classes(SIX).sum() > 1
    assert (adapter.predict(target) == control).all()
