import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image
from PIL.Image import new

from hf_divbias.errors import UserError
from hf_divbias.hub import parquet


def read(folder, names):
    return Dataset.from_parquet([str(folder / name) for name in names], cache_dir=folder / "cache")


def test_images_are_embedded_without_their_folder(tmp_path):
    new("RGB", (2, 2), "red").save(tmp_path / "a.png")
    rows = Dataset.from_dict({"image": [str(tmp_path / "a.png")]}, Features(image=Image()))
    names = parquet.write_splits(DatasetDict(train=rows), tmp_path / "out")
    (tmp_path / "a.png").unlink()

    opened = read(tmp_path / "out", names["train"])
    assert opened[0]["image"].getpixel((0, 0)) == (255, 0, 0)
    assert opened.data["image"][0]["path"].as_py() == "a.png"


def test_shards_keep_the_order_and_a_missing_column_is_null(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "SHARD_BYTES", 20)
    train = Dataset.from_dict({"n": range(6), "label": [0, 1] * 3}).cast_column("label", ClassLabel(names=["a", "b"]))
    splits = DatasetDict(target=train.remove_columns("label"), train=train.select([5, 0, 3, 1]))
    names = parquet.write_splits(splits, tmp_path / "out")

    assert len(names["train"]) > 1
    assert read(tmp_path / "out", names["train"]).to_dict() == {"n": [5, 0, 3, 1], "label": [1, 0, 1, 1]}
    target = read(tmp_path / "out", names["target"])
    assert (target.features, target[0]["label"]) == (train.features, None)


@pytest.mark.parametrize(("column", "message"), [([], "has no rows"), (["text"], "in other splits")])
def test_splits_that_could_not_be_loaded_are_refused(tmp_path, column, message):
    splits = DatasetDict(train=Dataset.from_dict({"n": [1]}), test=Dataset.from_dict({"n": column}))
    with pytest.raises(UserError, match=message):
        parquet.write_splits(splits, tmp_path / "out")
