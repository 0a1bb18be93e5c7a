"""Find the training images that have another class's background, by the audit's regions."""

import logging
from collections.abc import Callable

import numpy as np
import torch

from hf_divbias.auditing.regions import Region, with_regions
from hf_divbias.auditing.sample import MOST_IMAGES, Sample
from hf_divbias.auditing.search import correlated_cues
from hf_divbias.heads.control import rare_classes_first
from hf_divbias.training.clusters import MAX_FAILING

logger = logging.getLogger(__name__)

_LEAST_CORRELATION = 0.4  # Of the strongest background with its class.


def background_errors(
    sample_at: Callable[[np.ndarray], Sample], labels: np.ndarray, device: torch.device
) -> np.ndarray | None:
    """Return a mask, (rows,), of the images in which backgrounds point to another class, or None if they are no cue.

    Args:
        sample_at: Returns the labelled images at some indices. The regions are found in 2,000 of them.
    """
    order, failed = rare_classes_first(labels), np.zeros(len(labels), dtype=bool)
    first, *others = (order[start : start + MOST_IMAGES] for start in range(0, len(order), MOST_IMAGES))
    if (sample := with_regions(sample_at(first), device)).patch_reader is None:
        return None
    logger.info("Looking for backgrounds that go with a class.")
    found = correlated_cues([Region], sample, labels[first])[0]
    found = [one for one in found if isinstance(one.cue, Region) and one.cue.is_background]
    if not found or found[0].correlation.strength < _LEAST_CORRELATION:
        return None
    regions = [one.cue for one in found if isinstance(one.cue, Region)]
    failed[first] = _errors(regions, sample, labels[first], labels.max() + 1)
    if np.mean([failed[first][labels[first] == label].mean() for label in np.unique(labels)]) > MAX_FAILING:
        return None
    for part in others:
        failed[part] = _errors(regions, sample_at(part), labels[part], labels.max() + 1)
    return failed


def _errors(regions: list[Region], sample: Sample, labels: np.ndarray, classes: int) -> np.ndarray:
    """An image fails if another class's backgrounds cover more of it, or if its class has some and it shows none."""
    areas = np.zeros((len(labels), classes))
    for region in regions:
        areas[:, region.label] += region.areas(sample)
    own = areas[np.arange(len(labels)), labels]
    return (own < areas.max(1)) | ((own == 0) & np.isin(labels, [region.label for region in regions]))
