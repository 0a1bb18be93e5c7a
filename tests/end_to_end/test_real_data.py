"""Short runs on public data and pretrained models."""

import pytest
from datasets import DatasetDict, load_dataset
from transformers import pipeline

from hf_divbias.builders.build import build_dataset
from hf_divbias.run.backbones import DEFAULT_BACKBONES
from tests.tiny import CLASSES, ROOT, image_rows, results, text_rows

pytestmark = pytest.mark.real_data

BERT, RESNET = "google/bert_uncased_L-2_H-128_A-2", "timm/resnet18.a1_in1k"


def test_reviews_on_bert_score_through_a_pipeline_as_in_the_run(train, data_root):
    run = train(dataset=data_root / "cad_sentiment", model_name_or_path=BERT, max_length=64, max_steps=300)
    rows, classify = (
        load_dataset(str(data_root / "cad_sentiment"))["test"],
        pipeline("text-classification", run / "model"),
    )
    said = [answer["label"] for answer in classify(rows["text"][:], truncation=True, batch_size=64)]
    right = [name == rows.features["label"].int2str(label) for name, label in zip(said, rows["label"], strict=True)]
    assert sum(right) / len(right) == pytest.approx(results(run)["splits"]["test"]["accuracy"], abs=0.003)
    assert sum(right) / len(right) > 0.55


def test_bar_on_a_timm_backbone(train, data_root, tmp_path):
    whole = build_dataset("bar", {}, data_root, 0).splits
    assert [len(whole[name]) for name in ("train", "test", "selection_shifted")] == [1941, 654, 60]
    some = {name: whole[name].shuffle(0, keep_in_memory=True).take(n) for name, n in (("train", 120), ("test", 60))}
    DatasetDict(some).save_to_disk(tmp_path / "some")
    run = train(dataset=tmp_path / "some", model_name_or_path=RESNET, num_heads=2, max_steps=100)
    assert results(run)["splits"]["test"]["accuracy"] > 0.45  # Chance is a sixth.
    classify = pipeline("image-classification", run / "model")
    assert type(classify.model).__name__ == "TimmWrapperForImageClassification"
    assert "pole vaulting" in classify.model.config.label2id


@pytest.mark.usefixtures("data_root")
@pytest.mark.parametrize(("kind", "rows"), [("text", text_rows), ("image", image_rows)])
def test_the_default_backbones_learn_and_export(train, tmp_path, kind, rows):
    DatasetDict(train=rows(8), test=rows(4, 1)).save_to_disk(tmp_path / "rows")
    run = train(dataset=tmp_path / "rows", model_name_or_path=DEFAULT_BACKBONES[kind], num_heads=2, max_steps=50)
    assert results(run)["splits"]["train"]["accuracy"] == 1
    assert pipeline(f"{kind}-classification", run / "model")(rows(1)[0][kind])[0]["label"] in CLASSES


def test_on_collages_a_selected_head_reads_a_block_that_the_control_ignores(train, data_root):
    sizes = ["train_size=10000", "test_size=1000"]
    run = train(ROOT / "trainers/recipes/collages.yaml", data_root=data_root, dataset_options=sizes, max_steps=1200)
    fashion = results(run)["splits"]["test_fashion"]
    assert fashion["heads"]["control"] < 0.57 < 0.62 < fashion["accuracy"]


def test_biased_snli_has_the_exact_strengths(train, data_root):
    options = ["size=2000", "max_test_rows=300", "validation_size=400"]
    splits = results(train(dataset="biased-snli", data_root=data_root, dataset_options=options, max_steps=4))["splits"]
    aligned = sum(cell["rows"] for name, cell in splits["train"]["groups"].items() if name.endswith("/ aligned"))
    assert aligned == pytest.approx(0.8 * 2000, abs=6)
    assert {"test_p80", "test_p33", "test_p00", "test_hard_p00"} <= set(splits)
