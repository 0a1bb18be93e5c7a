import numpy as np
import pytest
import torch
from scipy.stats import beta

from hf_divbias.metrics.scores import Predictions, score_heads
from hf_divbias.selection.rules import RULES, choose_head, main_selection, selection_for

LABELS, IDS = np.array([1, 1, 0]), ["control", "a", "b", "c"]


def logits(*heads):
    """Blocks of one and two rows, from each head's logit for class 1."""
    return torch.nn.functional.pad(torch.tensor(heads).T[..., None].float(), (1, 0)).split([1, 2])


def test_accuracy_decides_and_likelihood_breaks_ties():
    assert choose_head(logits([9, 9, 1], [1, 1, -1], [2, 2, -2], [9, -1, -9]), LABELS, IDS).best == "b"


def test_each_rule_has_its_own_winner():
    labels, groups = np.array([1] * 6 + [0] * 2), np.array([0, 0, 0, 0, 0, 1, 2, 2])
    heads = [[-1] * 8, [1, 1, 1, 1, 1, 1, 1, -1], [9, 9, 9, 9, -0.1, -0.1, -9, -9], [1, 1, 1, -1, -1, 1, -1, -1]]
    blocks = [torch.nn.functional.pad(torch.tensor(heads).T[..., None].float(), (1, 0))]
    winners = {rule: choose_head(blocks, labels, IDS, rule, groups).best for rule in RULES}
    assert winners == {"accuracy": "a", "likelihood": "b", "worst_group": "c", "worst_class": "b"}


@pytest.mark.parametrize(("gained", "lost"), [(1, 0), (3, 2), (3, 0), (9, 2)])
def test_the_control_stands_unless_the_evidence_is_against_it(gained, lost):
    control, other = [-1] * gained + [1] * (30 - gained), [1] * (30 - lost) + [-1] * lost
    blocks = [torch.nn.functional.pad(torch.tensor([control, other]).T[..., None].float(), (1, 0))]
    choice, chance = choose_head(blocks, np.ones(30, int), IDS[:2]), beta.sf(0.5, 1 + gained, 1 + lost)
    assert choice.chance_better == pytest.approx(chance, abs=0.03)
    assert choice.head == ("a" if chance > 0.8 else "control")
    assert ("control was kept" in str(choice)) == (choice.head == "control")


def test_the_control_keeps_a_tie():
    assert choose_head(logits([1, 1, -1], [5, 5, -5]), LABELS, IDS[:2]).best == "control"


def test_mean_ensemble_and_oracle_leave_the_control_out():
    found = Predictions.from_logits(logits([9, 9, -9], [3, -1, 1], [-1, -1, 1]), 2)
    scores = score_heads(found, LABELS, ["control", "a", "b"], "a", None).model_dump(
        exclude={"selected_head", "selected_on"}
    )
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
