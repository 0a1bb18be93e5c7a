"""The penalty on heads whose input gradients lie on the same tokens."""

import torch
from torch import Tensor

from hf_divbias.objectives.gradients import SCORES, first_layer_slopes

_TINY = 1e-20


def token_gradient_sizes(
    query: Tensor, weight: Tensor, tokens: Tensor, attention: Tensor, logits: Tensor, score: str = "margin"
) -> Tensor:
    """Return the length of the gradient of each head's score at each token, (rows, heads, tokens).

    A head has the attention a = softmax(tokens @ query) and the logits weight @ Σ a_t x_t, plus a constant. If w is the
    gradient at that sum, the gradient at x_t is a_t (w + δ_t query), with δ_t = w · (x_t − Σ a_s x_s).

    Args:
        query: (heads, width).
        weight: (heads, classes, width).
        tokens: (rows, tokens, width).
        attention: (rows, heads, tokens), and 0 at padding.
        logits: (rows, heads, classes).
        score: What is differentiated: the top `logit`, its `margin` over the mean of the others, or its `probability`.
    """
    if score not in SCORES:
        raise ValueError(f"score must be one of {SCORES}.")
    with torch.autocast(tokens.device.type, enabled=False):
        slopes = first_layer_slopes([weight], [logits.transpose(0, 1)], score, 0.0)
        w = (slopes @ weight).transpose(0, 1)
        values = w @ tokens.to(w.dtype).mT
        excess = values - (attention * values).sum(-1, keepdim=True)
        ww, wq, qq = ((one * other).sum(-1, keepdim=True) for one, other in ((w, w), (w, query), (query, query)))
        return attention * (ww + excess * (2 * wq + excess * qq)).clamp_min(_TINY).sqrt()


def token_overlap(sizes: Tensor, mask: Tensor) -> Tensor:
    """Return the overlap of the heads' gradients, averaged over rows and ordered pairs of heads.

    Each head's sizes, (rows, heads, tokens), are scaled to a sum of 1 in each row, so that no head gains by shrinking.
    The result is 1 if they are even over the tokens of `mask`, (rows, tokens), and 0 if no two heads share a token.
    """
    heads = sizes.shape[1]
    shares = sizes / sizes.sum(-1, keepdim=True).clamp_min(_TINY)
    pairs = (shares.sum(1).square() - shares.square().sum(1)).sum(-1)
    return (pairs * mask.sum(1)).mean() / max(1, heads * (heads - 1))
