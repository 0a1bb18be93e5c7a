"""Run an image processor on a batch, with short cuts that give exactly its values."""

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers import BaseImageProcessor
from transformers.image_processing_backends import TorchvisionBackend

_LARGE = 2**18  # Pixels. From here on, the copies that a processor makes cost more than its resizing.
_STRIP = 64  # Lines, which stay in the CPU's cache while they are copied.


def pixel_inputs(processor: BaseImageProcessor, images: list[Image]) -> dict[str, Tensor]:
    """Return a model's inputs for RGB images. For most that is `pixel_values`, (images, channels, height, width)."""
    if any("transparency" in image.info for image in images):  # A colour key, which some processors lay on white.
        return dict(processor(images, return_tensors="pt"))
    kind = type(processor).__name__
    if kind == "TimmWrapperImageProcessor":
        steps = getattr(processor.val_transforms, "transforms", [])
        if [type(step).__name__ for step in steps[-2:]] == ["MaybeToTensor", "Normalize"]:
            for step in steps[:-2]:
                images = [step(image) for image in images]
            return {"pixel_values": _normalised(_stacked(images), steps[-1].mean, steps[-1].std)}
    if kind == "ViTImageProcessor" and processor.do_rescale and not processor.do_normalize:
        idle = not (processor.do_center_crop or processor.do_pad)
        if idle and {image.size for image in images} == {(processor.size.get("width"), processor.size.get("height"))}:
            return {"pixel_values": _stacked(images).permute(0, 3, 1, 2) * processor.rescale_factor}
    if _resizes_first(processor) and any(image.width * image.height > _LARGE for image in images):
        small = [processor.resize(_as_tensor(image), processor.size, processor.resample) for image in images]
        return dict(processor(small, do_resize=False, input_data_format="channels_first", return_tensors="pt"))
    return dict(processor(images, return_tensors="pt"))


def in_quickest_layout(pixels: Tensor) -> Tensor:
    """Put the channels last in memory: convolutions follow their input's layout, and are quickest in that one.

    Not on a machine with Apple's MPS, whose batch norm fails or gives wrong gradients for it (pytorch/pytorch#175189).
    """
    plain = pixels.ndim != 4 or torch.backends.mps.is_available()
    return pixels.contiguous(memory_format=torch.contiguous_format if plain else torch.channels_last)


def _resizes_first(processor: BaseImageProcessor) -> bool:
    """Say whether the processor takes the usual steps, which begin with a plain resizing."""
    steps = ("process_image", "_preprocess_image_like_inputs", "_preprocess", "resize")
    usual = all(getattr(type(processor), name, None) is getattr(TorchvisionBackend, name, object) for name in steps)
    return usual and bool(processor.do_resize)


def _as_tensor(image: Image) -> Tensor:
    """Return (channels, height, width) with the channels last in memory, which torch resizes without a copy."""
    values = np.empty((image.height, image.width, 3), dtype=np.uint8)
    for top in range(0, image.height, _STRIP):
        values[top : top + _STRIP] = np.asarray(image.crop((0, top, image.width, min(top + _STRIP, image.height))))
    return torch.from_numpy(values).permute(2, 0, 1)


def _stacked(images: list[Image]) -> Tensor:
    return torch.from_numpy(np.stack([*map(np.asarray, images)]))


def _normalised(pixels: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """Work on whole lines of (images, height, width, channels), which spares a change of layout there and back."""
    mean, deviation = (torch.as_tensor(one).float().expand(pixels.shape[2:]).flatten() for one in (mean, deviation))
    return pixels.flatten(2).float().div_(255).sub_(mean).div_(deviation).view(pixels.shape).permute(0, 3, 1, 2)
