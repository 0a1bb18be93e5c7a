"""What `ask` and `predict` give back is what they were given, and the reading flags reach every command."""

import csv
import json
import shutil
from datetime import date

import pandas as pd
import pytest
from datasets import Dataset, DatasetDict

from hf_divbias import Run
from hf_divbias.cli import main
from tests.tables import delimited, paint, write
from tests.tiny import CLASSES, text_rows

QUICK = {"num_heads": 3, "max_steps": 5, "disable_tqdm": True}


def frame(count, seed):
    rows = text_rows(count, seed, seed > 0).to_pandas()
    return pd.DataFrame({"text": rows["text"], "label": [CLASSES[index] for index in rows["label"]]})


def command(*words):
    assert main(list(map(str, words))) == 0


def cells(path, separator):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=separator))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, models):
    target = frame(20, 1).assign(id=range(2**60, 2**60 + 20), day=date(2024, 3, 4)).set_index("id")
    folder = tmp_path_factory.mktemp("rows") / "run"
    return Run.train(train=frame(40, 0), target=target, output_dir=folder, model_name_or_path=models("bert"), **QUICK)


@pytest.fixture
def run(trained, tmp_path_factory):
    return Run.open(shutil.copytree(trained.path, tmp_path_factory.mktemp("copy") / "run"))


def test_a_csv_file_comes_back_with_its_cells_and_separator(run, tmp_path):
    rows = [[f"00{n}", "a", f" {text}\xa0cafe\u0301 ", "b", "-1,5", n] for n, text in enumerate(frame(6, 2)["text"])]
    rows = [["", "note", "Text", "note", "amount", "number"], *([*map(str, row)] for row in rows)]
    source = write(tmp_path / "in.csv", delimited(rows, delimiter=";"))
    command("predict", run.path, "--input_file", source, "--output_file", tmp_path / "out.csv")
    assert [row[:6] for row in cells(tmp_path / "out.csv", ";")] == rows
    command("ask", run.path, "--target_file", source, "--output_file", tmp_path / "q.csv")
    header, *asked = cells(tmp_path / "q.csv", ";")
    assert header == ["asked_number", "Text", "label", "asked_row", "", "note", "note", "amount", "number"]
    assert sorted([*row[4:6], row[1], *row[6:]] for row in asked) == rows[1:]
    answers = [[*row[:2], " good" if n % 2 else "", *row[3:]] for n, row in enumerate(asked)]
    assert run.evaluate(write(tmp_path / "a.csv", [header, *answers])).rows == 3


@pytest.mark.parametrize("ending", ["parquet", "xlsx", "json"])
def test_typed_columns_keep_their_types(run, tmp_path, ending):
    rows = frame(6, 2)[["text"]].assign(id=range(6), price=0.5, paid=True, code="x07")
    save, load = {"xlsx": ("to_excel", pd.read_excel)}.get(ending) or (f"to_{ending}", getattr(pd, f"read_{ending}"))
    getattr(rows, save)(tmp_path / f"in.{ending}", **{"orient": "records"} if ending == "json" else {"index": False})
    returned = run.predict(tmp_path / f"in.{ending}", tmp_path / f"out.{ending}")
    pd.testing.assert_frame_equal(load(tmp_path / f"out.{ending}"), returned)
    pd.testing.assert_frame_equal(returned[list(rows)], rows)
    asked = run.ask(6, tmp_path / f"in.{ending}", tmp_path / f"q.{ending}")
    for found in (asked.sort_index(), load(tmp_path / f"q.{ending}").sort_values("id")):
        pd.testing.assert_frame_equal(found[list(rows)].reset_index(drop=True), rows)


def test_the_runs_own_frame_keeps_its_ids_and_hides_its_labels(run):
    asked = Run.open(run.path).ask(5)
    assert list(asked) == ["number", "text", "label", "asked_row", "id", "day"]
    assert (list(asked["id"] - 2**60), {*asked["day"]}, {*asked["label"]}) == (
        list(asked.index),
        {date(2024, 3, 4)},
        {""},
    )


