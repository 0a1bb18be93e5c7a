import numpy as np
import pytest
import torch

from hf_divbias.evaluation.scoring import Predictions, score_heads
from hf_divbias.evaluation.selection import choose_head, main_selection, selection_for

LABELS = np.array([1, 1, 0])


def logits(*heads):
    """Blocks of one and two rows, from each head's logit for class 1."""
    return torch.nn.functional.pad(torch.tensor(heads).T[..., None].float(), (1, 0)).split([1, 2])


def test_accuracy_decides_and_likelihood_breaks_ties():
    assert choose_head(logits([9, 9, 1], [1, 1, -1], [2, 2, -2], [9, -1, -9]), LABELS) == 2


def test_the_control_keeps_a_tie():
    assert choose_head(logits([1, 1, -1], [5, 5, -5]), LABELS) == 0


def test_mean_ensemble_and_oracle_leave_the_control_out():
    found = Predictions.from_logits(logits([9, 9, -9], [3, -1, 1], [-1, -1, 1]))
    scores = score_heads(found, LABELS, ["control", "a", "b"])
    assert scores.pop("each") == {"control": 1, "a": 1 / 3, "b": 0}
    assert scores == {"control": 1, "mean": 1 / 6, "ensemble": 1 / 3, "oracle": 1 / 3}


@pytest.mark.parametrize(
    ("split", "selections", "expected"),
    [
        ("test_a", ["selection", "selection_a"], "selection_a"),
        ("test_b", ["selection", "selection_a"], "selection"),
        ("test", ["selection_a"], None),
        ("test_b", ["selection_a"], None),
    ],
)
def test_which_rows_choose_for_a_split(split, selections, expected):
    assert selection_for(split, selections) == expected


def test_which_rows_choose_the_model():
    assert main_selection(["selection_a"]) == "selection_a"
    assert main_selection(["selection_a", "selection"]) == "selection"
    assert main_selection(["selection_a", "selection_b"]) is None
