"""Splits that a column marks, and those of a folder or a Hub id given as a data set."""

import uuid

import pandas as pd
import pyarrow as pa
import pytest
from datasets import ClassLabel, Dataset, DatasetDict
from huggingface_hub import HfApi
from pyarrow import parquet

from hf_divbias.data import dataset_files, sources
from hf_divbias.data.dataset_files import find_sources
from hf_divbias.data.files import FileReader
from hf_divbias.data.splits import SplitRules
from hf_divbias.errors import UserError
from tests.tables import REVIEWS, TEXTS, from_files, from_folder, paint, reviews, rows_of, sizes, write

FRAME = pd.DataFrame(REVIEWS, columns=["text", "label"])
THREE = {"train": REVIEWS[:8], "validation": REVIEWS[8:10], "test": REVIEWS[10:]}


def marked(column, train, validation, test):
    return FRAME.assign(**{column: [train] * 8 + [validation] * 2 + [test] * 2})


def every_split(task):
    return {split: rows_of(task, split) for split in task.splits}


@pytest.mark.parametrize(
    "how", [("split", "train", "dev", "test"), ("Split", 0, 1, 2), ("usage", "Training", "VAL", "PublicTest")]
)
def test_a_column_divides_the_rows_by_every_route(tmp_path, how):
    frame = marked(*how)
    frame.to_csv(tmp_path / "all.csv", index=False)
    for task in (from_files(tmp_path / "all.csv"), from_folder(tmp_path), from_files(frame)):
        assert every_split(task) == THREE
    Dataset.from_pandas(frame).class_encode_column("label").save_to_disk(tmp_path / "saved")
    assert every_split(from_folder(tmp_path / "saved")) == THREE


@pytest.mark.parametrize("name", ["department", "project phase", "type"])
def test_a_column_whose_name_does_not_speak_of_splits_divides_nothing_unasked(tmp_path, caplog, name):
    frame = marked(name, "Training", "Development", "Test").assign(is_test_account=[True, False] * 6)
    Dataset.from_pandas(frame).class_encode_column("label").save_to_disk(tmp_path)
    assert sizes(from_files(frame)) == sizes(from_folder(tmp_path)) == {"train": 12}
    assert "give --split_column" in caplog.text
    assert every_split(from_files(frame, FileReader(split_rules=SplitRules(name)))) == THREE


def test_a_flag_column_divides_them_too():
    assert sizes(from_files(marked("is_valid", False, True, True))) == {"train": 8, "validation": 4}


def test_unclear_values_need_a_flag():
    frame = marked("split", 2, 1, 0)
    with pytest.raises(UserError, match=r"column 'split'.*--split_values.*--split_column none"):
        from_files(frame)
    assert sizes(from_files(FRAME, target=frame)) == {"train": 12, "target": 12}
    told = SplitRules(values=["2=train", "1=dev", "0=test"])
    assert every_split(from_files(frame, FileReader(split_rules=told))) == THREE
    assert sizes(from_files(frame, FileReader(split_rules=SplitRules("none")))) == {"train": 12}
    assert every_split(from_files(marked("part", 0, 1, 2), FileReader(split_rules=SplitRules("part")))) == THREE
    with pytest.raises(UserError, match="split_column is 'part'"):
        from_files(frame, FileReader(split_rules=SplitRules("part")))


def test_a_stray_value_does_not_hide_a_column_of_splits():
    with pytest.raises(UserError, match=r"column 'set'.*'extra'"):
        from_files(marked("set", "train", "extra", "test"))


@pytest.mark.parametrize("names", [["train/a", "test/a", "more/a"], ["seg_train", "seg_test", "seg_pred"]])
def test_nor_does_a_stray_folder_hide_those_of_splits(tmp_path, names):
    paint(tmp_path, red=[f"{name}/1.png" for name in names])
    with pytest.raises(UserError, match="holds the splits"):
        from_files(tmp_path)


def test_one_file_for_several_flags_gives_each_its_own_rows(caplog):
    frame = marked("split", "train", "val", "test")
    assert every_split(from_files(frame, test=frame)) == THREE
    assert every_split(from_files(frame, test=FRAME[:2])) == THREE | {"test": REVIEWS[:2]}
    assert "2 test rows are left out" in caplog.text
    with pytest.raises(UserError, match="is given for selection, but marks its rows as"):
        from_files(frame, selection=frame)


def test_labels_and_environments_may_be_called_as_splits_are():
    frame = FRAME.assign(label=["train", "test"] * 6, env=["dev", "test", "train"] * 4)
    assert sizes(from_files(frame)) == {"train": 12}


def test_a_folder_is_read_as_its_files_are(tmp_path, monkeypatch):
    rows = [("NA", "None"), ("null", "Minor"), ('"half open', "None"), ('a 12" lamp', "Minor")]
    write(tmp_path / "train.tsv", "text\tlabel\tenv\n" + "".join(f"{text}\t{label}\tNA\n" for text, label in rows))
    reviews(tmp_path / "dev.csv", rows)
    write(tmp_path / "sample_submission.csv", "id,label\n1,None\n")
    for name in ("run.yaml", "rows/train.json", "target.parquet"):
        write(tmp_path / "out" / name, "")
    monkeypatch.chdir(tmp_path)
    task = from_folder(".")
    assert (every_split(task), task.splits["train"]["env"][:]) == ({"train": rows, "validation": rows}, ["NA"] * 4)


