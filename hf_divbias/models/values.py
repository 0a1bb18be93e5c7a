"""What is kept of a row so that it can be scored without the backbone: features, or a single model's logits."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.objectives.irm import two_sided

_NUMBERS_AT_ONCE = 2**19


def values_of(model: nn.Module, **inputs: Tensor) -> Tensor:
    """Return (rows, features) for a `MultiHeadModel`, and (rows, classes) for any other."""
    return model.encode(**inputs) if isinstance(model, MultiHeadModel) else two_sided(model(**inputs)["logits"])


def head_logits(model: nn.Module, values: Tensor) -> Tensor:
    """Return every head's logits, (rows, heads, classes). A model without heads counts as one."""
    return model(features=values).head_logits if isinstance(model, MultiHeadModel) else values[:, None]


def logit_blocks(model: nn.Module, values: np.ndarray) -> Iterator[Tensor]:
    """Yield `head_logits` on the CPU, in blocks of rows that are small enough to hold."""
    width = values.shape[1]
    if isinstance(model, MultiHeadModel):
        width = max(width, len(model.head_ids) * max(model.config.layer_sizes[1:]))
    step, device = max(1, _NUMBERS_AT_ONCE // width), next(model.parameters()).device
    for start in range(0, len(values), step):
        with torch.no_grad():
            logits = head_logits(model, torch.tensor(values[start : start + step], device=device))
        yield logits.cpu()


def all_logits(model: nn.Module, values: np.ndarray) -> Tensor:
    """Return `head_logits` for a few rows."""
    return torch.cat(list(logit_blocks(model, values)))
