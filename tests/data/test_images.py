"""Images and their folders, as people keep them."""

import threading

import numpy as np
import pytest
import torch
from datasets import Dataset
from datasets import Image as ImageColumn
from PIL import Image
from transformers import BitImageProcessor
from transformers.image_utils import load_image

from hf_divbias.data import images
from hf_divbias.data.files import FileReader
from hf_divbias.data.flatten import flatten_folder
from hf_divbias.data.rows import Preprocessor, RawRows, require_usable_images
from hf_divbias.errors import UserError
from hf_divbias.models.checkpoints import load_processor, pixel_processor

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
        Image.fromarray(GREY.astype(np.uint16)).save(tmp_path / name)
    for stray in (".DS_Store", "._grey.png", "Thumbs.db", "notes.txt"):
        (tmp_path / stray).write_text("stray")
    rows = FileReader().read(tmp_path, "none").rows
    pixels = Preprocessor(pixel_processor((3, 16, 16)), ("image",), "image")(list(rows))["pixel_values"]
    np.testing.assert_allclose(pixels * 255, np.broadcast_to(GREY, (9, 3, 16, 16)), atol=2)


def files(*paths):
    return Dataset.from_dict({"image": list(map(str, paths))}).cast_column("image", ImageColumn())


def read(processor, *paths):
    return RawRows(files(*paths), Preprocessor(processor, ("image",), "image")).inputs(range(len(paths)))[
        "pixel_values"
    ]


def in_pipeline(processor, *paths):
    return torch.cat([processor(load_image(str(path)), return_tensors="pt")["pixel_values"] for path in paths])


def test_transparent_images_are_read_as_pipeline_reads_them(models, tmp_path):
    clear = np.where(GREY > 100, 255, 0).astype(np.uint8)
    Image.fromarray(np.dstack([GREY, GREY.T, GREY, clear])).save(tmp_path / "cut-out.png")
    Image.fromarray(np.dstack([GREY, clear])).save(tmp_path / "grey.png")
    Image.fromarray(GREY).convert("P").save(tmp_path / "palette.gif", transparency=40)
    Image.fromarray(GREY).convert("RGB").save(tmp_path / "keyed.png", transparency=(40, 40, 40))
    assert len(FileReader().read(tmp_path, "none").rows) == 4
    for processor in (pixel_processor((3, 16, 16)), load_processor(models("vit")), load_processor(models("timm"))):
        for path in tmp_path.iterdir():
            assert torch.equal(read(processor, path), in_pipeline(processor, path))


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("ink.png", np.dstack([0 * GREY] * 3 + [255 - GREY]), "lies in its transparency"),
        ("scan.png", GREY.astype(np.uint16) * 257, "more than 8 bits"),
        ("scan.tif", GREY.astype(np.float32) / 255, "more than 8 bits"),
    ],
)
def test_an_image_that_pipeline_would_not_see_is_refused_until_it_is_converted(tmp_path, name, values, words):
    put(tmp_path, "old/plain.png")
    Image.fromarray(values).save(path := tmp_path / "old" / name)
    processor, message = pixel_processor((3, 16, 16)), f"{words}.*python -m hf_divbias.data.flatten"
    with pytest.raises(UserError, match=f"{name}: .*{message}"):
        FileReader().read(tmp_path / "old", "none")
    with pytest.raises(UserError, match=f"row 1 of test .*{message}"):
        require_usable_images(files(tmp_path / "old/plain.png", path), "image", "test")
    with pytest.raises(UserError, match=f"row 1 .*{message}"):
        read(processor, tmp_path / "old/plain.png", path)
    flatten_folder(tmp_path / "old", tmp_path / "new")
    pixels = in_pipeline(processor, tmp_path / "new/plain.png", tmp_path / "new" / name)
    np.testing.assert_allclose(pixels * 255, np.broadcast_to(GREY, (2, 3, 16, 16)), atol=1)


@pytest.mark.parametrize("kind", ["timm", "vit", "bit"])
def test_large_images_are_decoded_in_threads_to_the_pixels_of_pipeline(models, tmp_path, monkeypatch, kind):
    turned, paths = Image.Exif(), [tmp_path / f"{number}.jpg" for number in range(3)]
    turned[0x0112] = 6
    for path, size in zip(paths, [(801, 603), (40, 50), (640, 700)], strict=True):
        Image.merge("RGB", [Image.effect_noise(size, 60) for _ in range(3)]).save(path, exif=turned)
    processor = BitImageProcessor() if kind == "bit" else load_processor(models(kind))
    expected, together, rgb = in_pipeline(processor, *paths), threading.Barrier(3, timeout=30), Preprocessor.rgb
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(Preprocessor, "rgb", lambda self, image: (together.wait(), rgb(self, image))[1])
    assert torch.equal(read(processor, *paths), expected)


@pytest.mark.parametrize("mps", [False, True])
def test_channels_come_last_except_where_there_is_mps(models, tmp_path, monkeypatch, mps):
    put(tmp_path, "1.png")
    processor = load_processor(models("timm"))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert read(processor, tmp_path / "1.png").is_contiguous() == mps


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
