"""An audit numbers its findings, such as regions, and a repair ignores them by their numbers."""

import base64
import io
import json
import shlex
from dataclasses import replace

import numpy as np
import pytest
from datasets import Dataset, concatenate_datasets
from PIL import Image

from hf_divbias import Run, audit
from hf_divbias.auditing.patches import patch_reader
from hf_divbias.auditing.regions import Region
from hf_divbias.auditing.sample import Sample
from hf_divbias.auditing.search import find_shortcuts
from hf_divbias.cli import main
from hf_divbias.errors import UserError
from tests.tiny import CLASSES, image_rows, text_rows

QUIET = {"disable_tqdm": True, "save_strategy": "no", "audit": False}


def scenes(count, seed, shifted=False):
    """A faint square tells the class. A patch of grass or of sand, anywhere, does too unless the rows are shifted."""
    rng, labels, images = np.random.default_rng(seed), np.arange(count) % 2, []
    for label in labels:
        pixels = rng.integers(-6, 7, (22, 22, 3)) + np.array([124, 116, 104])
        left, top = 18 * rng.integers(2), 2 * rng.integers(7)
        pixels[top : top + 10, left : left + 4] = [(30, 200, 30), (240, 140, 30)][rng.integers(2) if shifted else label]
        pixels[8:14, 8:14, 2] += 60 * label - 30
        images.append(Image.fromarray(pixels.astype(np.uint8)))
    return Dataset.from_dict({"image": images, "label": [CLASSES[label] for label in labels]})


@pytest.fixture(scope="module")
def audited(vit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    rows = {"train": scenes(120, 0), "test": scenes(120, 1, shifted=True)}
    for split, own in rows.items():
        own.to_parquet(folder / f"{split}.parquet")
    files = {split: folder / f"{split}.parquet" for split in rows}
    plain = Run.train(train=files["train"], model_name_or_path=vit, pooling="mean", output_dir=folder / "run", **QUIET)
    return audit(plain, **files, region_model=vit, output_dir=folder / "audit"), folder


def test_a_region_that_moves_is_shown_and_highlighted(audited):
    found, folder = audited
    regions = {one.class_name: one for one in reversed(found.shown) if one.kind == "region"}
    assert "green background" in regions["bad"].cue and "good" in regions
    stored = json.loads((folder / "audit/audit.json").read_text())
    numbers = [one["number"] for one in stored["shortcuts"] + stored["cleared"]]
    assert numbers == list(range(1, len(numbers) + 1))
    assert f"<h3>{regions['bad'].number}. region" in (folder / "audit/report.html").read_text()
    picture = Image.open(io.BytesIO(base64.b64decode(regions["bad"].examples[0].picture.partition(",")[2])))
    assert np.median(picture) < 45 and np.asarray(picture)[..., 1].max() > 150


def test_the_printed_command_repairs_regions(audited, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = shlex.split(audited[0].next_steps[0].line)
    assert "--ignore_findings" in command and main([*command[1:], "--audit", "false"]) == 0
    results = Run.open("runs/blind").results
    test = results.splits["test"]
    assert results.head == "blind" and test.control.accuracy < 0.65 and test.accuracy > 0.85
    card = (tmp_path / "runs/blind/model/README.md").read_text()
    assert "YOUR_FINDINGS" in card and "centres" not in card


def test_a_region_s_directions_leave_out_the_class(vit):
    rows, labels = scenes(120, 0, shifted=True), np.arange(120) % 2
    sample = replace(Sample.of(rows, ["image"], labels), patch_reader=patch_reader(vit))
    green = next(one for one in Region.propose(sample, labels)[0] if "green" in one.name)
    labels = (green.present(sample) ^ (np.arange(120) % 6 == 0)).astype(int)  # The class goes with it.
    features = np.c_[green.areas(sample), labels]
    own, of_class = np.abs(green.directions(replace(sample, labels=labels), features)).max(0)
    assert own > 0.2 and of_class < 1e-9


def test_environments_are_inferred_from_backgrounds_and_named(vit, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_divbias.auditing.regions.REGION_MODEL", vit)
    monkeypatch.setattr("hf_divbias.auditing.regions.SMALLEST_SIDE", 8)
    monkeypatch.setattr("hf_divbias.training.backgrounds.MOST_IMAGES", 150)
    monkeypatch.setattr("hf_divbias.training.inferred.find_cue", lambda *_: "the features hide it")
    mixed = scenes(60, 2, shifted=True)
    is_green = [np.asarray(image)[..., 1].max() > 180 for image in mixed["image"]]
    wrong = sum(green != (label == CLASSES[0]) for green, label in zip(is_green, mixed["label"], strict=True))
    how = {"model_name_or_path": vit, "pooling": "mean", "backbone_training": "frozen", "environment_column": "auto"}
    train = concatenate_datasets([scenes(160, 0), mixed])
    results = Run.train(train=train, method="irm", output_dir=tmp_path / "a", **how, **QUIET).results
    assert sum(results.inferred_environments["shortcut fails"]) == wrong > 20
    assert results.inferred_cue.kind == "region" and "background" in results.inferred_cue.cue
    results = Run.train(train=scenes(160, 0, True), method="irm", output_dir=tmp_path / "b", **how, **QUIET).results
    assert "the features hide it" in results.inference_problem


def test_a_background_is_cleared_if_the_model_reads_only_the_object(vit):
    def model(rows):
        blue = [np.asarray(image)[9:13, 9:13, 2].mean() - 104 for (image,) in rows]
        return np.c_[np.zeros(len(rows)), np.trunc(np.array(blue) / 10)]

    rows = scenes(120, 0)
    train = replace(Sample.of(rows, ["image"], np.arange(120) % 2), patch_reader=patch_reader(vit))
    found = find_shortcuts(train, CLASSES, model, budget=1500)
    assert any("green background" in one.cue and one.status == "unused" for one in found.cleared)
    assert not any("background" in one.cue for one in found.shortcuts)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"ignore_findings": [1], "audit_file": None}, "Give its audit.json as --audit_file"),
        ({}, "no finding of it"),
        ({"ignore_findings": [99]}, "has no finding 99. Its findings are numbered from 1"),
        ({"ignore_findings": [1], "audit_file": "report.html"}, "is no audit.json"),
        ({"ignore_findings": [1], "method": "erm"}, "cannot ignore"),
        ({"ignore_findings": [1]}, "does not fit training rows of the form text"),
    ],
)
def test_findings_that_cannot_be_used_are_refused(audited, models, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(audited[1] / "audit")
    usual = {"train": text_rows(30), "model_name_or_path": models("bert"), "audit_file": "audit.json"}
    with pytest.raises(UserError, match=message):
        Run.train(output_dir=tmp_path / "run", **usual | flags)
    assert not any(tmp_path.glob("run/*"))


def test_an_audit_says_when_regions_were_not_checked(audited, tmp_path, monkeypatch):
    run, large = audited[1] / "run", scenes(20, 0).map(lambda row: {"image": row["image"].resize((64, 64))})
    monkeypatch.setattr("hf_divbias.prediction.audit.REGION_MODEL", str(tmp_path))
    for rows, reason in ((large, "--region_model"), (image_rows(20), "under 64 pixels")):
        found = audit(run, rows)
        assert "were not checked" in found.notes[0] and reason in found.notes[0]
        assert "backgrounds and objects" not in found.kinds
    with pytest.raises(UserError, match="Cannot load"):
        audit(run, large, region_model=tmp_path)
