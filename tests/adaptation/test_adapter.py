"""Adapting to a shift, on features whose truth is known."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import torch
from sklearn.base import clone

from hf_divbias import Adapter
from hf_divbias.adaptation.decision import score
from hf_divbias.adaptation.laplace import fit_laplace
from hf_divbias.auditing.shift import measure_shift
from hf_divbias.features.affine import Affine, weighted_sum
from hf_divbias.heads.control import fit_control
from hf_divbias.metrics.functions import balanced_accuracy
from hf_divbias.models.bank import apply_head


def rows(count, seed, shifted=False, share=0.5):
    """Feature 0 always tells the label. Feature 1 tells it better, but not after the shift."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(count) < share).astype(np.int64)
    features = rng.normal(size=(count, 12))
    features[:, 0] += 2.5 * labels
    features[:, 1] += 5 * (rng.integers(2, size=count) if shifted else labels)
    features[:, 2] += 2 * shifted
    return features.astype(np.float32), labels


TRAIN = rows(400, 0)
CONTROL = fit_control(*TRAIN, 2)[0]


def asked_fit(features, labels, rounds=(8, 8, 8, 8)):
    adapter, known = Adapter().fit(*TRAIN, features, control=CONTROL.layers()), []
    for count in rounds:
        asked = adapter.query(count)
        adapter.update(features[asked], labels[asked])
        known += asked.tolist()
    return adapter, np.array(known)


def answers(adapter, features, metric="balanced_accuracy"):
    return adapter.set_params(metric=metric).update(features[:0], []).predict(features)


def test_the_laplace_fit_is_the_literal_maximum_and_its_held_out_logits_are_near_literal_refits():
    rng = np.random.default_rng(0)
    start, moves, design, labels = (
        rng.normal(size=(20, 2)),
        rng.normal(size=(1, 20, 2)),
        rng.normal(size=(20, 3)),
        np.arange(20) % 2,
    )

    def literal(used):
        steps, weight = (torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in (1, (3, 2)))
        optimizer = torch.optim.LBFGS([steps, weight], max_iter=100, line_search_fn="strong_wolfe")
        logits = lambda: torch.tensor(start) + steps * torch.tensor(moves[0]) + torch.tensor(design) @ weight  # noqa: E731

        def loss():
            optimizer.zero_grad()
            risk = torch.nn.functional.cross_entropy(logits()[used], torch.tensor(labels[used]), reduction="sum")
            (value := risk + (steps.square().sum() + weight.square().sum()) / 2).backward()
            return value

        optimizer.step(loss)
        return steps.detach().numpy(), weight.detach().numpy(), logits().detach().numpy()

    steps, weight, held_out, _ = fit_laplace(start, moves, design, labels)
    wanted = literal(np.arange(20))
    np.testing.assert_allclose(np.r_[steps, weight.ravel()], np.r_[wanted[0], wanted[1].ravel()], atol=5e-3)
    refits = np.array([literal(np.arange(20) != row)[2][row] for row in range(20)])
    assert np.abs(np.diff(held_out - refits)).mean() < 0.5 * np.abs(np.diff(wanted[2] - refits)).mean()


@pytest.mark.parametrize("rounds", [(8, 8, 8, 8), (32,)])
def test_32_labels_undo_a_spurious_correlation(rounds):
    test, truth = rows(2000, 9, True)
    scores = [
        balanced_accuracy(answers(asked_fit(*rows(300, seed, True), rounds)[0], test), truth) for seed in (1, 2, 3)
    ]
    assert np.mean(scores) > 0.78 > 0.65 > balanced_accuracy(CONTROL(test).argmax(1), truth)


@pytest.mark.parametrize("share", [0.5, 0.05])
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_with_no_shift_the_answers_stay_the_controls(seed, share):
    features, labels = rows(400, seed, share=share)
    assert not measure_shift(*TRAIN, features).found
    assert (answers(asked_fit(features, labels)[0], features) == CONTROL(features).argmax(1)).mean() > 0.99


def test_a_shift_is_found():
    assert measure_shift(*TRAIN, rows(300, 1, True)[0]).found


def test_a_rare_class_is_kept_unless_accuracy_is_the_metric():
    fitted, (test, truth) = asked_fit(*rows(600, 1, True, 0.06), (16, 16, 32))[0], rows(4000, 9, True, 0.06)
    found = {
        metric: answers(fitted, test, metric) for metric in ("balanced_accuracy", "accuracy", "macro_f1", "worst_group")
    }
    recall = {metric: (own[truth == 1] == 1).mean() for metric, own in found.items()}
    assert min(recall["balanced_accuracy"], recall["worst_group"]) > 0.65
    assert recall["balanced_accuracy"] >= recall["macro_f1"] >= recall["accuracy"]
    assert (found["accuracy"] == truth).mean() > (found["balanced_accuracy"] == truth).mean()


def test_the_interval_mostly_holds_the_truth_and_needs_16_labels():
    (test, truth), held = rows(3000, 99, True), []
    for seed in range(1, 11):
        fitted = asked_fit(*rows(300, seed, True), (16, 16))[0]
        found = fitted.estimate()
        held.append(found.low <= balanced_accuracy(answers(fitted, test), truth) <= found.high < found.low + 0.4)
    assert sum(held) >= 8
    assert asked_fit(*rows(300, 1, True), (15,))[0].estimate() is None


