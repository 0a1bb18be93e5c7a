import pytest
from datasets import Dataset, DatasetDict

from hf_divbias.builders import get_builder
from hf_divbias.builders.base import Context
from hf_divbias.errors import UserError
from tests.builders.nli_sources import pairs, save

BUILDER = get_builder("biased-text")


def make(root=None, **options):
    return BUILDER.build(BUILDER.options(**options), Context(root))


@pytest.fixture
def reviews(tmp_path):
    rows = {"review": [f"film {row}" for row in range(200)], "mood": ["up", "down"] * 100}
    DatasetDict(train=Dataset.from_dict(rows)).save_to_disk(tmp_path / "reviews")
    return {"source": str(tmp_path / "reviews"), "text_column": "review", "label_column": "mood"}


def test_missing_splits_are_taken_out_of_train(reviews):
    built = make(**reviews, tokens=["D", "U"])
    texts = [text[2:] for name in ("train", "validation", "test_p00") for text in built.splits[name]["text"]]
    assert sorted(texts) == sorted(f"film {row}" for row in range(200))
    assert built.splits["train"].features["label"].names == ["down", "up"]
    assert {(row["label"], row["text"][0]) for row in built.splits["test_p00"]} == {(0, "U"), (1, "D")}
    assert {"test_p80", "test_p50", "validation_p50", "target", "selection"} < set(built.splits)
    assert any("no usable validation rows, so 20" in note for note in built.notes)


def test_a_pair_under_the_data_root_with_hidden_test_labels(tmp_path):
    hidden = {**pairs(10, "x"), "label": [-1] * 10}
    save(tmp_path / "nli", train=pairs(100, "t"), dev=pairs(30, "v"), test=hidden)
    built = make(tmp_path, source="nli", text_column="premise", text_pair_column="hypothesis", validation_split="dev")
    assert [len(built.splits[name]) for name in ("train", "validation", "test_p33")] == [90, 30, 10]
    assert all(row["text"].startswith("a dog") and row["text_pair"][0] == "<" for row in built.splits["train"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"source": None}, "needs the option source"),
        ({"text_column": "reviews"}, "Did you mean 'review'"),
        ({"text_column": "mood"}, "different columns"),
        ({"test_split": "final"}, "test_split is 'final'"),
        ({"test_split": "train"}, "different splits"),
        ({"tokens": ["only"]}, "2 different strings"),
    ],
)
def test_mistakes_are_explained(reviews, change, message):
    with pytest.raises(UserError, match=message):
        make(**reviews | change)
