"""Images and their folders, as people keep them."""

import numpy as np
import pytest
from PIL import Image

from hf_divbias.data import images
from hf_divbias.data.files import FileReader
from hf_divbias.data.rows import Preprocessor
from hf_divbias.errors import UserError
from hf_divbias.models.backbones import pixel_processor

GREY = np.kron([[40, 90], [140, 190]], np.ones((8, 8))).astype(np.uint8)


def put(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(GREY).save(root / name, "PNG")


def labels(found):
    return found.rows.features["label"].int2str(found.rows["label"][:])


def test_every_kind_of_image_reaches_the_model_as_the_same_pixels(tmp_path):
    grey, turned = Image.fromarray(GREY), Image.Exif()
    turned[0x0112] = 6
    grey.save(tmp_path / "grey.png")
    grey.convert("RGB").quantize(4).save(tmp_path / "palette.gif")
    grey.convert("RGBA").save(tmp_path / "alpha.PNG")
    grey.convert("CMYK").save(tmp_path / "print.JPG", quality=100)
    grey.rotate(90).save(tmp_path / "turned.jpeg", quality=100, exif=turned)
    grey.save(tmp_path / "wrong.jpg", "PNG")
    grey.save(tmp_path / "no ending", "BMP")
    for name in ("deep.png", "deep.tif"):
        Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / name)
    for stray in (".DS_Store", "._grey.png", "Thumbs.db", "notes.txt"):
        (tmp_path / stray).write_text("stray")
    rows = FileReader().read(tmp_path, "none").rows
    pixels = Preprocessor(pixel_processor((3, 16, 16)), ("image",), "image")(list(rows))["pixel_values"]
    np.testing.assert_allclose(pixels * 255, np.broadcast_to(GREY, (9, 3, 16, 16)), atol=2)


def test_transparent_pixels_are_white():
    assert images.to_rgb(Image.new("RGBA", (1, 1), (0, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)


def test_a_class_may_be_called_train(tmp_path):
    put(tmp_path, "train/1.png", "test/1.png", "bus/1.png")
    assert labels(FileReader().read(tmp_path)) == ["bus", "test", "train"]


def test_folders_by_environment_and_class(tmp_path):
    put(tmp_path, "land/Cat/1.png", "land/dog/1.png", "sea/cat/1.png", "sea/cat/2.png")
    found = FileReader().read(tmp_path)
    assert labels(found) == ["cat", "dog", "cat", "cat"]
    assert found.rows["environment"] == ["land", "land", "sea", "sea"]


def test_a_table_lists_images_from_its_own_folder(tmp_path):
    put(tmp_path, "photos/a.png", "photos/b.png")
    (tmp_path / "list.csv").write_text("Shot;label\nphotos/a.png;x\nphotos\\b.png;y\n")
    assert [image.size for image in FileReader().read(tmp_path / "list.csv").rows["Shot"]] == [(16, 16)] * 2


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["1.png", "2.png"], "in no folder of a class"),
        (["train/a/1.png", "test/a/1.png"], "holds the splits"),
        (["cat/may/1.png", "dog/june/1.png"], "not environments"),
        (["a/1.png", "b/1.png", "loose.png"], "loose.png lies 0 folders deep"),
    ],
)
def test_an_unclear_layout_is_named(tmp_path, names, words):
    put(tmp_path, *names)
    with pytest.raises(UserError, match=words):
        FileReader().read(tmp_path)


def test_broken_images_are_named_or_skipped(tmp_path):
    put(tmp_path, "a/1.png", "b/1.png")
    (tmp_path / "a/empty.jpg").touch()
    Image.effect_noise((99, 99), 50).save(cut := tmp_path / "b/cut.jpg")
    cut.write_bytes(cut.read_bytes()[:2000])
    with pytest.raises(UserError, match=r"(?s)a/empty.jpg: it is not an image.*b/cut.jpg: it is broken"):
        FileReader().read(tmp_path)
    reader = FileReader(skip_bad_rows=True)
    assert (labels(reader.read(tmp_path)), len(reader.left_out)) == (["a", "b"], 2)


def test_an_image_past_the_limit_is_refused(tmp_path, monkeypatch):
    put(tmp_path, "1.png")
    monkeypatch.setattr(images, "MOST_PIXELS", 255)
    with pytest.raises(UserError, match="more than 255 pixels"):
        FileReader().read(tmp_path, "none")
