import pytest

from hf_divbias import load_metric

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
