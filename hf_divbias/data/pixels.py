"""Run an image processor on a batch, with short cuts that give exactly its values."""

from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor


def pixel_batch(processor: Any, images: list[Image]) -> Tensor:
    """Return the pixel values of RGB images, (images, channels, height, width)."""
    kind = type(processor).__name__
    if kind == "TimmWrapperImageProcessor":
        steps = getattr(processor.val_transforms, "transforms", [])
        if [type(step).__name__ for step in steps[-2:]] == ["MaybeToTensor", "Normalize"]:
            for step in steps[:-2]:
                images = [step(image) for image in images]
            return _normalised(_stacked(images), steps[-1].mean, steps[-1].std)
    if kind == "ViTImageProcessor" and processor.do_rescale and not processor.do_normalize:
        idle = not (processor.do_center_crop or processor.do_pad)
        if idle and {image.size for image in images} == {(processor.size.get("width"), processor.size.get("height"))}:
            return _stacked(images).permute(0, 3, 1, 2) * processor.rescale_factor
    return processor(images, return_tensors="pt")["pixel_values"]


def _stacked(images: list[Image]) -> Tensor:
    return torch.from_numpy(np.stack([*map(np.asarray, images)]))


def _normalised(pixels: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """Work on whole lines of (images, height, width, channels), which spares a change of layout there and back."""
    mean, deviation = (torch.as_tensor(one).float().expand(pixels.shape[2:]).flatten() for one in (mean, deviation))
    return pixels.flatten(2).float().div_(255).sub_(mean).div_(deviation).view(pixels.shape).permute(0, 3, 1, 2)
