"""Random changes to training images: the crop, flip, colour jitter and grey of domain-generalisation studies."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

_AREA, _STRETCH, _JITTER, _GREY = 0.7, 4 / 3, 0.3, 0.1
_LONGEST_SIDE = 640  # Larger pictures are scaled down in passing, as the processor would do afterwards.


def augmented(images: Sequence[Image.Image], seeds: Sequence[int]) -> list[Image.Image]:
    """Return changed copies of RGB images. They depend on `seeds` alone, so a resumed run sees the same ones."""
    from torchvision.transforms import v2

    change = v2.Compose([v2.RandomHorizontalFlip(), v2.ColorJitter(*[_JITTER] * 4), v2.RandomGrayscale(_GREY)])
    rng = np.random.default_rng(list(seeds))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**63)))
        return [change(_cropped(image, rng)) for image in images]


def _cropped(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Stretch a random part over the whole frame, whatever its shape."""
    area = rng.uniform(_AREA, 1)
    stretch = math.exp(rng.uniform(-1, 1) * math.log(min(_STRETCH, 1 / area)))
    size = np.array(image.size)
    part = size * np.sqrt([area * stretch, area / stretch]).clip(max=1)
    corner = rng.uniform(size=2) * (size - part)
    width, height = np.ceil(size * min(1, _LONGEST_SIDE / size.max())).astype(int).tolist()
    box = (*corner.tolist(), *np.minimum(corner + part, size).tolist())
    return image.resize((width, height), Image.Resampling.BILINEAR, box)
