"""Many images on one page, under their numbers."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

from hf_divbias.data.images import Stored, thumbnail

_SIDE, _CAPTION, _GAP, _ACROSS = 224, 26, 12, 6


def contact_sheet(images: Sequence[Stored]) -> Image.Image:
    """Return the sheet. The numbers start at 1."""
    across, width, height = min(_ACROSS, len(images)), _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    sheet = Image.new("RGB", (across * width + _GAP, -(-len(images) // across) * height + _GAP), "#eeeeee")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(20)
    for index, image in enumerate(images):
        left, top = _GAP + index % across * width, _GAP + index // across * height
        draw.text((left, top), str(index + 1), "black", font)
        enlarged = ImageOps.contain(thumbnail(image, _SIDE), (_SIDE, _SIDE), Image.Resampling.NEAREST)
        sheet.paste(enlarged, (left, top + _CAPTION))
    return sheet
