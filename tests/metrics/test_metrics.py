import numpy as np
import pytest

from hf_divbias import load_metric
from hf_divbias.metrics import functions as metrics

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


def test_calibration_error_by_hand():
    """Two rows at 0.9 of which one is right, and one right at 0.6: (0.8 + 0.4) / 3."""
    assert metrics.calibration_error(np.array([0.9, 0.9, 0.6]), np.array([True, False, True])) == pytest.approx(0.4)


def test_the_bootstrap_of_a_gain_is_near_the_normal_interval():
    """Recall rises by 0.2 in one class of 400 rows: a gain of 0.1, give or take 1.645 × √(0.2 × 0.8 / 400) / 2."""
    truth = np.repeat([0, 1], 400)
    found = metrics.gain_intervals(truth, np.where(np.arange(800) < 80, 1, truth), truth, truth)
    assert found["balanced_accuracy"] == pytest.approx((0.0836, 0.1164), abs=0.005)
    assert found["worst_group"] == pytest.approx((0.167, 0.233), abs=0.01)
