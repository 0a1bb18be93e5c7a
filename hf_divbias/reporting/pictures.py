"""Pictures inside a page."""

import base64

import numpy as np
from PIL import Image

from hf_divbias.data.images import encoded

_HEAT = np.array([[0, 0, 4], [87, 16, 110], [188, 55, 84], [249, 142, 9], [252, 255, 164]])


def heat_colours(levels: np.ndarray) -> np.ndarray:
    """Return (height, width, 3) for levels from 0, which is black, to 1, which is pale yellow."""
    return np.stack([np.interp(levels, np.linspace(0, 1, len(_HEAT)), channel) for channel in _HEAT.T], axis=-1)


def picture_uri(pixels: np.ndarray) -> str:
    """Return a data URI of (height, width, 3) values from 0 to 255."""
    return file_uri(encoded(Image.fromarray(pixels.astype(np.uint8)), "JPEG" if max(pixels.shape) > 64 else "PNG"))


def file_uri(content: bytes) -> str:
    """Return a data URI of a PNG or JPEG file."""
    kind = "png" if content.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