def test_no_form_of_label_is_passed_on(run, tmp_path):
    rows = frame(6, 2)
    assert list(run.ask(3, pd.get_dummies(rows, columns=["label"]))) == ["number", "text", "label", "asked_row"]
    choice = [{"result": [{"from_name": "verdict", "value": {"choices": ["good"]}}]}]
    tasks = [{"id": n, "data": {"text": text}, "annotations": choice} for n, text in enumerate(rows["text"])]
    export = write(tmp_path / "export.json", json.dumps(tasks))
    assert list(run.ask(3, export)) == ["number", "text", "label", "asked_row", "id", "data"]
    assert run.predict(export).iloc[:, :3].to_dict("records") == tasks


def test_evaluate_takes_the_test_rows_of_a_divided_table(run):
    rows = frame(10, 3).assign(split=["train"] * 6 + ["test"] * 4)
    assert (run.evaluate(rows).rows, run.evaluate(rows, split_column="none").rows, len(run.predict(rows))) == (
        4,
        10,
        10,
    )


@pytest.mark.parametrize("route", ["folder", "column", "dict"])
def test_ask_finds_test_rows_without_labels_that_served_as_the_target(train, models, tmp_path, route):
    labelled, new = frame(40, 0), frame(10, 1)[["text"]].assign(ticket=range(100, 110))
    settings = {"model_name_or_path": models("bert"), **QUICK}
    if route == "folder":
        labelled.to_csv(write(tmp_path / "data/train.csv", ""))
        new.to_csv(tmp_path / "data/test.csv")
        train(dataset=tmp_path / "data", **settings)
    elif route == "column":
        pd.concat([labelled.assign(split="train"), new.assign(split="test")]).to_csv(tmp_path / "all.csv")
        train(train_file=tmp_path / "all.csv", **settings)
    else:
        splits = DatasetDict(train=Dataset.from_pandas(labelled), test=Dataset.from_pandas(new))
        Run.train(dataset=splits, output_dir=tmp_path / "run", **settings)
    asked = Run.open(tmp_path / "run").ask(4)
    assert list(asked["text"]) == [new["text"][int(float(ticket)) - 100] for ticket in asked["ticket"]]


def test_the_flags_that_settle_a_file_are_kept_for_ask(train, models, tmp_path):
    labels = [-1, 0, 1, 9] * 10
    rows = write(tmp_path / "a.csv", delimited(zip(labels, frame(40, 0)["text"] + " é", strict=True)).encode("cp1252"))
    target = write(tmp_path / "b.csv", [[f"{text} é"] for text in frame(10, 1)["text"]])
    settled = {"column_names": ["label", "text"], "encoding": "a.csv=cp1252", "missing_labels": 9, "exact_labels": True}
    run = Run.open(train(train_file=rows, target_file=target, model_name_or_path=models("bert"), **settled, **QUICK))
    assert (run.results.classes, run.results.splits["train"].left_out) == (["-1", "0", "1"], 10)
    asked = run.ask(3)
    assert all(text.endswith(" é") for text in asked["text"])
    assert all(text.endswith("Ã©") for text in run.ask(3, target, encoding="b.csv=cp1252", column_names="text")["text"])
    assert run.select(asked.assign(label=[-1, 0, 1])).results.splits["selection"].rows == 3


def test_questions_on_images_keep_the_tables_ids(train, tmp_path):
    paint(tmp_path / "pictures", red=["a1.png"], blue=["a2.png"], green=["b1.png"], white=["b2.png"])
    files = {
        "train_file": write(tmp_path / "tables/old.csv", "image_id,label\na1,x\na2,y\n"),
        "target_file": write(tmp_path / "tables/new.csv", "image_id\nb1\nb2\n"),
    }
    run = train(**files, image_folder=tmp_path / "pictures", model_name_or_path="none", **QUICK)
    command("ask", run)
    asked = pd.read_csv(run / "questions.csv").sort_values("image_id")
    assert list(asked["image_id"]) == ["b1", "b2"]
    asked.assign(label=["x", "y"]).to_csv(run / "questions.csv", index=False)
    command("select", run, "--selection_file", run / "questions.csv")
