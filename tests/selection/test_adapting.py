"""Adapting to a shift, on features whose truth is known."""

import numpy as np
import pytest
import torch

from hf_divbias.auditing.shift import measure_shift
from hf_divbias.heads.adapted import _laplace, adapt
from hf_divbias.heads.control import fit_control
from hf_divbias.heads.neighbours import TargetGraph
from hf_divbias.metrics.functions import balanced_accuracy
from hf_divbias.selection import outlook
from hf_divbias.selection.queries import query_by_variance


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
    graph, known = TargetGraph.of(*TRAIN, features), np.zeros(0, dtype=int)
    for count in rounds:
        fitted = adapt(CONTROL, graph, features[known], labels[known])
        known = np.r_[known, query_by_variance(graph, fitted, features[known], count, np.ones(len(labels), bool))]
    return adapt(CONTROL, graph, features[known], labels[known]), known


def answers(fitted, features, metric="balanced_accuracy"):
    return outlook.final_head(fitted, metric)(features).argmax(1)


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

    steps, weight, held_out, _ = _laplace(start, moves, design, labels)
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
        found = outlook.estimate(fitted, "balanced_accuracy")
        held.append(found.low <= balanced_accuracy(answers(fitted, test), truth) <= found.high < found.low + 0.4)
    assert sum(held) >= 8
    assert outlook.estimate(asked_fit(*rows(300, 1, True), (15,))[0], "accuracy") is None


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
    assert outlook.score(np.array([[44, 4], [5, 7]]), metric) == pytest.approx(value, abs=1e-3)
