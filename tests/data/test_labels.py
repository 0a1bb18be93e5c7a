"""Which task the labels set, by every route."""

import json

import pandas as pd
import pytest
from datasets import ClassLabel, Dataset

from hf_divbias.data import sources
from hf_divbias.data.files import FileReader
from hf_divbias.data.labels import LabelRules
from hf_divbias.errors import UserError
from tests.tables import REVIEWS, TEXTS, THINGS, from_files, from_folder, reviews, rows_of, write


@pytest.fixture(params=["file", "folder", "frame", "dataset", "saved", "mapped"])
def read(request, tmp_path, monkeypatch):
    """Return the label that each row is given, by one of the routes."""

    def run(labels, missing=(), exact=None):
        frame = pd.DataFrame({"text": [f"row {n}" for n in range(len(labels))], "label": labels})
        reader = FileReader(label_rules=LabelRules(missing, exact))
        frame.to_csv(tmp_path / "train.csv", index=False)
        if request.param in ("saved", "mapped"):
            monkeypatch.setattr(sources, "MOST_LOADED_BYTES", 0 if request.param == "mapped" else 10**9)
            folder = tmp_path / f"saved-{len(list(tmp_path.iterdir()))}"
            Dataset.from_pandas(frame).save_to_disk(folder)
            task = from_folder(folder, reader)
        elif request.param == "folder":
            task = from_folder(tmp_path, reader)
        else:
            data = {"file": tmp_path / "train.csv", "frame": frame, "dataset": Dataset.from_pandas(frame)}
            task = from_files(data[request.param], reader)
        found = dict(rows_of(task))
        assert task.left_out.get("train", 0) == len(labels) - len(found)
        return [found.get(text) for text in frame["text"]]

    return run


@pytest.mark.parametrize("labels", [[-1, 0, 1], [-99, 1, 2], ["n/a", "a", "b"], ["unlabeled", "a", "b"]])
def test_a_label_that_may_mean_none_needs_a_flag(read, labels):
    with pytest.raises(UserError, match=f"--missing_labels {labels[0]}. To learn it, give --exact_labels"):
        read(labels)
    names = list(map(str, labels))
    assert read(labels, missing=names[:1]) == [None, *names[1:]]
    assert read(labels, exact=True) == names


@pytest.mark.parametrize("labels", [["-", "a", "b"], ["?", "a", "b"], ["-1", "0", "1", "2"], ["NA", "0", "1"]])
def test_a_mark_for_no_label_is_left_out_and_counted(read, labels):
    assert read(labels) == [None, *labels[1:]]


@pytest.mark.parametrize(
    "labels", [["-", "+", "0"], ["-1", "1"], ["NA", "None", "EU"], ["C", "C#", "C++"], ["sci/tech", "tech", "R&D"]]
)
def test_these_are_classes(read, labels):
    assert read(labels) == labels


@pytest.mark.parametrize("twins", [("a", "A"), ("10", "010"), ("polish", "Polish")])
def test_two_well_filled_spellings_need_a_flag(read, twins):
    labels = [*twins, "7"] * 4
    with pytest.raises(UserError, match=r"--exact_labels\. To merge them, give --exact_labels false"):
        read(labels)
    assert read(labels, exact=True) == labels
    assert read(labels, exact=False) == [twins[0], twins[0], "7"] * 4


def test_slips_and_habits_are_merged(read):
    assert read(["a"] * 6 + ["A", "b"]) == ["a"] * 7 + ["b"]
    assert read(["good", "Good", "bad", "Bad"] * 4) == ["good", "good", "bad", "bad"] * 4
    assert read(["1", "1.0", "2"] * 4) == ["1", "1", "2"] * 4


@pytest.mark.parametrize("joiner", ["#", "|", ";", ",", ", ", "/", " "])
def test_joined_labels_are_no_classes(read, joiner):
    labels = ["art", "law", "sport", f"art{joiner}law", f"law{joiner}sport"]
    with pytest.raises(UserError, match=r"2 of the 5 rows hold several labels joined by .*art, law, sport"):
        read(labels)
    assert read(labels, exact=True) == labels


def test_joined_labels_can_be_skipped(tmp_path):
    reader = FileReader(skip_bad_rows=True)
    task = from_files(reviews(tmp_path / "rows.csv", [*REVIEWS, ("both", "good#bad")]), reader)
    assert (rows_of(task), len(task.bad_rows)) == (REVIEWS, 1)


@pytest.mark.parametrize("names", [["1", "0"], ["-1", "1"], ["a", "A"]])
def test_declared_classes_stand_and_minus_one_is_no_label(tmp_path, names):
    rows = Dataset.from_dict({"text": TEXTS[:5], "label": [0, 1, -1, 0, 1]}).cast_column(
        "label", ClassLabel(names=names)
    )
    rows.save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "data/train.parquet")
    tasks = from_files(rows), from_files(tmp_path / "data/train.parquet")
    for task in (*tasks, from_folder(tmp_path / "saved"), from_folder(tmp_path / "data")):
        assert (task.classes, task.splits["train"]["labels"][:], task.left_out) == (names, [0, 1, 0, 1], {"train": 1})


