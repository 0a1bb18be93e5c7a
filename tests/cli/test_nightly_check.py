"""`hf-divbias audit` without training rows: on a run, which is the nightly check, and on any other model."""

import json
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset
from PIL import Image

from hf_divbias import Run, audit
from hf_divbias.cli import main
from hf_divbias.errors import UserError
from tests.tiny import CLASSES, image_rows

USUAL = ["the", "film", "plot", "was", "very", "and"]


def reviews(count, seed, strange=0):
    """The first `strange` rows are of no class."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    texts = [" ".join([*rng.choice(USUAL, 8), *[("awful", "great")[label]] * 3]) for label in labels]
    texts[:strange] = [
        " ".join(rng.permutation([*rng.choice(USUAL, 3), *["secretword"] * 7, "<b>"])) for _ in range(strange)
    ]
    return pd.DataFrame({"text": texts, "label": [CLASSES[label] for label in labels]})


def is_about(rows, wanted):
    """A group's edge is not sharp under a random backbone."""
    return len({*rows} & {*wanted}) >= 0.75 * len({*rows} | {*wanted})


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def run(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nightly") / "my run"
    settings = {"model_name_or_path": models("sentence"), "audit": False, "disable_tqdm": True}
    return Run.train(train=reviews(200, 0), output_dir=folder, **settings)


@pytest.fixture
def check(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(rows, *words):
        rows[["text"]].to_csv("last night.csv", index=False)
        return main(["audit", str(run.path), "--target_file", "last night.csv", *words])

    return command


def test_a_quiet_night_passes_and_leaves_no_trace(run, check, cache, tmp_path, capsys):
    before = contents(run.path)
    assert [check(reviews(200, seed), "--fail_on", "shift") for seed in (1, 2)] == [0, 0]
    said = capsys.readouterr().out
    assert "look like the training rows" in said and "Shortcuts were not looked for" in said
    assert contents(run.path) == before and not [*cache.rglob("*.f32")]
    assert [path.name for path in tmp_path.iterdir() if path != cache] == ["last night.csv"]


def test_a_new_class_fails_the_job_and_is_shown_with_the_way_on(run, check, tmp_path, capsys):
    assert check(reviews(200, 1, 16)) == 0
    assert check(reviews(200, 1, 16), "--fail_on", "shift", "--output_dir", "out", "--encoding", "latin-1") == 1
    said, stored = capsys.readouterr().out, json.loads((tmp_path / "out/audit.json").read_text())
    (group,) = stored["groups"]
    assert is_about(group["rows"], range(16)) and "secretword" in group["words"]
    assert (
        f"{len(group['rows'])} rows ({len(group['rows']) / 200:.0%})" in said
        and f"row {group['examples'][0]['row']}: " in said
    )
    page = (tmp_path / "out/report.html").read_text()
    assert "<mark>secretword</mark>" in page and "&lt;b&gt;" in page and not re.search("<b> | <b></span>", page)
    ask = shlex.split(stored["next_steps"][0]["line"])
    assert ask == ["hf-divbias", "ask", str(run.path), "--target_file", "last night.csv", "--encoding", "latin-1"]
    assert stored["next_steps"][0]["line"] in said
    ask[2] = str(shutil.copytree(run.path, tmp_path / "copy"))
    assert main([*ask[1:], "--output_file", "asked.csv"]) == 0


def test_the_rows_that_the_model_was_adapted_to_are_the_reference(run, tmp_path):
    own, march = Run.open(shutil.copytree(run.path, tmp_path / "run")), reviews(200, 1, 40)
    assert audit(own, target=reviews(200, 2, 40)).shift.detected
    asked = own.ask(16, target=march[["text"]])
    assert audit(own, target=reviews(200, 2, 40)).shift.reference == "the training rows"
    labels = ["other" if "secretword" in text else CLASSES["great" in text] for text in asked.text]
    own.select(asked.assign(label=labels), new_classes=["other"])
    found = audit(own, target=reviews(200, 2, 40))
    assert found.shift.tested and not found.shift.detected and "last adapted" in found.shift.reference
    same = audit(own, target=march).shift
    assert same.tested and not same.detected and same.splits["target"].shared_rows == 200


def test_a_run_from_class_names_goes_by_its_first_target(models, tmp_path):
    settings = {"model_name_or_path": models("sentence"), "disable_tqdm": True}
    own = Run.train(class_names=["awful", "great"], target=reviews(200, 0)[["text"]], output_dir=tmp_path, **settings)
    assert not audit(own, target=reviews(200, 1)).shift.detected
    assert [is_about(group.rows, range(30)) for group in audit(own, target=reviews(200, 1, 30)).groups] == [True]


@pytest.mark.parametrize("strange", [0, 30])
def test_a_file_that_has_grown_out_of_the_reference_is_judged_by_what_it_adds(run, strange):
    found = audit(run, target=pd.concat([reviews(200, 0), reviews(150, 3, strange)], ignore_index=True))
    assert found.shift.detected == bool(strange) and found.shift.splits["target"].shared_rows == 200
    assert [is_about(group.rows, range(200, 230)) for group in found.groups] == [True] * bool(strange)
    assert all(group.share == pytest.approx(len(group.rows) / 350) for group in found.groups)


@pytest.mark.parametrize("rows", [1, 30])
def test_a_few_rows_are_not_declared_fine(check, capsys, rows):
    assert check(reviews(rows, 1), "--fail_on", "shift") == 0
    said = capsys.readouterr().out
    assert said.startswith("Too few rows to tell") and f"{rows} new ones, and 200 known ones" in said


def test_a_job_that_could_never_fail_is_refused(run, check, capsys):
    assert check(reviews(60, 1), "--fail_on") == 2 and "--fail_on shift" in capsys.readouterr().err
    with pytest.raises(UserError, match="needs rows"):
        audit(run)


def test_a_large_parquet_file_is_sampled_and_its_rows_keep_their_numbers(run, tmp_path, monkeypatch):
    rows = pd.concat([reviews(700, 1)] * 90 + [reviews(70, 2, 70)] * 100, ignore_index=True)
    rows.to_parquet(tmp_path / "large.parquet", row_group_size=10_000)
    monkeypatch.setattr("hf_divbias.data.files.read_table", lambda *_: pytest.fail("The file was read whole."))
    found = audit(run, target=tmp_path / "large.parquet", max_rows=300)
    assert found.rows == {"target": 300} and min(one.row for one in found.groups[0].examples) >= 63_000
    assert all(one.texts == [[rows.text[one.row]]] for one in found.groups[0].examples)


def test_a_group_of_images_is_shown_in_pictures(models, tmp_path):
    settings = {"model_name_or_path": models("vit"), "audit": False, "disable_tqdm": True}
    run = Run.train(train=image_rows(100), output_dir=tmp_path / "run", **settings)
    images = list(image_rows(100, 1)["image"])
    images[:12] = [Image.fromarray(np.asarray(image) * np.uint8([1, 0, 0])) for image in images[1:24:2]]
    found = audit(run, target=Dataset.from_dict({"image": images}), output_dir=tmp_path / "audit")
    assert [is_about(group.rows, range(12)) for group in found.groups] == [True]
    assert "YOUR_TARGET" in found.next_steps[0].line
    assert (tmp_path / "audit/report.html").read_text().count('<img src="data:image/jpeg') >= 6
