"""Runs on texts that are long, or in another language."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import transformers

from hf_divbias import Run, audit
from hf_divbias.run.backbones import DEFAULT_BACKBONES
from tests import tiny

QUICK = {"disable_tqdm": True, "audit": False}
THAI = ["พัสดุยังมาไม่ถึง", "ใบแจ้งหนี้ผิด"]
GERMAN = ["das ist nicht gut", "das ist sehr gut"]


def short(texts, count=24):
    rows = [(f"{texts[n % 2]} {n}", tiny.CLASSES[n % 2]) for n in range(count)]
    return pd.DataFrame(rows, columns=["text", "label"])


def tickets(count, seed=0, telling="end", same=False):
    """Each has 70 words of filler, and at one end a few that tell its class."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        filler = (np.random.default_rng(0) if same else rng).choice(tiny.FILLERS, 70)
        parts = [*filler, *rng.choice(tiny.FILLERS, 3), *[("awful", "great")[number % 2]] * 25]
        rows.append((" ".join(parts if telling == "end" else parts[::-1]), tiny.CLASSES[number % 2]))
    return pd.DataFrame(rows, columns=["text", "label"])


def side(folder):
    return json.loads((folder / "tokenizer_config.json").read_text())["truncation_side"]


def notes(run):
    return " ".join(run.results.data.findings)


@pytest.fixture
def defaults(models, monkeypatch, tmp_path):
    words = [*tiny.WORDS, *THAI, "das", "ist", "nicht", "sehr", "gut"]
    config = transformers.AutoConfig.from_pretrained(models("bert"), vocab_size=len(words))
    transformers.AutoModel.from_config(config).save_pretrained(folder := tmp_path / "multilingual")
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
    monkeypatch.setitem(DEFAULT_BACKBONES, "text", models("bert"))
    monkeypatch.setitem(DEFAULT_BACKBONES, "multilingual text", str(folder))
    return str(folder)


def vocabulary_size(run):
    return json.loads((run.path / "model/config.json").read_text())["vocab_size"]


def test_a_target_in_another_language_gets_the_multilingual_default(defaults, tmp_path):
    rows = {"train": short(["awful", "great"]), "target": short(THAI)}
    run = Run.train(**rows, output_dir=tmp_path / "run", **QUICK)
    assert f"target are not in English, so the backbone is the multilingual {defaults}" in notes(run)
    assert vocabulary_size(run) > len(tiny.WORDS) and "poorly" not in notes(run)


def test_a_backbone_that_cannot_read_is_refused_but_a_trained_one_only_warns(defaults, models, tmp_path, caplog):
    with pytest.raises(ValueError, match=f"cannot read train: .* 100% .*unknown tokens.*{defaults}"):
        Run.train(train=short(THAI), model_name_or_path=models("bert"), output_dir=tmp_path / "run", **QUICK)
    assert not (tmp_path / "run").exists()
    shutil.rmtree(defaults)  # An English run does without it.
    run = Run.train(train=short(["awful", "great"]), output_dir=tmp_path / "run", **QUICK)
    assert "English" not in notes(run) and "are cut" not in notes(run)
    for command in (run.predict, run.evaluate, lambda rows: audit(run, rows), lambda rows: run.ask(2, rows)):
        caplog.clear()
        command(short(THAI, 40))
        assert caplog.text.count("the model cannot read") == 1
    assert defaults in caplog.text


def test_a_backbone_that_splits_the_words_into_letters_gets_a_note(defaults, models, tmp_path):
    shutil.copytree(models("bert"), folder := tmp_path / "letters")
    words = [*tiny.WORDS[:5], "das", "ist", "gut", "n", "s", *(f"##{letter}" for letter in "ichter")]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    run = Run.train(train=short(GERMAN), model_name_or_path=str(folder), output_dir=tmp_path / "run", **QUICK)
    assert "reads train poorly" in notes(run) and defaults in notes(run)


