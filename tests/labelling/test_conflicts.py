"""Several tables of labels, answers that differ, and labels that are no class."""

import shutil

import pandas as pd
import pytest
import yaml

from hf_divbias import Run
from hf_divbias.cli import main
from tests.tables import REVIEWS, reviews
from tests.tiny import flags

NEW = [(f"{text} and the film", label) for text, label in REVIEWS]
FLIPPED = [(NEW[1][0], "good")]


@pytest.fixture(scope="module")
def quick(tmp_path_factory, models):
    train = reviews(tmp_path_factory.mktemp("conflicts") / "train.csv")
    return {"train_file": train, "model_name_or_path": models("bert"), "audit": False, "disable_tqdm": True}


@pytest.fixture(scope="module")
def trained(quick):
    """A run that was given two tables, of different formats and columns."""
    root = quick["train_file"].parent
    pd.DataFrame(NEW[4:8], columns=["review", "class"]).assign(group="north").to_excel(root / "b.xlsx", index=False)
    files = [str(reviews(root / "a.csv", NEW[:4])), str(root / "b.xlsx")]
    assert main(["train", *flags(output_dir=root / "run", **quick), "--selection_file", *files]) == 0
    return root / "run", files


@pytest.fixture
def run(trained, tmp_path):
    return Run.open(shutil.copytree(trained[0], tmp_path / "run"))


def select(run, *words):
    return main(["select", str(run.path), "--selection_file", *map(str, words)])


def labels(run):
    return dict(run.labels()[["text", "label"]].values)


def test_train_names_each_labels_file_and_its_recipe_repeats_it(trained, tmp_path):
    run, (a, b) = Run.open(trained[0]), trained[1]
    assert labels(run) == dict(NEW[:8]) and list(run.labels().source) == [a] * 4 + [b] * 4
    assert list(run.labels().group) == [None] * 4 + ["north"] * 4
    assert yaml.safe_load((run.path / "run.yaml").read_text())["selection_file"] == [a, b]
    assert "a.csv" not in (run.path / "model/README.md").read_text()
    assert main(["train", "--output_dir", str(run.path), "--resume_from_checkpoint"]) == 0
    assert labels(Run.train(run.path / "run.yaml", output_dir=tmp_path / "again")) == dict(NEW[:8])


def test_train_refuses_different_labels_before_it_begins_or_leaves_them_out(quick, tmp_path):
    tables = [reviews(tmp_path / "a.csv", NEW), pd.DataFrame(FLIPPED, columns=["text", "label"])]
    with pytest.raises(ValueError, match=r"is 'bad' \(.*a.csv, row 3\) and 'good' \(<selection 2>, row 1\)"):
        Run.train(selection=tables, output_dir=tmp_path / "run", **quick)
    assert not (tmp_path / "run").exists()
    run = Run.train(selection=tables, output_dir=tmp_path / "run", skip_bad_rows=True, **quick)
    assert labels(run) == dict(NEW[:1] + NEW[2:]) and NEW[1][0] in run.results.data.bad_rows[0]


def test_select_refuses_different_labels_in_any_order_and_lists_a_correction(run, tmp_path, capsys, caplog):
    a, b, both = (reviews(tmp_path / f"{n}.csv", rows) for n, rows in enumerate((NEW, FLIPPED, NEW + FLIPPED)))
    before = {file: file.read_bytes() for file in run.path.rglob("*.json*")}
    for files, place in (((a, b), f"{b}, row 2"), ((b, a), f"{b}, row 2"), ((both,), f"{both}, row 14")):
        assert select(run, *files) == 2
        error = capsys.readouterr().err
        assert NEW[1][0] in error and f"'good' ({place})" in error and ".csv, row 3)" in error
    assert {file: file.read_bytes() for file in run.path.rglob("*.json*")} == before
    assert select(run, a, b, "--skip_bad_rows") == 0 and labels(run) == dict(NEW)
    assert "given a new label" not in caplog.text
    assert select(run, b, b) == 0 and labels(run) == dict(NEW + FLIPPED)
    assert f"{b}, row 2: {NEW[1][0]!r} is now 'good', and was 'bad'" in caplog.text


def test_a_label_that_is_no_class_is_refused_until_it_is_named_as_a_new_one(run, tmp_path, capsys):
    rows = [*zip(dict(NEW[8:]), ["card fraud", "card fraud", "Card  Fraud", "goood"], strict=True)]
    path = reviews(tmp_path / "new.csv", rows)
    assert select(run, path) == 2
    error = capsys.readouterr().err
    assert "Did you mean 'good'?" in error and "skip_bad_rows" not in error
    assert error.endswith("--new_classes 'card fraud'\n")
    assert select(run, path, "--new_classes", "card fraud") == 2 and "'goood'" in capsys.readouterr().err
    assert select(run, reviews(path, rows[:3]), "--new_classes", " GOOD", "card fraud", "Card fraud") == 0
    assert run.results.classes == ["bad", "good", "card fraud"]
    assert list(run.labels().label[-3:]) == ["card fraud"] * 3


@pytest.mark.parametrize("known", [0, 4])
def test_train_takes_labels_of_a_new_class_as_select_does(quick, tmp_path, known):
    rows = NEW[:known] + [(text, "fraud") for text, _ in NEW[8:]]
    path = reviews(tmp_path / "labels.csv", rows)
    with pytest.raises(ValueError, match="--new_classes fraud"):
        Run.train(selection=path, output_dir=tmp_path / "run", **quick)
    run = Run.train(selection=path, new_classes=["fraud"], output_dir=tmp_path / "run", **quick)
    assert labels(run) == dict(rows) and run.results.classes == ["bad", "good", "fraud"]
    later = Run.train(output_dir=tmp_path / "later", **quick).select(path, new_classes=["fraud"])
    assert list(run.predict(path).probability_fraud) == pytest.approx(
        list(later.predict(path).probability_fraud), abs=1e-3
    )
