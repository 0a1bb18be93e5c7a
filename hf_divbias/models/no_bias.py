"""Fit a linear head into a last layer that has no bias, like the `score` layer of GPT-2, Llama and Qwen.

If `features @ direction` is 1 for every row, the head `(weight, bias)` equals `(weight + bias ⊗ direction, 0)`. Such a
direction exists after a layer norm with a bias, as in GPT-2, and nearly so after an RMS norm. A head is rewritten
before it is scored, so the run and its export agree in either case.
"""

from collections.abc import Sequence

import numpy as np
import torch
from sklearn.linear_model import RidgeCV

from hf_divbias.models.bank import Head

_MOST_ROWS = 2000  # Of each split.


def constant_direction(*splits: np.ndarray | None) -> list[float]:
    """Return the vector whose product with these features, each (rows, features), is nearest to 1."""
    rows = np.concatenate([one[:: 1 + len(one) // _MOST_ROWS] for one in splits if one is not None], dtype=np.float64)
    strengths = np.square(rows).mean() * np.logspace(-4, 1, 6)
    return RidgeCV(strengths, fit_intercept=False).fit(rows, np.ones(len(rows))).coef_.tolist()


def without_bias(head: Head, direction: Sequence[float] | None) -> Head:
    """Return a linear head with its bias moved into its weights. With no direction, return the head as it is."""
    if direction is None or len(head) > 1:
        return head
    weight, bias = map(torch.as_tensor, head[0])
    return [(weight + bias.outer(bias.new_tensor(direction)), torch.zeros_like(bias))]
