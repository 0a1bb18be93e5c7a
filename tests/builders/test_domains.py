"""PACS and VLCS, and the transfer from one to the other."""

import json

import numpy as np
import pytest
from datasets import concatenate_datasets
from PIL import Image
from sklearn.metrics import roc_auc_score
from transformers import pipeline

from hf_divbias.builders import pacs, vlcs
from hf_divbias.builders.build import build_dataset
from hf_divbias.cli import main
from hf_divbias.cli.script import main as script
from hf_divbias.errors import UserError
from tests.tiny import ROOT, results

NAMED = ["Caltech101", "LabelMe", "SUN09", "VOC2007"], vlcs.CLASSES
NUMBERED = ["CALTECH/full", "LABELME/full", "SUN/full", "PASCAL/full"], "01234"
ONE = {"selection_per_class": 1}


def lay_out(root, domains, classes, count=4):
    """A picture's colour is its domain, its class and its number."""
    for d, domain in enumerate(domains):
        for c, name in enumerate(classes):
            (root / domain / name).mkdir(parents=True)
            for number in range(count):
                Image.new("RGB", (8, 8), (d, 30 * c, number)).save(root / domain / name / f"{number}.jpg", "PNG")


def colours(splits):
    return {name: [row["image"].getpixel((0, 0)) for row in rows] for name, rows in splits.items()}


def test_both_layouts_of_vlcs_give_the_same_splits(tmp_path):
    lay_out(tmp_path / "a/vlcs", *NAMED)
    lay_out(tmp_path / "b/VLCS", *NUMBERED)
    lay_out(tmp_path / "b/VLCS", ["SUN/train", "SUN/test"], "01234", 1)
    (tmp_path / "b/VLCS/SUN/full/0/._0.jpg").write_text("what macOS leaves")
    splits = build_dataset("vlcs", ONE | {"test_domain": "SUN09"}, tmp_path / "a", 0).splits
    found = colours(splits)
    assert found == colours(build_dataset("vlcs", ONE | {"test_domain": "sun"}, tmp_path / "b", 0).splits)
    for name, rows in splits.items():
        assert [(NAMED[0].index(row["environment"]), 30 * row["label"]) for row in rows] == [c[:2] for c in found[name]]
        assert {colour[0] for colour in found[name]} == ({0, 1, 3} if name in ("train", "validation") else {2})
    assert [len(found[name]) for name in ("train", "validation", "selection_shifted")] == [45, 15, 5]
    assert len({*found["train"], *found["validation"], *found["test"]}) == 80
    assert sorted(found["selection_shifted"] + found["test_shifted"]) == found["test"]


def test_a_partial_table_of_vlcs_is_read_and_called_so(tmp_path):
    lay_out(tmp_path / "whole/vlcs", *NAMED)
    splits = build_dataset("vlcs", ONE, tmp_path / "whole", 0).splits
    rows = concatenate_datasets([splits["train"].filter(lambda row: row["environment"] == "SUN09"), splits["test"]])
    rows.rename_column("environment", "domain").to_parquet(tmp_path / "vlcs/train.parquet")
    built = build_dataset("vlcs", ONE, tmp_path, 0)
    assert colours(built.splits)["test"] == colours(splits)["test"]
    assert "partial: it holds only SUN09, VOC2007" in built.notes[-1]
    with pytest.raises(UserError, match="It needs LabelMe"):
        build_dataset("vlcs", ONE | {"test_domain": "LabelMe"}, tmp_path, 0)


def test_a_share_of_the_left_out_domain_becomes_a_target_without_labels(tmp_path):
    lay_out(tmp_path / "pacs", pacs.STYLES, pacs.CLASSES)
    splits = build_dataset("pacs", {"selection_per_class": 0, "target_share": 0.25}, tmp_path, 0).splits
    found = colours(splits)
    assert "selection_shifted" not in splits and splits["target"]["label"][:] == [-1] * 7
    assert sorted(found["target"] + found["test_shifted"]) == found["test"]


@pytest.mark.parametrize("inner", ["kfold", "Raw images/kfold"])
def test_an_archive_may_be_unpacked_with_its_own_folders(tmp_path, inner):
    for place in ("a/PACS", f"b/PACS/{inner}", "b/PACS/__MACOSX/kfold"):
        lay_out(tmp_path / place, pacs.STYLES, pacs.CLASSES, 2)
    plain, nested = (colours(build_dataset("pacs", ONE, tmp_path / name, 0).splits) for name in "ab")
    assert nested == plain and len(plain["test"]) == 14


def test_a_pacs_folder_without_styles_is_refused(tmp_path):
    lay_out(tmp_path / "pacs", ["all"], pacs.CLASSES, 1)
    with pytest.raises(UserError, match="neither the folders art_painting"):
        build_dataset("pacs", ONE, tmp_path, 0)