@pytest.mark.parametrize("test", [[("id", "text"), *enumerate(TEXTS)], [("text", "label"), *((t, "") for t in TEXTS)]])
def test_a_test_file_without_labels_is_the_target(tmp_path, caplog, test):
    reviews(tmp_path / "train.csv")
    write(tmp_path / "test.csv", test)
    assert sizes(from_folder(tmp_path)) == {"train": 12, "target": 12}
    assert "serve as target rows" in caplog.text
    reader = FileReader()
    from_folder(tmp_path, reader)
    assert sources.find_target(reader, find_sources(str(tmp_path)), True).path.name == "test.csv"
    reviews(tmp_path / "target.csv", REVIEWS[:2])
    assert sizes(from_folder(tmp_path)) == {"train": 12, "target": 2}
    assert "passed over" in caplog.text


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["rows.csv"], {"train": 12}),
        (
            ["data/train-00000-of-00002.csv", "data/train-00001-of-00002.csv", "data/test-0.csv"],
            {"train": 24, "test": 12},
        ),
        (["train/a.csv", "train/b.csv", "val/a.csv"], {"train": 24, "validation": 12}),
        (["snli_1.0_train.csv", "snli_1.0_test.csv"], {"train": 12, "test": 12}),
        (["train_data.csv", "test_data.csv"], {"train": 12, "test": 12}),
        (["train.csv", "test.csv", "test_hard.csv"], {"train": 12, "test": 12, "test_hard": 12}),
        (["train.csv", "selection_a.csv", "test_a.csv"], {"train": 12, "selection_a": 12, "test_a": 12}),
    ],
)
def test_files_are_given_to_splits_by_their_names(tmp_path, names, expected):
    for name in names:
        reviews(tmp_path / name)
    assert sizes(from_folder(tmp_path)) == expected


@pytest.mark.parametrize(
    "names", [["a.csv", "b.csv"], ["train.csv", "train.tsv"], ["train.csv", "train_old.csv"], ["test.csv"]]
)
def test_unclear_files_are_named(tmp_path, names):
    for name in names:
        reviews(tmp_path / name)
    with pytest.raises(UserError, match="--train_file"):
        from_folder(tmp_path)


def test_a_fault_names_the_part_that_it_is_in(tmp_path):
    reviews(tmp_path / "train-1.csv")
    reviews(tmp_path / "train-2.csv", [("", "good")])
    with pytest.raises(UserError, match=r"train-2\.csv, row 2: the column 'text' is empty"):
        from_folder(tmp_path)


def test_the_configs_of_a_card_are_read_by_our_reader(tmp_path):
    rows = [("NA", "None"), ("null", "Minor")]
    reviews(tmp_path / "a.csv")
    reviews(tmp_path / "b.csv", rows)
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.csv\n" for name in "ab")
    write(tmp_path / "README.md", f"---\nconfigs:\n{configs}---\n")
    assert rows_of(from_folder(tmp_path, config="b")) == rows


def test_so_are_the_tables_of_a_hub_id(hub):
    HfApi().create_repo("user/rows", repo_type="dataset")
    content = b"text,label\nNA,None\nnull,Minor\n"
    HfApi().upload_file(path_or_fileobj=content, path_in_repo="train.csv", repo_id="user/rows", repo_type="dataset")
    assert rows_of(from_folder("user/rows")) == [("NA", "None"), ("null", "Minor")]


def test_large_parquet_files_stay_on_disk(tmp_path, monkeypatch):
    keys = pa.array([uuid.uuid4().bytes] * len(FRAME), pa.uuid())
    parquet.write_table(pa.Table.from_pandas(FRAME).append_column("key", keys), tmp_path / "train.parquet")
    FRAME[["text"]].to_parquet(tmp_path / "test.parquet")
    small = from_folder(tmp_path)
    for module in (dataset_files, sources):
        monkeypatch.setattr(module, "MOST_LOADED_BYTES", 10)
    large = from_folder(tmp_path)
    assert every_split(large) == every_split(small) == {"train": REVIEWS, "target": [(text,) for text in TEXTS]}
    assert large.splits["train"].cache_files


def test_a_declared_test_split_of_minus_ones_is_the_target(tmp_path):
    kind = ClassLabel(names=["bad", "good"])
    train, test = (Dataset.from_dict({"text": TEXTS, "label": ids * 6}) for ids in ([1, 0], [-1, -1]))
    DatasetDict(train=train, test=test).cast_column("label", kind).save_to_disk(tmp_path)
    assert sizes(from_folder(tmp_path)) == {"train": 12, "target": 12}


def test_a_class_called_train_is_no_split(tmp_path):
    paint(tmp_path, red=["train/1.png"], blue=["bus/1.png", "tram/1.png"])
    assert rows_of(from_folder(tmp_path)) == [("blue", "bus"), ("red", "train"), ("blue", "tram")]


@pytest.mark.parametrize("loose", ["test/1.png", "test/unknown/1.png"])
@pytest.mark.parametrize("top", ["", "archive"])
def test_folders_of_images_for_each_split(tmp_path, loose, top):
    paint(tmp_path / top, red=["train/train/1.png", "val/train/1.png"], blue=["train/bus/1.png", loose])
    expected = {"train": [("blue", "bus"), ("red", "train")], "validation": [("red", "train")], "target": [("blue",)]}
    assert every_split(from_folder(tmp_path)) == expected


@pytest.mark.parametrize("read", [from_files, from_folder])
def test_folders_of_splits_are_no_classes(tmp_path, read):
    paint(tmp_path, red=["train/1.png"], blue=["test/1.png"])
    with pytest.raises(UserError, match="in no folder of a class"):
        read(tmp_path)
