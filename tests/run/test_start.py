"""Runs with no training rows: from a classifier, or from the names of the classes."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
import yaml
from PIL import Image
from transformers import pipeline

from hf_divbias import Run
from hf_divbias.cli import main
from hf_divbias.errors import UserError
from hf_divbias.models.names import class_texts, text_tower_features
from tests.models.test_families import save_family
from tests.run.test_repair import classifier, logits, reviews
from tests.run.test_teacher import own  # noqa: F401
from tests.tiny import WORDS, image_rows

TARGET, TEST = reviews(300, 1), reviews(80, 2)
UNLABELLED = TARGET.drop(columns="label")
NAMES = {"bad": "awful", "good": "great"}


def answered(run, rows=32):
    questions = run.ask(rows)
    return questions.assign(label=TARGET.label[questions.index])


def all_that_is_said(run):
    return repr(run) + (run.path / "report.html").read_text() + (run.path / "model/README.md").read_text()


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """A sentence encoder whose features are about the mean of its words', so that a name lies near its rows."""
    folder = tmp_path_factory.mktemp("words")
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **shape))
    model.embeddings.position_embeddings.weight.data.zero_()
    model.save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    (folder / "modules.json").write_text("[]")
    return str(folder)


def test_names_give_a_model_that_labels_improve_and_that_is_pushed(words, train, tmp_path, hub, capsys):
    UNLABELLED.to_csv(target := tmp_path / "new.csv", index=False)
    pd.concat([TEST, TARGET[:20]]).rename(columns={"label": "mood"}).to_csv(test := tmp_path / "test.csv", index=False)
    names = ["good: great", "bad: awful"]
    files = {"target_file": target, "test_file": test, "label_column": "mood"}
    run = Run.open(train(class_names=names, model_name_or_path=words, **files))
    results, start = run.results, run.results.splits["test"]
    assert results.start == "names" and results.classes == ["good", "bad"] and start.accuracy > 0.75
    assert list(results.splits) == ["test"] and list(results.data.rows) == ["target", "test"]
    assert start.rows == 100 and results.audit is None and results.target.shifted is None
    assert "There were no training rows" in capsys.readouterr().out

    run.select(answered(run))
    choice, scores = run.results.choice, run.results.splits["test"]
    assert choice.rows == 32 and choice.source is None and choice.estimate
    assert scores.accuracy > scores.control.accuracy and scores.accuracy > 0.95
    said = all_that_is_said(run)
    assert "from\nthe names of its classes" in said and "zero-shot control" in said
    assert not any(claim in said for claim in ("like the training", "distribution shift", "Training and validation"))
    assert shlex.join(["--class_names", *names]) in said
    exported = [one["label"] for one in pipeline("text-classification", str(run.path / "model"))(list(TEST.text))]
    assert exported == list(run.predict(TEST).prediction)
    run.push_to_hub("user/moods")
    assert json.loads(hub.files("user/moods")["config.json"])["architectures"] == ["BertForSequenceClassification"]


