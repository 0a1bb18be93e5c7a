import pytest
from datasets import ClassLabel, Dataset
from pandas import DataFrame

from hf_divbias.data.files import FileReader
from hf_divbias.data.task import prepare_task
from hf_divbias.errors import UserError


def task(given=None, **splits):
    roles = dict.fromkeys(["text", "text_pair", "image", "label", "environment", "group"]) | (given or {})
    rows = {name: part if isinstance(part, Dataset) else Dataset.from_dict(part) for name, part in splits.items()}
    return prepare_task(rows, roles)


def labelled(labels):
    return {"text": ["a"] * len(labels), "label": labels}


def test_usual_names_are_found_in_any_letter_case():
    rows = {"Premise": ["a", "b"], "HYPOTHESIS": ["c", "d"], "Label ": ["y", "x"]}
    found = task(train=rows, dev=rows)
    assert (found.inputs, found.classes) == (("Premise", "HYPOTHESIS"), ["x", "y"])
    assert found.splits["validation"]["labels"][:] == [1, 0]


def test_numbers_are_sorted_as_numbers_and_matched_by_value():
    found = task(train=labelled([10, 2, 1]), test=labelled([2.0, 10.0]))
    assert found.classes == ["1", "2", "10"]
    assert found.splits["test"]["labels"][:] == [1, 2]


def test_class_names_are_matched_across_splits_that_order_them_differently():
    train, test = (
        Dataset.from_dict(labelled([0, 1])).cast_column("label", ClassLabel(names=names))
        for names in (["cat", "dog"], ["dog", "cat"])
    )
    assert task(train=train, test=test).splits["test"]["labels"][:] == [1, 0]


def test_rows_labelled_minus_one_are_left_out_and_counted(caplog):
    found = task(train=labelled([0, -1, 2, -1]), test=labelled([-1, -1]))
    assert found.left_out == {"train": 2, "test": 2}
    assert found.splits["train"]["labels"][:] == [0, 1]
    assert "test" not in found.splits
    assert "Left out 2 of the 4 rows of train" in caplog.text


@pytest.mark.parametrize(
    ("labels", "classes", "ids"),
    [
        ([-2, -1, 1], ["-2", "-1", "1"], [0, 1, 2]),
        ([-1, 1], ["-1", "1"], [0, 1]),
        (["Pos", "neg", "pos", "pos"], ["neg", "pos"], [1, 0, 1, 1]),
    ],
)
def test_a_data_set_a_frame_and_a_file_give_the_same_labels(tmp_path, labels, classes, ids):
    found, frame = task(train=labelled(labels)), DataFrame(labelled(labels))
    assert (found.classes, found.splits["train"]["labels"][:]) == (classes, ids)
    frame.to_csv(tmp_path / "rows.csv")
    for data in (frame, Dataset.from_pandas(frame), tmp_path / "rows.csv"):
        rows = FileReader().read(data).rows
        assert (rows.features["label"].names, rows["label"][:]) == (classes, ids)


def test_target_labels_are_never_read():
    found = task(train=labelled([0, 1]), target=labelled(["nonsense", None]))
    assert found.splits["target"].column_names == ["text"]


@pytest.mark.parametrize(
    ("splits", "given", "message"),
    [
        ({"train": labelled(["x", "x"])}, None, "a single class, 'x'"),
        ({"train": labelled([n + 0.5 for n in range(30)])}, None, "do not look like classes"),
        ({"train": labelled([[0], [1]])}, None, "one word or number"),
        ({"train": labelled(["x", None, "y"])}, None, "no value in 1 rows of train, first in row 1"),
        ({"train": labelled(["cat", "dog"]), "test": labelled(["dogs"])}, None, "label 'dogs'.*Did you mean 'dog'"),
        ({"train": labelled([1, 2]), "test": labelled([0])}, None, "label '0'"),
        ({"train": {"text": ["a", None], "label": [0, 1]}}, None, "'text' has no value.*row 1"),
        ({"train": labelled([0, 1]), "test": {"text": ["a"]}}, None, "test lacks the column 'label'"),
        ({"train": labelled([0, 1])}, {"text": "txet"}, "Did you mean 'text'"),
        ({"train": labelled([0, 1])}, {"environment": "site"}, "environment_column is 'site'"),
        ({"train": {"prose": ["a", "b"], "label": [0, 1]}}, None, "Name it with --text_column"),
        ({"all": labelled([0, 1])}, None, "no split called train"),
    ],
)
def test_bad_data_is_named(splits, given, message):
    with pytest.raises(UserError, match=message):
        task(given, **splits)
