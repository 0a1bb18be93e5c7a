"""Any ordinary picture as upright 8-bit RGB.

A model gets the pixels that transformers' `pipeline` would give it, so that a run's scores hold in use. `pipeline`
drops transparency and clips deep pixels. An image that loses its picture so is refused.
"""

import hashlib
import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageStat

from hf_divbias.disk import staged
from hf_divbias.errors import UserError, first_line

MOST_PIXELS = 150_000_000
ENDINGS = (".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif")
NOT_AN_IMAGE = "it is not an image of a kind that can be read (JPEG, PNG, GIF, BMP, TIFF, WebP, AVIF, PPM)"

_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
_LEAST_CONTRAST = 0.1  # Of what a transparent image has on white.
CONVERT = (
    "Convert such images to 8-bit RGB, here and wherever the model is used: "
    "python -m hf_divbias.data.flatten FOLDER NEW_FOLDER"
)

Stored = dict[str, Any]
"""An image as `datasets` stores it: its `bytes`, or else its `path`."""


class LostPictureError(UserError):
    """An image whose content `pipeline` would lose by dropping its transparency or clipping its pixels."""


def is_plain(image: Image.Image) -> bool:
    """Say, from its header, whether an image has neither transparency nor more than 8 bits."""
    return not (_is_deep(image) or image.has_transparency_data)


def as_pipeline_reads(image: Image.Image) -> Image.Image:
    """Return the RGB pixels that `pipeline` takes from an upright image, unless they have lost the picture."""
    if loss := _loss(image):
        raise LostPictureError(loss)
    return image if image.mode == "RGB" else image.convert("RGB")


def to_rgb(image: Image.Image) -> Image.Image:
    """Return an image as a viewer shows it: deep pixels scaled down, and transparent ones laid on white."""
    if _is_deep(image):
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        deep = image.mode.startswith("I;16") or values.max() > 255
        top = 65535 if deep else 1 if image.mode == "F" and values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / top)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def thumbnail(stored: Stored, side: int) -> Image.Image:
    """Return a copy that fits into a square."""
    with open_image(stored) as image:
        image.draft(None, (side, side))
        small = to_rgb(ImageOps.exif_transpose(image))
    small.thumbnail((side, side))
    return small


def encoded(image: Image.Image, kind: str = "PNG") -> bytes:
    """Return the bytes of an image file."""
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=90)
    return buffer.getvalue()


def image_file(stored: Stored, folder: Path) -> Path:
    """Return the file that an image lies in. If it has none, write one into `folder`, named after its content."""
    if stored["bytes"] is None:
        return Path(stored["path"])
    with open_image(stored) as image:
        path = folder.absolute() / f"{hashlib.sha256(stored['bytes']).hexdigest()[:16]}.{str(image.format).lower()}"
    with staged(path) as draft:
        draft.write_bytes(stored["bytes"])
    return path


def is_image(path: Path) -> bool:
    """Say whether a file is an image, by its ending or else by its first bytes."""
    return path.suffix.lower() in ENDINGS or fault_of({"bytes": None, "path": str(path)}, decode=False) != NOT_AN_IMAGE


def fault_of(stored: Stored, decode: bool = True) -> str | None:
    """Say why an image cannot be used, if it cannot. Its size is checked before any pixel is read."""
    try:
        with open_image(stored) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            if decode:
                image.draft(None, (1, 1))
                ImageOps.exif_transpose(image, in_place=True)
                return _loss(image)
    except Image.DecompressionBombError:
        return f"it has more than {MOST_PIXELS:,} pixels; scale it down"
    except FileNotFoundError:
        return "there is no such file"
    except Image.UnidentifiedImageError:
        return NOT_AN_IMAGE
    except Exception as error:  # Decoders raise anything from SyntaxError to struct.error.
        return f"it is broken ({first_line(error)})"
    return None


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _loss(image: Image.Image) -> str | None:
    """Say how `convert("RGB")` loses the picture, if it does."""
    if _is_deep(image):
        top = np.nan_to_num(np.asarray(image)).max()
        if top > 255 or (image.mode == "F" and 0 < top <= 1):
            return f"it has more than 8 bits to a pixel, which transformers' pipeline would clip. {CONVERT}"
    elif image.has_transparency_data:
        full = image.convert("RGBA")
        if _contrast(full.convert("RGB")) < _LEAST_CONTRAST * _contrast(to_rgb(full)):
            return f"its picture lies in its transparency, which transformers' pipeline would drop. {CONVERT}"
    return None


def _contrast(image: Image.Image) -> float:
    return max(ImageStat.Stat(image).stddev)


def open_image(stored: Stored) -> Image.Image:
    """Read an image's header, if it is of a format that is safe to decode."""
    Image.init()
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # Our own limit holds.
    source = stored["path"] if stored["bytes"] is None else io.BytesIO(stored["bytes"])
    return Image.open(source, formats=[kind for kind in _FORMATS if kind in Image.OPEN])
