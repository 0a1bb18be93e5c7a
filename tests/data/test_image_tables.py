"""Tables that name images, and the folders that hold them."""

import json

import pytest

from hf_divbias.data.files import FileReader
from hf_divbias.errors import UserError
from tests.tables import REVIEWS, from_files, from_folder, paint, rows_of, write

RIGHT = [("red", "red"), ("blue", "blue"), ("red", "red"), ("blue", "blue")]


def table(path, form, column="image_id"):
    return write(path, [(column, "label"), *((form.format(n), label) for n, (_, label) in enumerate(RIGHT, 1))])


def images(root, form, red="red", blue="blue"):
    paint(root, **{red: [form.format(1), form.format(3)], blue: [form.format(2), form.format(4)]})


@pytest.mark.parametrize(
    ("column", "cell", "file"),
    [
        ("image_id", "{}.png", "train_images/{}.png"),
        ("image_id", "ab{}f", "train/ab{}f.png"),
        ("id", "{}", "pictures/all/000{}.JPG"),
        ("name", "x{}", "x{}.jpeg"),
        ("file", "C:\\Users\\me\\shots\\{}.png", "shots/{}.png"),
        ("image", "/data/upload/1/f93ee7cc-a{}.png", "images/f93ee7cc-a{}.png"),
        ("image", "/data/upload/1/f93ee7cc-a{}.png", "images/a{}.png"),
        ("image", "/data/local-files/?d=set/a%20{}.png", "images/a {}.png"),
    ],
)
def test_images_are_found_beside_the_table(tmp_path, column, cell, file):
    images(tmp_path, file)
    assert rows_of(from_files(table(tmp_path / "train.csv", cell, column))) == RIGHT
    assert rows_of(from_folder(tmp_path)) == RIGHT


def test_each_table_takes_the_folder_of_its_own_split(tmp_path):
    images(tmp_path, "train_images/{}.png")
    images(tmp_path, "test_images/{}.png", "blue", "red")
    table(tmp_path / "train.csv", "{}")
    write(tmp_path / "test.csv", "image_id\n1\n2\n")
    task = from_folder(tmp_path)
    assert (rows_of(task), rows_of(task, "target")) == (RIGHT, [("blue",), ("red",)])


def test_two_folders_that_fit_need_the_flag(tmp_path):
    images(tmp_path, "raw/{}.png")
    images(tmp_path, "masks/{}.png", "blue", "red")
    path = table(tmp_path / "rows.csv", "{}.png")
    with pytest.raises(UserError, match=r"may be .*masks.* or .*raw.*--image_folder"):
        from_files(path)
    assert rows_of(from_files(path, FileReader(image_folder=tmp_path / "raw"))) == RIGHT


def test_a_namesake_does_not_stand_in_for_a_missing_image(tmp_path):
    paint(tmp_path, red=["all/a/1.png", "all/a/2.png"], blue=["all/b/1.png"])
    path = write(tmp_path / "rows.csv", "image,label\na/1.png,a\na/2.png,a\nb/1.png,b\nb/2.png,b\n")
    with pytest.raises(UserError, match=r"1 of the 4 rows(.|\n)*b/2.png: there is no such file"):
        from_files(path)


@pytest.mark.parametrize(("column", "cell"), [("id", "ab{}f"), ("image_id", "{}"), ("scan", "ab{}f"), ("f", "{}.png")])
def test_ids_are_never_learnt_as_text(tmp_path, column, cell):
    path = table(tmp_path / "labels/rows.csv", cell, column)
    images(tmp_path, f"elsewhere/{cell.removesuffix('.png')}.png")
    with pytest.raises(UserError, match="--image_folder"):
        from_files(path)
    with pytest.raises(UserError, match="names images, and is not text"):
        from_files(path, FileReader(modality="text", image_folder=tmp_path / "elsewhere"))
    assert rows_of(from_files(path, FileReader(image_folder=tmp_path / "elsewhere"))) == RIGHT


def test_a_text_is_read_although_its_ids_fit_some_images(tmp_path):
    images(tmp_path, "{}.png")
    rows = [(n, *row, f"https://example.com/{n}.png") for n, row in enumerate(REVIEWS[:4], 1)]
    assert rows_of(from_files(write(tmp_path / "a.csv", [("id", "text", "label", "avatar"), *rows]))) == REVIEWS[:4]


@pytest.mark.parametrize("read", [from_files, from_folder])
@pytest.mark.parametrize("name", ["metadata.csv", "labels.csv"])
def test_a_table_in_a_folder_gives_the_labels(tmp_path, read, name):
    paint(tmp_path, red=["one/1.png", "two/3.png"], blue=["one/2.png", "two/4.png"])
    write(tmp_path / name, "file_name,label\none/1.png,red\none/2.png,blue\ntwo/3.png,red\ntwo/4.png,blue\n")
    assert rows_of(read(tmp_path)) == RIGHT


def test_metadata_in_the_folder_of_each_split(tmp_path, caplog):
    for split in ("train", "test"):
        images(tmp_path / split, "{}.png")
        rows = [{"file_name": f"{n}.png", "label": label} for n, (_, label) in enumerate(RIGHT, 1)]
        write(tmp_path / split / "metadata.jsonl", "\n".join(map(json.dumps, rows)))
    paint(tmp_path, red=["test/5.png"])
    task = from_folder(tmp_path)
    assert rows_of(task) == rows_of(task, "test") == RIGHT
    assert "left out 1 images that metadata.jsonl does not list" in caplog.text


@pytest.mark.parametrize("read", [from_files, from_folder])
def test_metadata_above_folders_of_splits_keeps_them_apart(tmp_path, read):
    rows = [(f"{split}/{n}.png", label) for split in ("train", "test") for n, (_, label) in enumerate(RIGHT, 1)]
    write(tmp_path / "metadata.csv", [("file_name", "label"), *rows])
    for split in ("train", "test"):
        images(tmp_path / split, "{}.png")
    task = read(tmp_path)
    assert rows_of(task) == rows_of(task, "test") == RIGHT


def test_a_table_in_a_folder_may_have_a_column_for_each_class(tmp_path):
    images(tmp_path, "{}.png")
    write(tmp_path / "_classes.csv", "filename, red, blue\n1.png, 1, 0\n2.png, 0, 1\n3.png, 1, 0\n4.png, 0, 1\n")
    assert rows_of(from_files(tmp_path)) == RIGHT


def test_metadata_without_a_usual_label_column(tmp_path):
    names = ["one/1.png", "one/2.png", "two/3.png", "two/4.png"]
    paint(tmp_path, red=names[::2], blue=names[1::2])
    write(tmp_path / "metadata.csv", [("file_name", "text"), *((name, f"a photo of {name}") for name in names)])
    assert from_files(tmp_path).classes == ["one", "two"]
    write(tmp_path / "metadata.csv", [("file_name", "colour"), *zip(names, ["red", "blue"] * 2, strict=True)])
    with pytest.raises(UserError, match=r"--label_column colour.*--label_column folder"):
        from_files(tmp_path)
    assert rows_of(from_files(tmp_path, FileReader({"label": "colour"}))) == RIGHT
    assert from_files(tmp_path, FileReader({"label": "folder"})).classes == ["one", "two"]
