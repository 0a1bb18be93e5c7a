"""The baselines, on a mark that gives the label away in 95% of the training rows."""

import numpy as np
import pytest
import torch
from datasets import Dataset, DatasetDict
from PIL import Image

from hf_divbias import Run
from tests.tiny import results, weights


def marked(count, strength, seed):
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    marks = np.where(rng.random(count) < strength, labels, 1 - labels)
    pixels = rng.normal(112 + 32 * labels[:, None, None], 40, (count, 4, 4)).clip(0, 255).astype(np.uint8)
    pixels[:, :2] = 255 * marks[:, None, None]
    return Dataset.from_dict({"image": list(map(Image.fromarray, pixels)), "label": labels, "mark": marks})


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("marked")
    DatasetDict(train=marked(1000, 0.95, 0), test=marked(600, 0.5, 1)).save_to_disk(folder)
    return {
        "dataset": folder,
        "model_name_or_path": "none",
        "head_hidden_sizes": [],
        "max_steps": 200,
        "learning_rate": 0.05,
    }


@pytest.fixture(scope="module")
def unmarked(data, tmp_path_factory):
    folder, splits = tmp_path_factory.mktemp("unmarked"), DatasetDict.load_from_disk(data["dataset"])
    splits["train"], splits["test"] = (
        splits["train"].remove_columns("mark"),
        splits["test"].rename_column("mark", "group"),
    )
    splits.save_to_disk(folder)
    return data | {"dataset": folder}


@pytest.fixture(scope="module")
def plain(unmarked, tmp_path_factory):
    run = Run.train(method="erm", output_dir=tmp_path_factory.mktemp("plain"), disable_tqdm=True, **unmarked)
    return results(run.path)["splits"]["test"]


def worst(scores):
    return scores["worst_group_accuracy"]


@pytest.mark.parametrize(
    "flags",
    [{"method": "erm", "sampling": "groups"}, {"method": "group_dro"}, {"method": "dfr"}],
    ids=lambda flags: flags["method"],
)
def test_each_baseline_lifts_the_worst_group_above_its_controls(train, data, flags):
    test = results(train(group_column="mark", **data, **flags))["splits"]["test"]
    assert list(test["groups"]) == ["0 / 0", "0 / 1", "1 / 0", "1 / 1"]
    assert worst(test) > worst(test["control"]) + 0.2


@pytest.mark.parametrize("method", ["irm", "vrex", "group_dro", "afr"])
def test_with_no_marked_training_row_the_worst_group_rises_above_that_of_a_plain_run(train, unmarked, plain, method):
    inferring = method != "afr"
    run = train(method=method, **unmarked, **{"environment_column": "auto"} if inferring else {})
    found, page = results(run), (run / "report.html").read_text()
    test = found["splits"]["test"]
    assert test["control"] == {name: plain[name] for name in test["control"]}
    assert worst(test) > worst(plain) + 0.1
    assert "| Control |" in (run / "model/README.md").read_text()
    assert not (run / ".control").exists()
    assert page.count('alt="Row ') == 13 * inferring  # Six of each environment, and one in the verdict.
    if inferring:
        rows = marked(1000, 0.95, 0)
        fails = np.array(rows["label"][:])[np.not_equal(rows["label"][:], rows["mark"][:])]
        assert found["inferred_environments"]["shortcut fails"] == np.bincount(fails).tolist()


@pytest.mark.parametrize(
    ("flags", "strength", "reason"),
    [
        ({"method": "irm"}, 1.0, "the simplest cue fails in 0 of 150"),
        ({"method": "vrex", "penalty_layers": "all"}, 1.0, "the simplest cue fails in 0 of 150"),
        ({"method": "group_dro"}, None, "hard or mislabelled"),
    ],
    ids=["irm", "vrex", "group_dro"],
)
def test_without_usable_environments_the_plain_model_is_kept(train, data, tmp_path, capsys, flags, strength, reason):
    rows = marked(300, 1, 0).remove_columns("mark")
    if strength is None:  # Nothing explains the rows that the mark gets wrong.
        rows = rows.map(lambda row, index: {"label": row["label"] ^ (index < 40)}, with_indices=True)
    DatasetDict(train=rows).save_to_disk(tmp_path / "rows")
    data = data | {"dataset": tmp_path / "rows", "max_steps": 10}
    run = train(environment_column="auto", **flags, **data)
    assert reason in results(run)["inference_problem"]
    for text in capsys.readouterr().out, (run / "report.html").read_text(), (run / "model/README.md").read_text():
        assert reason in " ".join(text.split())
        assert "The plain model was kept" in " ".join(text.split())
    plain = train(out="plain", method="erm", **data)
    torch.testing.assert_close(weights(run / "model"), weights(plain / "model"), atol=0, rtol=0)


def test_methods_that_use_no_environments_refuse_to_infer_them(train, data, capsys):
    train(status=2, environment_column="auto", **data)
    assert "auto is for irm" in capsys.readouterr().err


def test_the_control_can_be_left_out(train, unmarked, capsys):
    assert "control" not in results(train(method="afr", control=False, **unmarked))["splits"]["test"]
    assert "not compared with the plain control" in capsys.readouterr().out


@pytest.mark.parametrize("method", ["group_dro", "dfr"])
def test_groups_are_needed(train, data, method, capsys):
    train(status=2, method=method, **data)
    assert "group_column" in capsys.readouterr().err


def test_dfr_never_fits_on_a_test_split(train, data, capsys):
    train(status=2, method="dfr", dfr_split="test", **data)
    assert "dfr_split" in capsys.readouterr().err
