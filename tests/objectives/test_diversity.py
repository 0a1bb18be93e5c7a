import pytest
import torch

from hf_divbias.models.bank import HeadBank
from hf_divbias.objectives import diversity_penalty, regulariser_penalty
from hf_divbias.objectives import gradients as tiles
from tests.objectives import reference


def random_bank(heads, sizes, seed=0):
    torch.manual_seed(seed)
    bank = HeadBank(heads, sizes, 0.01)
    bank.reset_parameters()
    return bank


def gradients(value, tensors):
    found = torch.autograd.grad(value, tensors, allow_unused=True)
    return [torch.zeros_like(t) if g is None else g for g, t in zip(found, tensors, strict=True)]


@pytest.mark.parametrize("sizes", [[3], [5, 3], [5, 2], [5, 4, 3]])
@pytest.mark.parametrize("term", [*reference.PAIR, *reference.ALONE])
@pytest.mark.parametrize("score", ["margin", "logit", "probability"])
def test_value_and_gradients_match_autograd_across_chunks(score, term, sizes, monkeypatch):
    monkeypatch.setattr(tiles, "_CPU_CHUNK", 1)
    bank = random_bank(4, [7, *sizes])
    features = torch.randn(37, 7, requires_grad=True)
    heads = [[(w[i].double(), b[i].double()) for w, b in zip(bank.weights, bank.biases, strict=True)] for i in range(4)]
    if term in reference.PAIR:
        expected, _ = reference.diversity(heads, features.double(), score, term)
        found = diversity_penalty(list(bank.weights), bank(features), score, term)
    else:
        expected = reference.regulariser(heads, features.double(), score, term)
        found = regulariser_penalty(list(bank.weights), bank(features), features, term, score)
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)
    inputs = [features, *bank.parameters()]
    wanted = gradients(3 * expected, inputs)
    size = max(gradient.abs().max() for gradient in wanted)
    torch.testing.assert_close(gradients(3 * found, inputs), wanted, rtol=1e-3, atol=1e-4 * size)


@pytest.mark.parametrize(
    ("regulariser", "value"),
    [
        ("gradient_l1", (3 + 6) / 2),  # u = (1, -2) and (2, 4); h = (3, -1)
        ("jacobian", (5 + 20) / 2),
        ("rectified", (1 + 20) / 2),
        ("feature_gradient_l1", (5 + 10) / 2),
        ("feature_gradient_l2", (13 + 52) / 2),
        ("spectral", (1 + 10) / 2),
    ],
)
def test_hand_computed_regularisers(regulariser, value):
    weight = torch.tensor([[[1.0, 0], [0, 2]], [[1, 0], [3, 4]]])
    logits, features = torch.tensor([[[1.0, 0]], [[1, 3]]]), torch.tensor([[3.0, -1]])
    assert regulariser_penalty([weight], [logits], features, regulariser).item() == pytest.approx(value)


@pytest.mark.parametrize(
    ("score", "similarity", "value"),
    [
        ("margin", "overlap", 10),  # u = (1, -2) and (2, 4)
        ("margin", "dot", -6),
        ("margin", "absolute", 6),
        ("margin", "squared", 36),
        ("margin", "cosine", 36 / 100),
        ("logit", "dot", 3),  # u = (1, 0) and (3, 4)
    ],
)
def test_hand_computed(score, similarity, value):
    weight = torch.tensor([[[1.0, 0], [0, 2]], [[1, 0], [3, 4]]])
    logits = torch.tensor([[[1.0, 0]], [[1, 3]]])
    assert diversity_penalty([weight], [logits], score, similarity).item() == pytest.approx(value)


@pytest.mark.parametrize("seed", range(5))
def test_default_ignores_head_order_and_a_shift_of_all_logits(seed):
    bank = random_bank(5, [6, 4, 3], seed)
    features = torch.randn(9, 6)
    before = diversity_penalty(list(bank.weights), bank(features)).item()
    order = torch.randperm(5)
    with torch.no_grad():
        bank.weights[-1].add_(torch.randn(5, 1, 4))
        for values in bank.parameters():
            values.copy_(values[order])
    assert before > 0
    assert diversity_penalty(list(bank.weights), bank(features)).item() == pytest.approx(before, rel=1e-4)


def test_heads_on_separate_features_and_a_lone_head_cost_nothing():
    weight = torch.tensor([[[1.0, 0], [-1, 0]], [[0, 2], [0, -2]]])
    logits = torch.randn(2, 5, 2)
    assert diversity_penalty([weight], [logits]) == 0
    assert diversity_penalty([weight[:1]], [logits[:1]]) == 0


def test_mixed_precision_leaves_it_in_float32():
    bank, features = random_bank(4, [7, 5, 3]), torch.randn(9, 7)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = diversity_penalty(list(bank.weights), bank(features))
    assert mixed.dtype == torch.float32
    assert mixed == diversity_penalty(list(bank.weights), bank(features))
