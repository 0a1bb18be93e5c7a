"""Any ordinary picture as upright 8-bit RGB."""

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from hf_divbias.errors import first_line

MOST_PIXELS = 150_000_000
ENDINGS = (".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif")
NOT_AN_IMAGE = "it is not an image of a kind that can be read (JPEG, PNG, GIF, BMP, TIFF, WebP, AVIF, PPM)"

_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")

Stored = dict[str, Any]
"""An image as `datasets` stores it: its `bytes`, or else its `path`."""


def to_rgb(image: Image.Image) -> Image.Image:
    """Scale deep pixels down and lay transparent ones on white. `convert` would clip the first and blacken the rest."""
    if image.mode.startswith("I") or image.mode == "F":
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        deep = image.mode.startswith("I;16") or values.max() > 255
        top = 65535 if deep else 1 if image.mode == "F" and values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / top)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def thumbnail(stored: Stored, side: int) -> Image.Image:
    """Return a copy that fits into a square."""
    with _open(stored) as image:
        image.draft(None, (side, side))
        small = to_rgb(ImageOps.exif_transpose(image))
    small.thumbnail((side, side))
    return small


def encoded(image: Image.Image, kind: str = "PNG") -> bytes:
    """Return the bytes of an image file."""
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=90)
    return buffer.getvalue()


def is_image(path: Path) -> bool:
    """Go by the ending or, where that is none of an image's, by the first bytes."""
    return path.suffix.lower() in ENDINGS or fault_of({"bytes": None, "path": str(path)}, decode=False) != NOT_AN_IMAGE


def fault_of(stored: Stored, decode: bool = True) -> str | None:
    """Say why an image cannot be used, if it cannot. Its size is checked before any pixel is read."""
    try:
        with _open(stored) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            if decode:
                image.draft(None, (1, 1))
                ImageOps.exif_transpose(image, in_place=True)
    except Image.DecompressionBombError:
        return f"it has more than {MOST_PIXELS:,} pixels; scale it down"
    except FileNotFoundError:
        return "there is no such file"
    except Image.UnidentifiedImageError:
        return NOT_AN_IMAGE
    except Exception as error:  # Decoders raise anything from SyntaxError to struct.error.
        return f"it is broken ({first_line(error)})"
    return None


def _open(stored: Stored) -> Image.Image:
    Image.init()
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # Our own limit holds.
    source = stored["path"] if stored["bytes"] is None else io.BytesIO(stored["bytes"])
    return Image.open(source, formats=[kind for kind in _FORMATS if kind in Image.OPEN])
