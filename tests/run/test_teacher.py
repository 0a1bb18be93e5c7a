"""Repair of the user's own classifier by distillation."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from hf_divbias import Run
from hf_divbias.cli import main
from hf_divbias.data.rows import Preprocessor, RawRows
from hf_divbias.reporting.verdict import verdict
from hf_divbias.run import rounds, student
from hf_divbias.run.lesson import Lesson
from hf_divbias.storage import target as stored_target
from hf_divbias.storage.ledger import Event
from hf_divbias.training import distillation
from tests.run.test_repair import reviews
from tests.tiny import WORDS, text_rows, weights

QUIET = {"disable_tqdm": True, "audit": False}
TARGET, TEST = reviews(400, 1), reviews(120, 2)


@pytest.fixture(scope="module")
def own(models, tmp_path_factory):
    """A classifier, with its ids in another order, that was fine-tuned until its features hold only the shortcut."""
    folder, rows, tokenizer = (
        tmp_path_factory.mktemp("own"),
        reviews(200, 0),
        AutoTokenizer.from_pretrained(models("bert")),
    )
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
    config = transformers.BertConfig(vocab_size=len(WORDS), id2label={0: "good", 1: "bad"}, **shape)
    model = AutoModelForSequenceClassification.from_config(config)
    inputs = tokenizer([text.rpartition(" ")[0] for text in rows.text[:32]], padding=True, return_tensors="pt")
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(12):
        optimizer.zero_grad()
        model(**inputs, labels=torch.tensor((rows.label[:32] == "bad").to_numpy()).long()).loss.backward()
        optimizer.step()
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def trained(own, tmp_path_factory):
    rows = {"train": reviews(200, 0), "target": TARGET.drop(columns="label"), "test": TEST}
    return Run.train(model_name_or_path=own, output_dir=tmp_path_factory.mktemp("trained") / "run", **rows, **QUIET)


@pytest.fixture
def run(trained, tmp_path):
    return Run.open(shutil.copytree(trained.path, tmp_path / "run"))


def answered(run, rows=32):
    questions = run.ask(rows)
    return questions.assign(label=TARGET.label[questions.index])


def accuracy(folder, rows):
    return np.mean(
        [one["label"] for one in pipeline("text-classification", str(folder))(list(rows.text))] == rows.label
    )


def test_select_fine_tunes_what_a_last_layer_cannot_repair(run, own, tmp_path, capsys, caplog):
    answered(run).to_csv(tmp_path / "answers.csv", index=False)
    assert (
        main(["select", str(run.path), "--selection_file", str(tmp_path / "answers.csv"), "--fine_tune", "false"]) == 0
    )
    choice, last_layer = run.results.choice, run.results.splits["test"].accuracy
    assert (
        choice.teaching.ahead and not choice.fine_tuned and f"hf-divbias select {run.path}" in capsys.readouterr().out
    )
    before, kept = weights(run.path / "model"), "bert.encoder.layer.0.output.dense.weight"
    assert before[kept].equal(weights(type(run.path)(own))[kept])

    assert main(["select", str(run.path)]) == 0
    results, said = run.results, capsys.readouterr()
    test = results.splits["test"]
    assert results.choice.fine_tuned and not weights(run.path / "model")[kept].equal(before[kept])
    assert test.accuracy > last_layer + 0.1 and test.accuracy > test.control.accuracy + 0.2
    assert "Fine-tuning takes about" in caplog.text and "fine-tuned" in said.out
    config = json.loads((run.path / "model/config.json").read_text())
    assert (config["architectures"], config["id2label"]) == (
        ["BertForSequenceClassification"],
        {"0": "good", "1": "bad"},
    )
    assert results.choice.gain.low > 0 and results.choice.source.model > 0.95
    assert not results.choice.source.unseen_by_control and accuracy(run.path / "model", reviews(60, 0)) > 0.95

    scores = run.evaluate(TEST)
    assert scores.accuracy == pytest.approx(accuracy(run.path / "model", TEST))
    assert scores.control.accuracy == pytest.approx(accuracy(own, TEST))
    run.select(head="control")
    assert run.results.choice.teaching is None and weights(run.path / "model")[kept].equal(before[kept])


def test_the_pages_rounds_are_quick_and_its_finish_fine_tunes(run):
    run.select(answered(run), fine_tune=False)
    found, shares = verdict(run.results, run.path), []
    assert "Finishing will fine-tune" in found.advice and "--fine_tune false" in run.results.card.command
    with run._working() as state:
        assert rounds.finish(state, True, lambda share, seconds: shares.append(share)).choice.fine_tuned
        assert 0 < shares[0] < 0.1 and shares[-1] == 1
        model, labels = weights(run.path / "model"), list(state.folder.ledger.read().labels.values())
        state.folder.append([labels[0].model_copy(update={"event": Event.UNDO, "undoes": labels[0].time})])
        results, asked = rounds.next_round(state, state.own_target(), 8)
    assert results.choice.fine_tuned and len(asked) == 8
    torch.testing.assert_close(weights(run.path / "model"), model, atol=0, rtol=0)


def test_a_fine_tuning_that_fails_is_not_exported(run, monkeypatch, caplog):
    monkeypatch.setattr(distillation, "learning_rate", lambda model: 1e-9)
    choice = run.select(answered(run)).results.choice
    assert not choice.fine_tuned and not choice.teaching.ahead and "so it is not used" in caplog.text


def test_a_teacher_that_is_named_must_work_and_the_default_may_be_missing(own, models, tmp_path, monkeypatch, caplog):
    usual = {"model_name_or_path": own, "train": reviews(20, 0), **QUIET}
    with pytest.raises(ValueError, match="does not read text"):
        Run.train(teacher=models("vit"), output_dir=tmp_path / "a", **usual)
    assert not (Run.train(fine_tune=False, output_dir=tmp_path / "b", **usual).path / "teacher").exists()
    monkeypatch.setattr("hf_divbias.run.teacher.default_backbone", lambda *_: str(tmp_path / "none"))
    assert not (Run.train(output_dir=tmp_path / "c", **usual).path / "teacher").exists()
    assert "only the last layer" in caplog.text


def test_a_target_that_comes_later_is_taught_too(own, tmp_path):
    run = Run.train(model_name_or_path=own, train=reviews(200, 0), output_dir=tmp_path / "run", **QUIET)
    questions = run.ask(32, target=TARGET.drop(columns="label"))
    choice = (
        Run.open(run.path).select(questions.assign(label=TARGET.label[questions.index]), fine_tune=False).results.choice
    )
    assert choice.teaching.ahead


def test_a_large_model_is_taught_through_lora_and_comes_back_whole(own, monkeypatch):
    monkeypatch.setattr(distillation, "LEAST_LORA_WEIGHTS", 0)
    model, rows = AutoModelForSequenceClassification.from_pretrained(own), text_rows(32)
    source, before = (
        RawRows(rows, Preprocessor(AutoTokenizer.from_pretrained(own), ("text",), "text")),
        weights_of(model),
    )
    taught = distillation.distil(model, source, np.tile([1.0, 0.0], (32, 1)), seed=0)
    changed = {name for name, value in weights_of(taught).items() if not value.equal(before[name])}
    assert type(taught) is type(model) and changed and all(name.endswith("weight") for name in changed)
    assert not any("LayerNorm" in name or "embeddings" in name for name in changed)


def weights_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def test_a_large_target_is_embedded_only_as_far_as_it_is_used(models, tmp_path, monkeypatch, cache):
    monkeypatch.setattr(stored_target, "MOST_USED_ROWS", 50)
    target = pd.concat([TARGET[["text"]]] * 2, ignore_index=True)
    settings = {"model_name_or_path": models("bert"), "word_head": False, **QUIET}
    run = Run.train(train=reviews(30, 0), target=target, output_dir=tmp_path / "run", **settings)
    entries = set(cache.glob("features/*.f32"))
    assert run.results.rows_extracted == 80 and run.ask(8).text.nunique() == 8
    assert set(cache.glob("features/*.f32")) == entries
    assert run.select(run.ask(8).assign(label="good")).ask(50).text.nunique() == 50


def test_the_source_loss_is_measured_on_rows_that_the_control_did_not_see(models, tmp_path):

    rng = np.random.default_rng(0)
    noise = reviews(60, 0).assign(label=rng.choice(["good", "bad"], 60))
    settings = {"target": TARGET, "selection": TARGET[:32], "model_name_or_path": models("sentence"), **QUIET}
    source = Run.train(train=noise, output_dir=tmp_path / "a", **settings).results.choice.source
    assert source.unseen_by_control and 10 <= source.rows <= 12
    run = Run.train(train=reviews(60, 0), validation=reviews(50, 0)[::-1], output_dir=tmp_path / "b", **settings)
    source, scores = run.results.choice.source, run.results.splits["validation"]
    assert (source.rows, source.control, source.model) == pytest.approx(
        (50, scores.control.balanced_accuracy, scores.balanced_accuracy)
    )


def test_a_shy_classifier_is_adapted_like_a_confident_one(own, tmp_path):
    shy = AutoModelForSequenceClassification.from_pretrained(own)
    usual = {"train": reviews(100, 0), "target": TARGET, "fine_tune": False, **QUIET}
    confidences = []
    for name in ("shy", "shyer"):
        shy.classifier.weight.data /= 2
        shy.classifier.bias.data /= 2
        shy.save_pretrained(tmp_path / name), AutoTokenizer.from_pretrained(own).save_pretrained(tmp_path / name)
        with Run.train(
            model_name_or_path=tmp_path / name, output_dir=tmp_path / f"{name}-run", **usual
        )._working() as state:
            confidences.append(state.selector.adapter.predict_proba(state.selector.train.features).max(1).mean())
    assert min(confidences) > 0.9 and abs(confidences[0] - confidences[1]) < 0.03


def test_a_last_layer_that_is_poor_on_its_training_rows_is_fitted_before_the_fine_tuning(run):
    run.select(answered(run), fine_tune=False)
    with run._working() as state:
        answers, train = state.folder.ledger.read(), reviews(60, 0)
        given = state.with_ages(state.teacher.labelled_split(answers), answers)
        lesson = Lesson.of(state, state.teacher.selector.adapter, answers, given)
        [(weight, bias)] = state.pool.head("control")
        assert student._start(state, lesson).classifier.weight.equal(weight)
        state.pool.model.bank.set_head(0, [(0 * weight, bias)])
        inputs = state.processor(list(train.text), padding=True, return_tensors="pt")
        found = student._start(state, lesson)(**inputs).logits.argmax(1).numpy()
    assert np.mean(found == (train.label == "bad")) > 0.9 and "student" not in state.pool.ids


def test_a_later_target_and_a_new_class_reach_the_fine_tuned_model(run, own):
    run.select(answered(run, 16), fine_tune=False)
    april = reviews(len(TARGET), 5)
    april = pd.concat([april, april[:80].assign(text="fraud " * 8 + april.text[:80], label="fraud")], ignore_index=True)
    questions = run.ask(96, target=april[["text"]])
    run.select(questions.assign(label=april.label[questions.index]), new_classes="fraud")
    config = transformers.AutoConfig.from_pretrained(run.path / "model")
    assert run.results.choice.fine_tuned and config.id2label == {0: "good", 1: "bad", 2: "fraud"}
    unasked = april.drop(questions.index)
    assert accuracy(run.path / "model", unasked) > accuracy(own, unasked) + 0.3
    weights_then = (run.path / "model/model.safetensors").read_bytes()
    run.ask(4, target=TEST[["text"]])
    assert run.select(version=1).results.classes == ["good", "bad"]
    assert (run.select(version=3).path / "model/model.safetensors").read_bytes() == weights_then