def test_the_seed_draws_the_selection_rows_alone(tmp_path):
    lay_out(tmp_path / "PACS", pacs.STYLES, pacs.CLASSES)
    first, second = (colours(build_dataset("pacs", ONE, tmp_path, seed).splits) for seed in (0, 1))
    assert [name for name in first if first[name] != second[name]] == ["selection_shifted", "test_shifted"]


@pytest.mark.parametrize(
    ("domains", "classes", "options", "message"),
    [
        (NAMED[0][1:], NAMED[1], {}, "no folder called Caltech101 or CALTECH"),
        ([*NAMED[0], "pascal"], NAMED[1], {}, "both the domain VOC2007"),
        (NAMED[0], "12345", {}, r"5/0\.jpg does not fit"),
        (*NAMED, {"test_domain": "photo"}, "must be one of: Caltech101"),
        (*NAMED, {"validation_share": 0}, "validation_share"),
        (*NAMED, {"selection_per_class": 2}, "must be 1 or less"),
        ([], [], {}, "VLCS was not found"),
    ],
)
def test_other_folders_and_options_are_refused(tmp_path, domains, classes, options, message):
    lay_out(tmp_path / "vlcs", domains, classes, 2)
    with pytest.raises(UserError, match=message):
        build_dataset("vlcs", options, tmp_path, 0)


def test_the_methods_share_one_backbone_under_the_recipe(train, models, tmp_path, cache):
    lay_out(tmp_path / "pacs", pacs.STYLES, pacs.CLASSES)
    small = {"model_name_or_path": models("timm"), "backbone_max_steps": 4, "max_steps": 2, "bf16": False}
    small |= {"data_root": tmp_path, "dataset_options": ["selection_per_class=1", "test_domain=sketch"]}
    runs = [
        results(train(ROOT / "trainers/recipes/pacs-plain.yaml", method=method, seed=seed, out=method, **small))
        for seed, method in enumerate(["diverse", "irm", "group_dro"])
    ]
    assert len(list(cache.glob("backbones/*.safetensors"))) == 1
    assert [run["rows_extracted"] for run in runs] == [4 * 7 * 4, 0, 0]
    assert {"penalty/photo", "penalty/cartoon"} < runs[1]["history"][0].keys()
    assert "weight/dog / photo" in runs[2]["history"][0]


@pytest.mark.real_data
def test_a_model_of_pacs_is_scored_on_the_classes_that_a_vlcs_folder_shares(train, models, data_root, tmp_path, capsys):
    splits = build_dataset("pacs", {"test_domain": "photo"}, data_root, 0).splits
    assert [len(splits["train"]) + len(splits["validation"]), len(splits["test"])] == [9991 - 1670, 1670]
    photos = splits["selection_shifted"]
    names = {"giraffe": "bird", "guitar": "car", "house": "chair", "dog": "dog", "person": "person"}
    for number, row in enumerate(photos):
        own = pacs.CLASSES[row["label"]]
        paths = [f"own/{own}", *(f"VLCS/{domain}/{names[own]}" for domain in NAMED[0] if own in names)]
        for path in (tmp_path / path for path in paths):
            path.mkdir(parents=True, exist_ok=True)
            row["image"].save(path / f"{number}.png")
    run = train(train_file=tmp_path / "own", model_name_or_path=models("vit"), diversity_weight=0, max_steps=5)
    built = ["--data_root", str(tmp_path), "--output_dir", str(tmp_path / "built"), "--selection_per_class", "1"]
    assert script("vlcs", built) == 0
    files = [*map(str, tmp_path.glob("built/**/test-*.parquet")), str(tmp_path / "VLCS")]
    words = ["evaluate", str(run), "--test_file", *files, "--output_file", str(tmp_path / "auc.json")]
    assert main(words) == 2 and "--shared_classes" in capsys.readouterr().err
    assert main([*words, "--shared_classes"]) == 0

    paths = sorted((tmp_path / "VLCS/VOC2007").rglob("*.png"))
    answers = pipeline("image-classification", run / "model")(list(map(str, paths)), top_k=7)
    chances = [{answer["label"]: answer["score"] for answer in row} for row in answers]
    wanted = {
        name: roc_auc_score([path.parent.name == name for path in paths], [row[name] for row in chances])
        for name in ("dog", "person")
    }
    found = json.loads((tmp_path / "auc.json").read_text())["splits"]
    assert [scores["rows"] for scores in found.values()] == [50, 200]
    for scores in found.values():
        assert {name: cell["auc"] for name, cell in scores["shared_classes"].items()} == pytest.approx(wanted, abs=0.01)
        assert scores["auc"] == pytest.approx(np.mean([*wanted.values()]), abs=0.01)
        assert scores["other_classes"] == ["bird", "car", "chair"]