@pytest.mark.parametrize("began_in_english", [False, True])
def test_a_resumed_run_keeps_its_backbone(defaults, monkeypatch, tmp_path, began_in_english):
    how = {"train": short(THAI), "output_dir": tmp_path / "run", "method": "erm", "max_steps": 2, "save_steps": 1}
    with monkeypatch.context() as earlier:
        if began_in_english:  # As in releases that knew of no language.
            earlier.setattr("hf_divbias.run.assembly.default_backbone", lambda *_: DEFAULT_BACKBONES["text"])
            earlier.setattr("hf_divbias.run.assembly.require_readable", lambda *_: None)
        first = Run.train(**how, **QUICK)
    size = vocabulary_size(first)
    (first.path / "results.json").unlink()
    shutil.rmtree(first.path / "model")
    run = Run.train(**how, **QUICK, resume_from_checkpoint=True)
    assert vocabulary_size(run) == size and (size == len(tiny.WORDS)) == began_in_english
    assert ("cannot read train" in notes(run)) == began_in_english


@pytest.fixture(scope="module")
def ends(models, tmp_path_factory):
    rows = {"train": tickets(40), "target": pd.concat([tickets(12, 1), short(["awful", "great"], 4)])}
    return Run.train(**rows, model_name_or_path=models("sentence"), output_dir=tmp_path_factory.mktemp("ends"), **QUICK)


def test_the_end_is_kept_where_it_tells_the_class(ends):
    assert "64 tokens, and their end is kept: 40 of the 40 rows of train; 12 of the 16 rows of target" in notes(ends)
    assert "100% from the end" in notes(ends) and side(ends.path / "heads") == "left"
    new = tickets(8, 2, same=True)
    classify = transformers.pipeline("text-classification", str(ends.path / "model"))
    assert [one["label"] for one in classify(list(new.text), truncation=True)] == list(new.label)


def test_every_command_says_once_what_it_cuts(ends, tmp_path, caplog):
    run, new = Run.open(shutil.copytree(ends.path, tmp_path / "run")), tickets(40, 3)
    commands = [run.predict, run.evaluate, lambda rows: audit(run, rows), lambda rows: run.ask(2, rows)]
    for command in (*commands, lambda rows: run._labelling(8, 8, rows), run.select):
        caplog.clear()
        command(new)
        assert caplog.text.count("are cut") == caplog.text.count("64 tokens, and their end is kept: 40 of the 40") == 1
    assert side(run.path / "model") == "left" and run.evaluate(tickets(8, 4, same=True)).accuracy == 1


@pytest.mark.parametrize(
    ("rows", "wanted", "reason"),
    [
        ({"train": tickets(40, telling="beginning")}, "right", "100% accuracy from the beginning."),
        ({"train": tickets(40).assign(label=tiny.CLASSES[:1] * 20 + tiny.CLASSES[1:] * 20)}, "right", "from the end"),
        ({"train": tickets(8, same=True)}, "left", "train all have the same beginning"),
        ({"train": short(["awful", "great"]), "target": tickets(8, same=True)}, "left", "target all have the same"),
    ],
)
def test_the_beginning_is_kept_unless_the_end_is_clearly_better(models, tmp_path, rows, wanted, reason):
    run = Run.train(**rows, model_name_or_path=models("sentence"), output_dir=tmp_path, **QUICK)
    assert side(run.path / "model") == wanted and reason in notes(run)


def test_cached_features_give_the_same_note(ends, models, tmp_path):
    run = Run.train(train=tickets(40), model_name_or_path=models("sentence"), output_dir=tmp_path, **QUICK)
    assert run.results.rows_extracted == 0 and "their end is kept: 40 of the 40 rows of train." in notes(run)


@pytest.mark.parametrize("training", ["joint", "first"])
def test_a_resumed_run_keeps_its_side(models, monkeypatch, tmp_path, training):
    how = {"train": tickets(40), "model_name_or_path": models("bert"), "output_dir": tmp_path, "method": "erm"}
    how |= {"backbone_training": training, "max_steps": 2, "save_steps": 1, **QUICK}
    first = Run.train(**how)
    (first.path / "results.json").unlink()
    shutil.rmtree(first.path / "model")
    monkeypatch.delattr("hf_divbias.run.assembly.choose_side")
    assert side(Run.train(**how, resume_from_checkpoint=True).path / "model") == "left"


def test_a_classifier_that_is_the_control_keeps_its_side(ends, tmp_path):
    rows = tickets(40, telling="beginning")
    run = Run.train(train=rows, model_name_or_path=str(ends.path / "model"), output_dir=tmp_path, **QUICK)
    assert run.results.has_own_control and side(run.path / "model") == "left"