def test_a_recipe_and_keywords_agree_and_an_interrupted_run_goes_on(words, train, tmp_path, monkeypatch):
    UNLABELLED.to_csv(target := tmp_path / "new.csv", index=False)
    TARGET[:20].to_csv(selection := tmp_path / "few.csv", index=False)
    given = {"model_name_or_path": words, "target_file": str(target), "selection_file": str(selection)}
    whole = Run.train(class_names=NAMES, output_dir=tmp_path / "whole", **given)
    assert whole.results.choice.rows == 20
    (recipe := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(given) + "class_names:\n- bad: awful\n- good: great")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("hf_divbias.run.training.conclude", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        Run.train(recipe, output_dir=tmp_path / "run")
    for _ in range(2):  # The second finds it finished.
        resumed = Run.open(train(resume_from_checkpoint=True))
    pd.testing.assert_frame_equal(resumed.predict(TEST), whole.predict(TEST))
    train(resume_from_checkpoint=True, class_names=["bad", "good"], status=2)


def test_a_run_from_names_takes_a_later_target_with_a_new_class(words, tmp_path):
    run = Run.train(class_names=NAMES, model_name_or_path=words, target=UNLABELLED, output_dir=tmp_path / "run")
    later = reviews(150, 3)
    later.loc[::5, ["text", "label"]] = [
        (f"secretword {'plot ' * (n % 6)}{'the ' * (n // 6)}", "odd") for n in range(30)
    ]
    questions = run.ask(32, target=later.drop(columns="label"))
    run.select(questions.assign(label=later.label[questions.index]), new_classes=["odd"])
    assert run.results.classes == ["bad", "good", "odd"] and "train" not in run.results.splits
    assert np.mean(run.predict(later.drop(columns="label")).prediction == later.label) > 0.9


def test_a_classifier_alone_is_the_control_and_learns_from_its_teacher(own, words, tmp_path):  # noqa: F811
    run = Run.train(model_name_or_path=own, teacher=words, target=UNLABELLED, test=TEST, output_dir=tmp_path / "run")
    assert run.results.start == "model" and run.results.classes == ["good", "bad"]
    np.testing.assert_allclose(logits(str(run.path / "model"), TEST.text[:8]), logits(own, TEST.text[:8]), atol=1e-5)
    run.select(answered(run))
    choice, scores = run.results.choice, run.results.splits["test"]
    assert choice.fine_tuned and choice.source is None and "train" not in run.results.splits
    assert scores.accuracy > scores.control.accuracy + 0.2 and not scores.rows_seen_in_training
    said = all_that_is_said(run)
    assert "started from a classifier with no training rows" in said and "like the training" not in said


def test_a_classifier_that_gives_one_answer_is_renamed_and_checked_on_validation_rows(models, tmp_path):
    name = classifier(models, tmp_path / "model", ["LABEL_0", "LABEL_1"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    model.classifier.bias.data += torch.tensor([30.0, 0.0])
    model.save_pretrained(name)
    rows = {"target": UNLABELLED, "validation": reviews(30, 0), "selection": TARGET[:15]}
    run = Run.train(model_name_or_path=name, class_names=["bad", "good"], output_dir=tmp_path / "run", **rows)
    assert run.results.classes == ["bad", "good"] and run.results.choice.source.control == 0.5
    assert len(run.ask(8)) == 8


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_names_of_images_go_through_the_text_tower(family, tmp_path, monkeypatch):
    towers, folder = save_family(tmp_path / "towers", family), str(tmp_path / "towers")
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    tokenizer.save_pretrained(folder)
    texts, pixels = list(NAMES.values()), torch.randn(1, 3, 32, 32)
    ids = tokenizer(texts, padding="max_length", max_length=towers.config.text_config.max_position_embeddings)
    with torch.no_grad():
        wanted = towers(input_ids=torch.tensor(ids.input_ids), pixel_values=pixels).logits_per_image[0]
        found = text_tower_features(folder, texts) @ towers.vision_model(pixels).pooler_output[0].numpy()
        wanted = (wanted - getattr(towers, "logit_bias", 0)).numpy()
    assert found[0] / found[1] == pytest.approx(wanted[0] / wanted[1], rel=1e-3) and found[0] != found[1]
    if family == "clip":
        return
    monkeypatch.setattr("hf_divbias.run.assembly.NAME_READER", folder)
    target = image_rows(40)
    run = Run.train(class_names=NAMES, target=target.select_columns("image"), output_dir=tmp_path / "run")
    questions = run.ask(16)
    run.select(questions.assign(label=[("bad", "good")[index % 2] for index in questions.index]))
    assert run.evaluate(image_rows(10, 1)).accuracy == 1
    classify = pipeline("image-classification", str(run.path / "model"))
    assert classify(Image.new("RGB", (12, 12), (170, 170, 170)))[0]["label"] in NAMES


def test_names_are_read_as_words():
    classes = {"LOST_CARD": "", "topUp": "adding money", "LABEL_2": "refunds", "3": ""}
    assert class_texts(classes, "text")[:4] == ["lost card", "top up: adding money", "refunds", "3"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"class_names": None, "model_name_or_path": None}, "either --class_names or a trained classifier"),
        ({"class_names": None}, "It is no trained classifier"),
        ({"target": None}, "as --target_file"),
        ({"class_names": "bad,good"}, "two or more names"),
        ({"class_names": ["bad", "Bad: awful"]}, "more than once: 'bad', 'Bad'"),
        ({"class_names": {False: "awful", True: "great"}}, "put it in quotes"),
        ({"method": "irm"}, "The method irm needs labelled training rows"),
        ({"ignore_words": ["north"]}, "Ignoring a cue needs"),
        ({"target": UNLABELLED.assign(text_pair="the film")}, "pairs of texts"),
        ({"target": UNLABELLED[:1]}, "only one different row"),
        ({"selection": TARGET[:4].assign(label="god")}, "Did you mean 'good'"),
        ({"model_name_or_path": "vit", "target": image_rows(4)}, "cannot match images"),
        ({"model_name_or_path": "classifier", "class_names": ["a", "b", "c"]}, "has 3 names"),
        ({"model_name_or_path": "classifier", "pooling": "mean"}, "own head is needed"),
    ],
)
def test_what_cannot_start_is_refused_before_any_work(models, tmp_path, settings, message):
    settings = {"class_names": NAMES, "model_name_or_path": "sentence", "target": UNLABELLED} | settings
    if kind := settings["model_name_or_path"]:
        made = classifier(models, tmp_path / "own", ["bad", "good"]) if kind == "classifier" else models(kind)
        settings["model_name_or_path"] = made
    with pytest.raises(UserError, match=message):
        Run.train(output_dir=tmp_path / "run", **settings)
    assert not list(tmp_path.glob("run/*"))


def test_the_command_names_the_ways_to_start(tmp_path, capsys):
    assert main(["train", "--output_dir", str(tmp_path)]) == 2
    assert "--class_names" in capsys.readouterr().err
