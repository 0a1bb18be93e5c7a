"""The choice of a head."""

from collections.abc import Collection, Iterable

import numpy as np
import torch
from torch import Tensor


def choose_head(logit_blocks: Iterable[Tensor], labels: np.ndarray) -> int:
    """Return the place of the most accurate head, given logits in blocks of the shape (rows, heads, classes).

    The control, in place 0, is kept unless another is right more often. Other ties go to the likelier head.
    """
    right, likelihood, start = torch.zeros(()), torch.zeros(()), 0
    for logits in logit_blocks:
        truth = torch.tensor(labels[start : start + len(logits)])
        right = right + (logits.argmax(-1) == truth[:, None]).sum(0)
        likelihood = likelihood + logits.log_softmax(-1)[torch.arange(len(truth)), :, truth].sum(0)
        start += len(logits)
    if right[0] == right.max():
        return 0
    return int(likelihood.masked_fill(right < right.max(), -torch.inf).argmax())


def selection_for(split: str, selections: Collection[str]) -> str | None:
    """Return the selection split that chooses the head for `split`, or None if the control stands."""
    if split in selections:
        return split
    own = "selection" + split.removeprefix("test")
    if split.startswith("test_") and own in selections:
        return own
    return "selection" if "selection" in selections else None


def main_selection(selections: Collection[str]) -> str | None:
    """Return the selection split that chooses the head in `model/`."""
    return next(iter(selections)) if len(selections) == 1 else selection_for("test", selections)
