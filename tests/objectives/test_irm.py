import pytest
import torch

from hf_divbias.objectives import irm_penalty
from hf_divbias.objectives.irm import environment_terms
from tests.objectives import reference


def test_the_test_vector():
    logits, labels = torch.tensor([[2.0, 0, -1], [0, 1, 1]]), torch.tensor([0, 2])
    risk, penalty = environment_terms(logits, labels, torch.ones(1, 2, dtype=torch.bool))
    assert (risk.item(), penalty.item()) == pytest.approx((0.515920, 0.164993), abs=1e-6)
    assert irm_penalty(logits, labels, form="scalar").item() == pytest.approx(0.064970, abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("classes", [1, 2, 5])
@pytest.mark.parametrize("form", ["per_class", "scalar", "unbiased"])
def test_value_and_gradient_match_autograd_on_unequal_environments(form, classes, seed):
    torch.manual_seed(seed)
    logits, labels = (3 * torch.randn(30, classes)).requires_grad_(), torch.randint(max(2, classes), (30,))
    places = torch.tensor([7] * 3 + [-2] * 10 + [40] * 17)[torch.randperm(30)]
    expected = sum(reference.irm(logits[places == e], labels[places == e], form) for e in (7, -2, 40)) / 3
    found = irm_penalty(logits, labels, places, form)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, logits), torch.autograd.grad(expected, logits))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_logits_are_taken_in_float32(dtype):
    logits, labels = (40 * torch.randn(64, 3)).to(dtype), torch.randint(3, (64,))
    with torch.autocast("cpu", dtype):
        found = irm_penalty(logits, labels)
    assert found.dtype == torch.float32
    assert found == irm_penalty(logits.float(), labels)


def test_unbiased_form_refuses_a_lone_row():
    with pytest.raises(ValueError, match="two or more rows"):
        irm_penalty(torch.randn(3, 2), torch.tensor([0, 1, 0]), torch.tensor([0, 0, 1]), "unbiased")


def test_the_variance_form_is_the_variance_of_the_environments_risks():
    logits = torch.tensor([[1.0, 1], [1, 3], [1, 3]]).log()  # Risks of log 2, and twice log 4.
    found = irm_penalty(logits, torch.zeros(3, dtype=torch.long), torch.tensor([5, 9, 9]), "variance")
    assert found.item() == pytest.approx((0.693147 / 2) ** 2, rel=1e-5)
