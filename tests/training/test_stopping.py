import pytest
import torch

from hf_divbias.training.stopping import Stopper


def judge(stopper, model, objective, risk=1.0, training_risk=1.0, constrained=False):
    stopper.note_training_risk(training_risk)
    return stopper.out_of_patience(model, objective, risk, constrained)


@pytest.mark.parametrize(
    ("rule", "second_round", "bad"),
    [
        ("strict", {"objective": 0.99}, False),
        ("strict", {"objective": 1.0}, True),
        ("strict", {"objective": 0.5, "training_risk": 0.9}, True),
        ("strict", {"objective": 0.5, "training_risk": 0.9, "risk": 0.9}, False),
        ("tolerant", {"objective": 1.09, "training_risk": 0.9}, False),
        ("tolerant", {"objective": 1.11}, True),
        ("tolerant", {"objective": 1.19, "constrained": True}, False),
        ("tolerant", {"objective": 1.21, "constrained": True}, True),
        ("tolerant", {"objective": 0.5, "training_risk": 0.9, "constrained": True}, True),
    ],
)
def test_when_a_round_is_bad(rule, second_round, bad):
    stopper, model = Stopper(rule, patience=1), torch.nn.Linear(1, 1)
    assert not judge(stopper, model, 1.0)
    assert judge(stopper, model, **second_round) == bad


def test_only_bad_rounds_in_a_row_count_and_the_last_good_weights_return():
    stopper, model = Stopper("strict", patience=2), torch.nn.Linear(1, 1)
    verdicts = []
    for number, objective in enumerate([5, 6, 4, 6, 4.5]):
        model.bias.data.fill_(number)
        verdicts.append(judge(stopper, model, objective))
    assert verdicts == [False, False, False, False, True]
    assert model.bias.item() == 2
