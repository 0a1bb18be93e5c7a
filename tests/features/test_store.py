import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from datasets import Dataset, Image
from PIL.Image import new as new_image

from hf_divbias import MultiHeadModel
from hf_divbias.data.rows import Preprocessor, RawRows
from hf_divbias.features.store import FeatureStore, feature_statistics
from hf_divbias.models.checkpoints import load_processor, pixel_processor
from tests.tiny import CLASSES, image_rows, text_rows

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def bert(models):
    return MultiHeadModel.from_backbone(models("bert"), labels=CLASSES)


@pytest.fixture
def source(models):
    def rows(seed=0, max_length=None):
        return RawRows(
            text_rows(150, seed), Preprocessor(load_processor(models("bert"), max_length), ("text",), "text")
        )

    return rows


def extract(model, rows, precision="auto"):
    store = FeatureStore(model, 2, precision, quiet=True)
    return store.features(rows, "train"), store.rows_extracted


def test_features_are_in_the_rows_order_and_extracted_once(bert, source):
    features, extracted = extract(bert, source())
    np.testing.assert_allclose(features, bert.encode(**source().inputs(range(150))).detach(), atol=1e-5)
    assert extracted == 150
    bert.backbone.register_forward_pre_hook(lambda *_: pytest.fail("The backbone ran."))
    again, extracted = extract(bert, source())
    assert extracted == 0
    assert isinstance(again.base, np.memmap)
    np.testing.assert_array_equal(again, features)


def test_the_key_covers_data_preprocessing_precision_and_weights(bert, source):
    extract(bert, source())
    assert extract(bert, source(seed=1))[1] == 150
    assert extract(bert, source(max_length=6))[1] == 150
    assert extract(bert, source(), "bfloat16")[1] == 150
    with torch.no_grad():
        next(bert.backbone.parameters())[5, 0] += 1e-3
    assert extract(bert, source())[1] == 150


def test_the_key_covers_the_content_of_image_files(tmp_path):
    model = MultiHeadModel.from_backbone(None, labels=CLASSES, pixel_shape=(1, 2, 2))
    files = Dataset.from_dict({"image": [str(tmp_path / "a.png")]}).cast_column("image", Image())
    for grey in (0, 255):
        new_image("L", (2, 2), grey).save(tmp_path / "a.png")
        features, _ = extract(model, RawRows(files, Preprocessor(pixel_processor((1, 2, 2)), ("image",), "image")))
        np.testing.assert_allclose(features, grey / 255)


def test_a_half_written_entry_is_continued_from_its_last_whole_block(bert, source, cache):
    whole = extract(bert, source())[0].copy()
    (entry,) = cache.glob("features/*.f32")
    entry.with_suffix(".partial").write_bytes(entry.read_bytes()[: 70 * 16 * 4] + b"\xff" * 7)
    entry.unlink()
    features, extracted = extract(bert, source())
    assert extracted == 150 - 64
    np.testing.assert_array_equal(features, whole)


def test_two_runs_share_one_extraction(bert, source):
    with ThreadPoolExecutor(2) as pool:
        (first, one), (second, other) = pool.map(lambda rows: extract(bert, rows), [source(), source()])
    assert sorted([one, other]) == [0, 150]
    np.testing.assert_array_equal(first, second)


def test_workers_make_the_next_batches_while_the_backbone_runs(models):
    model = MultiHeadModel.from_backbone(models("vit"), labels=CLASSES)
    rows = RawRows(image_rows(7), Preprocessor(load_processor(models("vit")), ("image",), "image"))
    expected, inputs, third_begun = model.encode(**rows.inputs(range(7))).detach(), rows.inputs, threading.Event()
    rows.inputs = lambda indices: (4 in indices and third_begun.set(), inputs(indices))[1]
    model.backbone.register_forward_pre_hook(lambda *_: None if third_begun.wait(30) else pytest.fail("None is ahead."))
    features = FeatureStore(model, 2, "auto", quiet=True, workers=2).features(rows, "train")
    np.testing.assert_allclose(features, expected, atol=1e-5)


def test_statistics_are_those_of_all_rows():
    features = np.random.default_rng(0).normal(100, 3, (3000, 500)).astype(np.float32)
    mean, variance = feature_statistics(features)
    np.testing.assert_allclose(mean, features.mean(0, dtype=float))
    assert variance == pytest.approx(features.var(0, dtype=float).mean())


def test_an_image_meets_a_backbone_once_whatever_the_split(models, cache):
    model = MultiHeadModel.from_backbone(models("timm"), labels=CLASSES)
    preprocessor, images = Preprocessor(load_processor(models("timm")), ("image",), "image"), image_rows(90)
    extract(model, RawRows(images.select(range(0, 90, 3)), preprocessor))
    rows = RawRows(images.select(range(89, -1, -1)), preprocessor)
    features, extracted = extract(model, rows)
    assert extracted == 60
    np.testing.assert_allclose(features, model.encode(**rows.inputs(range(90))).detach(), atol=1e-5)
    assert extract(model, RawRows(images, preprocessor))[1] == 0
    assert extract(model, RawRows(images, preprocessor), "bfloat16")[1] == 90
    for entry in cache.glob("features/*.f32"):
        entry.unlink()
    assert extract(model, rows)[1] == 90


@pytest.mark.parametrize("shape", [(3, 12, 12), (3, 6, 12)])
def test_raw_pixels_are_what_the_exported_processor_gives(shape):
    images, processor = image_rows(5)["image"][:], pixel_processor(shape)
    found = Preprocessor(processor, ("image",), "image").encode({"image": images})["pixel_values"]
    assert torch.equal(found, processor(images, return_tensors="pt")["pixel_values"])


@pytest.mark.parametrize("kind", ["timm", "vit"])
def test_a_backbones_pixels_are_what_its_processor_gives(models, kind):
    processor, images = load_processor(models(kind)), [row["image"] for row in image_rows(3)]
    images[1] = images[1].resize((40, 17))
    ours = Preprocessor(processor, ("image",), "image").encode({"image": images})["pixel_values"]
    assert torch.equal(ours, processor(images, return_tensors="pt")["pixel_values"])
