import pytest
import torch

from hf_divbias.models.encoder import TokenHeads
from hf_divbias.objectives.gradients import SCORES
from hf_divbias.objectives.tokens import token_overlap
from hf_divbias.training.tokens import token_penalties

HEADS, CLASSES, WIDTH = 5, 3, 6
SETS = [[0, 1], [2, 3, 4]]


def literal_penalty(heads, tokens, score, members):
    """One unpadded row, head by head and pair by pair, with a double backward."""
    shares = []
    for head in members:
        given = tokens.clone().requires_grad_()
        standard = (given - heads.centre) / heads.scale
        logits = heads.weight[head] @ ((standard @ heads.query[head]).softmax(0) @ standard) + heads.bias[head]
        top = logits.max()
        value = {"logit": top, "margin": top - (logits.sum() - top) / 2, "probability": logits.softmax(0).max()}[score]
        sizes = torch.autograd.grad(value, given, create_graph=True)[0].norm(dim=1)
        shares.append(sizes / sizes.sum())
    return len(tokens) * torch.stack([one @ other for one in shares for other in shares if one is not other]).mean()


@pytest.mark.parametrize("score", SCORES)
def test_the_penalty_and_its_gradients_are_those_of_literal_autograd(score):
    torch.manual_seed(0)
    heads, tokens, lengths = TokenHeads(HEADS, CLASSES, WIDTH, -1), 1 + 2 * torch.randn(4, 7, WIDTH), [7, 3, 5, 2]
    for values in heads.parameters():
        values.data.normal_(std=0.5)
    heads.centre, heads.scale = torch.randn(WIDTH), torch.tensor(1.7)
    mask = torch.arange(7) < torch.tensor(lengths)[:, None]
    logits, attention = heads(tokens, mask)
    output = {"tokens": tokens, "token_mask": mask, "attention": attention, "head_logits": logits}
    own = torch.stack(token_penalties(heads, output, [2, 3], score))
    rows = [row[:length] for row, length in zip(tokens, lengths, strict=True)]
    literal = torch.stack([sum(literal_penalty(heads, row, score, members) for row in rows) / 4 for members in SETS])
    torch.testing.assert_close(own, literal)
    slopes = (torch.autograd.grad(one.sum(), [*heads.parameters()], materialize_grads=True) for one in (own, literal))
    torch.testing.assert_close(*slopes)


def test_the_overlap_is_one_for_even_heads_and_zero_for_heads_on_tokens_of_their_own():
    mask = torch.ones(2, 3, dtype=torch.bool)
    assert float(token_overlap(5 * torch.ones(2, 3, 3), mask)) == pytest.approx(1)
    assert float(token_overlap(torch.eye(3).expand(2, 3, 3), mask)) == 0
