"""Copy a folder, with its transparent and 16-bit images turned into 8-bit RGB under the same names.

python -m hf_divbias.data.flatten FOLDER NEW_FOLDER
"""

import argparse
import shutil
from pathlib import Path

from PIL import ImageOps

from hf_divbias.data.images import is_plain, open_image, to_rgb


def flatten_folder(source: Path, destination: Path) -> None:
    """Make `destination`, which must not exist. Other files are copied, so tables that list the images stay valid."""
    shutil.copytree(source, destination, copy_function=_copy)


def _copy(source: str, destination: str) -> None:
    try:
        with open_image({"bytes": None, "path": source}) as image:
            flat = None if is_plain(image) else to_rgb(ImageOps.exif_transpose(image))
    except OSError:  # No image, or a broken one, which the reader will name.
        flat = None
    if flat is None:
        shutil.copyfile(source, destination)
    else:
        flat.save(destination, "TIFF" if image.format == "TIFF" else "PNG")  # Readers go by the content.


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m hf_divbias.data.flatten", description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("new_folder", type=Path)
    paths = parser.parse_args()
    if not paths.folder.is_dir() or paths.new_folder.exists():
        parser.error("folder must exist, and new_folder must not.")
    flatten_folder(paths.folder, paths.new_folder)
