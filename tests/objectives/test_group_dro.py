import math

import pytest
import torch

from hf_divbias.objectives.group_dro import group_dro_step


def test_a_step_by_hand():
    """The groups' risks are 1 and 3, so a step of ln 2 multiplies their weights by 2 and 8."""
    risks = torch.tensor([0.5, 1.5, 3.0], requires_grad=True)
    loss, log_weights = group_dro_step(risks, torch.tensor([0, 0, 1]), torch.tensor([0.5, 0.5]).log(), math.log(2))
    loss.backward()
    assert log_weights.exp().tolist() == pytest.approx([0.2, 0.8])
    assert loss.item() == pytest.approx(0.2 * 1 + 0.8 * 3)
    assert risks.grad.tolist() == pytest.approx([0.1, 0.1, 0.8])


def test_a_group_that_the_batch_lacks_gains_no_weight():
    _, log_weights = group_dro_step(torch.ones(2), torch.tensor([0, 2]), torch.zeros(3).log_softmax(0), math.log(2))
    assert log_weights.exp().tolist() == pytest.approx([0.4, 0.2, 0.4])
