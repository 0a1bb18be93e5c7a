"""Trained models read images as they did in training."""

import json
import tarfile

import pytest
import torch
from PIL import Image

from hf_divbias import MultiHeadModel
from hf_divbias.data.rows import Preprocessor
from hf_divbias.hub.export import save_model
from hf_divbias.models.checkpoints import load_classifier, load_processor
from hf_divbias.models.saved import load_trained
from hf_divbias.prediction.classifier import Classifier
from hf_divbias.settings.declarations import Reading
from tests.frozen.freeze import ROOT_MARK
from tests.tiny import CLASSES, ROOT


def opened(folder):
    classifier = Classifier(str(folder), Reading())
    return classifier.model, classifier.processor


def lays_on_white(folder, processor=None):
    preprocessor = Preprocessor(processor or opened(folder)[1], ("image",), "image")
    pixels = preprocessor.encode({"image": [Image.new("RGBA", (4, 4)), Image.new("RGB", (4, 4), "white")]})
    return torch.equal(*pixels["pixel_values"])


def test_a_run_of_format_1_still_lays_images_on_white_after_it_is_saved_again(tmp_path):
    with tarfile.open(ROOT / "tests/frozen/version-1.tar.xz") as archive:
        archive.extractall(tmp_path, [one for one in archive if one.name.startswith("pixels/")], filter="data")
    (recipe := tmp_path / "pixels/run.yaml").write_text(recipe.read_text().replace(ROOT_MARK, str(tmp_path)))
    heads, processor = load_trained(str(tmp_path / "pixels/heads"))
    save_model(heads.single_head(), processor, tmp_path / "again")
    assert all(lays_on_white(tmp_path / folder) for folder in ("pixels/heads", "pixels/model", "again"))


@pytest.mark.parametrize("kind", ["timm", "vit"])
def test_a_stock_export_of_format_1_is_known_by_its_card(models, tmp_path, kind):
    save_model(load_classifier(models(kind), CLASSES)[0], load_processor(models(kind)), tmp_path / "old")
    card, config = tmp_path / "old/README.md", tmp_path / "old/config.json"
    card.write_text("---\ntags:\n- hf-divbias\n---\n")
    assert not lays_on_white(tmp_path / "old")
    config.write_text(json.dumps({k: v for k, v in json.loads(config.read_text()).items() if k != "image_reading"}))
    assert lays_on_white(tmp_path / "old")
    save_model(*opened(tmp_path / "old"), tmp_path / "again")
    assert lays_on_white(tmp_path / "again")
    assert not lays_on_white(None, load_processor(str(tmp_path / "again")))
    card.write_text("---\ntags: [vision\n---\n")
    assert not lays_on_white(tmp_path / "old")


def test_new_heads_read_images_as_pipeline_does(models, tmp_path):
    MultiHeadModel.from_backbone(models("vit"), labels=CLASSES, num_heads=1).save_pretrained(tmp_path)
    load_processor(models("vit")).save_pretrained(tmp_path)
    assert not lays_on_white(tmp_path)