def test_the_classes_of_a_trained_model_settle_its_files(tmp_path):
    def labels(classes, values):
        path = reviews(tmp_path / "rows.csv", [("x", value) for value in values])
        return FileReader(classes=classes).read(path).rows["label"][:]

    assert labels(["-1", "0", "1"], [-1, 0, 1]) == [0, 1, 2]
    assert labels(["-", "a", "a#b"], ["-", "A", "a#b"]) == [0, 1, 2]
    assert labels(["010", "10", "A", "a"], ["10", "010", "a", "A", "10.0"]) == [1, 0, 3, 2, 1]


def test_a_list_of_one_label_is_that_label(tmp_path):
    frame = pd.DataFrame([(text, [label]) for text, label in REVIEWS], columns=["text", "labels"])
    frame.to_csv(tmp_path / "a.csv")
    frame.to_json(tmp_path / "b.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "c.parquet")
    for data in (*tmp_path.iterdir(), frame, pd.read_parquet(tmp_path / "c.parquet"), Dataset.from_pandas(frame)):
        assert rows_of(from_files(data)) == REVIEWS
    frame["labels"] = [["good", "bad"]] * len(frame)
    with pytest.raises(UserError, match=r"row 1: it holds several labels \(good, bad\), but each row may have only"):
        from_files(frame)


@pytest.mark.parametrize("options", [{"prefix": "", "prefix_sep": "", "dtype": int}, {}, {"dtype": float}])
def test_a_column_for_each_class(tmp_path, options):
    frame = pd.get_dummies(pd.DataFrame(REVIEWS, columns=["text", "label"]), columns=["label"], **options)
    frame.to_csv(tmp_path / "rows.csv")
    task = from_files(tmp_path / "rows.csv", test=frame[:1], target=frame[["text"]])
    assert (rows_of(task), rows_of(task, "test")) == (REVIEWS, REVIEWS[:1])


def test_such_columns_beside_others_need_the_flag():
    frame = pd.DataFrame({"text": TEXTS, "good": [1, 0] * 6, "bad": [0, 1] * 6})
    for more in ({"paid": [1, 1, 0] * 4}, {"y": ["p", "q", "r"] * 4}):
        with pytest.raises(UserError, match=r"one for each class.*--label_column good,bad"):
            from_files(frame.assign(**more))
        task = from_files(frame.assign(**more), FileReader({"label": "good,bad"}), test=frame, target=frame[["text"]])
        assert rows_of(task) == rows_of(task, "test") == REVIEWS


def test_records_within_records_and_one_hot_vectors():
    rows = [
        {"inputs": {"text": text}, "cats": {"good": label == "good", "bad": label == "bad"}} for text, label in REVIEWS
    ]
    assert rows_of(from_files(pd.DataFrame(rows))) == REVIEWS
    vectors = pd.DataFrame({"text": TEXTS[:3], "label": [[0, 0, 1], [1, 0, 0], [0, 1, 0]]})
    assert [label for _, label in rows_of(from_files(vectors))] == ["2", "0", "1"]


def test_an_empty_list_is_no_label():
    assert from_files(pd.DataFrame({"text": TEXTS[:3], "label": [["a"], [], ["b"]]})).left_out == {"train": 1}


def annotation(*choices, **more):
    return {"result": [{"from_name": "verdict", "type": "choices", "value": {"choices": list(choices)}}], **more}


def test_label_studios_json(tmp_path):
    tasks = [
        {"id": 1, "data": {"text": text, "label": "old"}, "annotations": [annotation(one)]} for text, one in REVIEWS
    ]
    tasks[0]["annotations"] += [annotation("good"), annotation("bad", was_cancelled=True)]
    tasks.append({"id": 2, "data": {"text": "not done yet"}, "annotations": []})
    task = from_files(write(tmp_path / "export.json", json.dumps(tasks)))
    assert (rows_of(task), task.left_out) == (REVIEWS, {"train": 1})
    tasks[1]["annotations"].append(annotation("good"))
    with pytest.raises(UserError, match=r"row 2: it holds several labels \(bad, good\)"):
        from_files(write(tmp_path / "export.json", json.dumps(tasks)))


@pytest.mark.parametrize("name", ["choice", "verdict"])
def test_label_studios_csv(tmp_path, name):
    rows = [(1, 1, label, 2.5, text) for text, label in [*REVIEWS, ("skipped", "")]]
    task = from_files(write(tmp_path / "a.csv", [("annotation_id", "annotator", name, "lead_time", "text"), *rows]))
    assert (rows_of(task), task.left_out) == (REVIEWS, {"train": 1})


def stances(first, second):
    rows = [
        (f"The {thing} is red.", f"It is listed as {colour}.", colour) for thing in THINGS for colour in ("red", "blue")
    ]
    return pd.DataFrame(rows, columns=[first, second, "label"])


def test_a_claim_is_read_with_its_evidence():
    assert from_files(stances("claim", "evidence")).inputs == ("claim", "evidence")
    with pytest.raises(UserError, match="--text_pair_column"):
        from_files(stances("thesis", "source"))


@pytest.mark.parametrize(("first", "given"), [("text", {}), ("thesis", {"text": "thesis"})])
def test_a_text_that_cannot_tell_the_label_alone_is_not_learnt_unasked(first, given):
    with pytest.raises(UserError, match=r"--text_pair_column source.*--text_pair_column none"):
        from_files(stances(first, "source"), FileReader(given))
    for pair, inputs in (("source", (first, "source")), ("none", (first,))):
        rows = stances(first, "source")
        assert from_files(rows, FileReader(given | {"text_pair": pair}), test=rows).inputs == inputs