def test_no_near_duplicate_is_asked():
    features, labels = rows(100, 1, True)
    copies = np.repeat(features, 3, axis=0) + np.random.default_rng(0).normal(0, 0.02, (300, 12)).astype(np.float32)
    assert len({*(asked_fit(copies, labels.repeat(3))[1] // 3)}) == 32


@pytest.mark.parametrize(
    ("metric", "value"),
    [("accuracy", 0.85), ("balanced_accuracy", 0.75), ("macro_f1", 0.7574), ("worst_group", 0.5833)],
)
def test_the_metrics_of_a_confusion_matrix_by_hand(metric, value):
    """F1 is 88 / 97 and 14 / 23."""
    assert score(np.array([[44, 4], [5, 7]]), metric) == pytest.approx(value, abs=1e-3)


def random_mlp(seed, *sizes):
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(n, m, generator=generator), torch.randn(n, generator=generator)) for m, n in pairwise(sizes)]


@pytest.mark.parametrize("slope", [0.0, 0.1])
@pytest.mark.parametrize("shapes", [[(), ()], [(3,), (4,)], [(), (3, 4)], [(2, 3, 4), (3,), ()]])
def test_a_weighted_sum_of_heads_of_any_depths_is_stored_as_one_head(shapes, slope):
    heads, features = [random_mlp(n, 5, *hidden, 3) for n, hidden in enumerate(shapes)], torch.randn(7, 5)
    factors = [0.5, -2.0, 3.0][: len(heads)]
    joined = weighted_sum([Affine.of(head, slope) for head in heads], factors)
    wanted = sum(factor * apply_head(head, features, slope) for head, factor in zip(heads, factors, strict=True))
    torch.testing.assert_close(apply_head(joined.layers(), features, slope), wanted, atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(joined(features.numpy()), wanted, atol=1e-4)


def test_an_mlp_is_corrected_on_its_last_hidden_layer():
    """The class is whether feature 0 is far from 0. The MLP's units can tell that, and its last layer ignores them."""
    features = np.random.default_rng(0).normal(size=(1200, 4)).astype(np.float32)
    labels, units = (abs(features[:, 0]) > 0.67).astype(int), np.r_[np.eye(4), -np.eye(4)]
    control = [(units, np.zeros(8)), (np.outer([-1, 1], units[:, 1]), np.zeros(2))]
    adapter = Adapter().fit(features[:300], features[:300, 1] > 0, features[300:600], control=control)
    adapter.update(features[300:364], labels[300:364])
    assert adapter.score(features[600:], labels[600:]) > 0.85
    exported = apply_head([tuple(map(torch.tensor, layer)) for layer in adapter.layers_], torch.tensor(features), 0)
    np.testing.assert_allclose(exported.softmax(1), adapter.predict_proba(features), atol=1e-4)


@pytest.mark.parametrize(("classes", "width"), [(300, 64), (3, 20_000)])
def test_many_classes_and_wide_features_are_adapted_in_little_memory(classes, width):
    """The first two classes swap their places in the target."""
    rng, labels = np.random.default_rng(0), np.arange(max(classes, 60)) % classes
    means, swapped = rng.normal(size=(classes, width)).astype(np.float32), np.r_[1, 0, 2:classes]
    train, target = (
        centres + 0.1 * rng.normal(size=centres.shape) for centres in (means[labels], means[swapped[labels]])
    )
    tracemalloc.start()
    adapter = Adapter().fit(train, labels, target, control=[(20 * means / width, np.zeros(classes))])
    asked = np.r_[adapter.query(16), [0, 1] * 8]
    found = adapter.update(target[asked], labels[asked]).estimate()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300e6  # A square matrix of 20,000 features would take 1.6 GB.
    assert adapter.predict(target[:2]).tolist() == [0, 1]
    assert found.low < found.value < found.high


def test_it_fits_its_own_control_on_named_classes_and_can_be_cloned():
    names, (target, labels) = np.array(["cat", "dog"]), rows(300, 1, True)
    adapter = clone(Adapter("accuracy")).fit(TRAIN[0].tolist(), names[TRAIN[1]], target)
    assert (adapter.predict(target) == names[CONTROL(target).argmax(1)]).all()
    assert adapter.update(target[:64], names[labels[:64]]).score(target, names[labels]) > 0.8
    assert adapter.update(target[:0], [], forget=True).weights_ == {"control": 1}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda adapter: adapter.update(TRAIN[0][:1], [7]), "The label 7 is none of the classes"),
        (lambda adapter: adapter.update(TRAIN[0][:2], [1]), "inconsistent numbers"),
        (lambda adapter: adapter.predict(TRAIN[0][:, :5]), "have 5 features"),
        (lambda adapter: adapter.predict(TRAIN[0] * np.nan), "NaN"),
        (lambda adapter: adapter.fit(*TRAIN, TRAIN[0], candidates={"a": random_mlp(0, 12, 3)}), "'a' must map 12"),
        (lambda adapter: clone(adapter).query(), "not fitted"),
    ],
)
def test_bad_arrays_are_refused(call, words):
    with pytest.raises(ValueError, match=words):
        call(Adapter().fit(*TRAIN, TRAIN[0][:50], control=CONTROL.layers()))
