import numpy as np
import pytest
from sklearn import metrics as sklearn

from hf_divbias import load_metric
from hf_divbias.diagnostics import metrics

ROWS = {"predictions": [0, 0, 1, 1, 1, 2], "references": [0, 0, 0, 1, 1, 1]}


@pytest.mark.parametrize(
    ("name", "value"), [("accuracy", 4 / 6), ("balanced_accuracy", 2 / 3), ("macro_f1", (4 / 5 + 2 / 3 + 0) / 3)]
)
def test_modules_give_hand_computed_values(name, value):
    assert load_metric(name).compute(**ROWS) == {name: pytest.approx(value)}


@pytest.mark.parametrize(("first", "second"), [("sea", "land"), (3, 1)])
def test_group_modules(first, second):
    groups = [first, first, second, second, first, second]
    assert load_metric("group_accuracy").compute(**ROWS, groups=groups) == {"group_accuracy": {first: 1, second: 1 / 3}}
    metric = load_metric("worst_group_accuracy")
    for part in (slice(0, 2), slice(2, 6)):
        metric.add_batch(groups=groups[part], **{name: values[part] for name, values in ROWS.items()})
    assert metric.compute() == {"worst_group_accuracy": 1 / 3}


def test_probabilities_are_refused_rather_than_truncated():
    with pytest.raises(ValueError, match="class indices"):
        load_metric("accuracy").compute(predictions=[0.9, 0.2], references=[1, 0])


@pytest.mark.filterwarnings("ignore:y_pred contains")
@pytest.mark.parametrize("seed", range(10))
def test_agrees_with_scikit_learn(seed):
    truth, guess = np.random.default_rng(seed).integers(5, size=(2, 12))
    assert metrics.macro_f1(guess, truth) == pytest.approx(sklearn.f1_score(truth, guess, average="macro"))
    assert metrics.balanced_accuracy(guess, truth) == pytest.approx(sklearn.balanced_accuracy_score(truth, guess))


@pytest.mark.parametrize("seed", range(3))
def test_auc_counts_ties_as_half(seed):
    assert metrics.auc(np.array([1, 2, 2, 3]), np.array([False, True, False, True])) == 3.5 / 4
    rng = np.random.default_rng(seed)
    scores, positive = rng.integers(5, size=50), rng.random(50) < 0.3
    assert metrics.auc(scores, positive) == pytest.approx(sklearn.roc_auc_score(positive, scores))
