"""Which heads behave alike, and what each looks at."""

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor, nn

from hf_divbias.models.bank import apply_head
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.models.values import all_logits
from hf_divbias.storage.rows import WordProbes

MOST_GROUPS = 6
ALIKE = 0.15  # Groups are joined while their heads differ on at most this share of the rows, on average.


def disagreements(predictions: np.ndarray) -> np.ndarray:
    """Return the share of rows on which two heads differ, (heads, heads), given classes as (heads, rows)."""
    return np.array([(predictions != head).mean(1) for head in predictions])


def group_heads(distances: np.ndarray) -> list[list[int]]:
    """Return the indices of the heads in each group, the most typical first. The control's group leads."""
    if len(distances) < 2:
        return [[0]]
    tree = linkage(squareform(distances), "average")
    numbers = fcluster(tree, ALIKE, "distance")
    if numbers.max() > MOST_GROUPS:
        numbers = fcluster(tree, MOST_GROUPS, "maxclust")
    groups = [np.flatnonzero(numbers == number) for number in np.unique(numbers)]
    groups.sort(key=lambda group: (group[0] != 0, -len(group)))
    return [group[distances[np.ix_(group, group)].sum(1).argsort(kind="stable")].tolist() for group in groups]


def word_effects(model: nn.Module, probes: WordProbes) -> tuple[list[str], np.ndarray]:
    """Return words, and how much each raises every centred logit on average, (words, heads, classes)."""
    changes = (all_logits(model, probes.values[:, 0]) - all_logits(model, probes.values[:, 1])).numpy()
    changes, owners = changes - changes.mean(-1, keepdims=True), np.array(probes.words)
    words = list(dict.fromkeys(probes.words))
    return words, np.array([changes[owners == word].mean(0) for word in words])


@torch.enable_grad()
def pixel_map(model: MultiHeadModel, head: str, features: np.ndarray) -> np.ndarray:
    """Return the mean size of a head's input gradient on raw pixels, times how much each varies, (height, width)."""
    pixels = torch.tensor(features, device=model.device, requires_grad=True)
    logits = apply_head(model.head(head), pixels, model.config.negative_slope)
    (slopes,) = torch.autograd.grad(_margins(logits).sum(), pixels)
    sizes = slopes.abs().mean(0) * pixels.detach().std(0, correction=0)
    return sizes.view(model.config.pixel_shape).mean(0).cpu().numpy()


def _margins(logits: Tensor) -> Tensor:
    return logits.amax(-1) - logits.mean(-1)
