"""`hf-divbias audit` and `hf_divbias.audit`, on tiny models that lean on a cue."""

import json
import re
import shlex
from functools import partial
from html import unescape

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertForSequenceClassification

from hf_divbias import Run, audit
from hf_divbias.auditing.model import RowFunction
from hf_divbias.cli import main
from hf_divbias.data.rows import Preprocessor
from hf_divbias.errors import UserError
from hf_divbias.models.checkpoints import load_classifier, load_processor
from hf_divbias.models.last_layer import last_layer_input
from tests.tiny import CLASSES, image_rows, text_rows

MARKUP = '<script>alert("x")</script><img src=x>'


def table(count, seed=0, shifted=False):
    rows = text_rows(count, seed, shifted).to_pandas()
    return pd.DataFrame({"text": rows.text + f" {MARKUP}", "label": [CLASSES[label] for label in rows.label]})


@pytest.fixture(scope="module")
def classifier(models, tmp_path_factory):
    """It has learnt that "south" means good."""
    torch.manual_seed(0)
    tokenizer, folder = AutoTokenizer.from_pretrained(models("bert")), tmp_path_factory.mktemp("classifier")
    model = AutoModelForSequenceClassification.from_pretrained(models("bert"), id2label=dict(enumerate(CLASSES)))
    texts = table(64, shifted=True).text
    inputs, optimiser = (
        tokenizer([*texts], padding=True, return_tensors="pt"),
        torch.optim.Adam(model.parameters(), 0.01),
    )
    for _ in range(200):
        loss = model(**inputs, labels=torch.tensor([int("south" in text) for text in texts])).loss
        if loss < 0.02:
            break
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    assert loss < 0.02
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def command(classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table(120).to_csv("my train.csv", index=False)
    table(120, 1, shifted=True).to_csv("test.csv", index=False)
    return lambda *words: main(["audit", classifier, "--train_file", "my train.csv", "--output_dir", "out", *words])


def test_the_files_name_the_shortcut_and_its_repair(command, classifier, tmp_path, capsys):
    assert command("--test_file", "test.csv") == 0
    stored, page = json.loads((tmp_path / "out/audit.json").read_text()), (tmp_path / "out/report.html").read_text()
    shown = {(found["cue"], found["class"]) for found in stored["shortcuts"] if found["status"] == "shown"}
    assert shown == {("south", "good"), ("north", "bad")} and stored["shift"]["detected"] is True
    assert "takes 2 shortcuts" in capsys.readouterr().out and "<mark>south</mark>" in page
    repair = shlex.split(unescape(re.search("<pre>(.*?)</pre>", page)[1]))
    assert repair[:9] == [
        *["hf-divbias", "train", "--model_name_or_path"],
        classifier,
        "--train_file",
        "my train.csv",
        *["--test_file", "test.csv"],
        "--ignore_findings",
    ]
    assert repair[9:13] == ["1", "2", "--audit_file", "out/audit.json"] and "--target_file test.csv" in page
    assert "&lt;script&gt;" in page and not re.search(r"<script|<img|<link|https?:", page)


def test_a_finding_fails_a_job_only_if_asked_and_nothing_is_overwritten(command, capsys):
    assert command("--use_cpu", "--num_threads", "1", "--max_length", "32", "--fail_on") == 0
    assert command() == 2 and "exists already" in capsys.readouterr().err
    assert command("--overwrite", "--fail_on", "suspected") == 1
    assert command("--overwrite", "--test_file", "test.csv", "--fail_on") == 1


def test_the_real_model_answers_at_most_three_times_the_rows(classifier, monkeypatch):
    counted, forward = [], BertForSequenceClassification.forward
    counting = lambda self, **inputs: counted.append(len(inputs["input_ids"])) or forward(self, **inputs)  # noqa: E731
    monkeypatch.setattr(BertForSequenceClassification, "forward", counting)
    found = audit(classifier, train=table(300), target=text_rows(300, 1, shifted=True), max_rows=30)
    assert found.rows == {"train": 30, "target": 30} and 0 < sum(counted) == found.model_rows <= 3 * 60


def test_examples_give_their_rows_in_the_users_table(classifier):
    rows = table(200)
    rows.loc[:9, "text"] = ""
    found = audit(classifier, rows, max_rows=80, skip_bad_rows=True).shortcuts[0]
    assert found.examples and all("".join(one.texts[0]) == rows.text[one.row] for one in found.examples)


def test_nothing_found_is_said(classifier, tmp_path):
    rows = table(80, shifted=True).assign(label=CLASSES * 40)
    assert not audit(classifier, rows, output_dir=tmp_path).shortcuts
    assert "<h1>Nothing found</h1>" in (tmp_path / "report.html").read_text()


def test_a_run_on_images_gets_rows_of_pictures(tmp_path):
    rows = image_rows(60)
    run = Run.train(train=rows, output_dir=tmp_path / "run", method="erm", model_name_or_path="none", disable_tqdm=True)
    found = audit(run, rows, image_rows(30, 1), output_dir=tmp_path / "audit")
    assert ("a bright picture", "good") in [(one.cue, one.class_name) for one in found.suspected]
    assert (tmp_path / "audit/report.html").read_text().count('<img src="data:image/jpeg') >= 8
    with pytest.raises(UserError, match="holds a run"):
        audit(run, rows, output_dir=run.path, overwrite=True)


def test_features_are_what_the_last_layer_reads(models):
    model = load_classifier(models("vit"), CLASSES)[0].eval()
    how = Preprocessor(load_processor(models("vit")), ("image",), "image"), model.device
    rows = [(row["image"],) for row in image_rows(20)]
    features = RowFunction(partial(last_layer_input, model, "classifier"), *how)(rows)
    logits = RowFunction(lambda **inputs: model(**inputs).logits, *how)(rows)
    assert np.allclose(model.classifier(torch.tensor(features)).detach(), logits, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_rows": 3}, "max_rows"),
        ({"seed": -1}, "seed"),
        ({"model": torch.nn.Identity()}, "save_pretrained"),
        ({"output_dir": __file__}, "no folder"),
        ({"text_colum": "a"}, "text_column"),
        ({"train": table(30).assign(label="awful")}, "class_names"),
    ],
)
def test_mistakes_are_refused(classifier, change, message):
    with pytest.raises(UserError, match=message):
        audit(**{"model": classifier, "train": table(30)} | change)


def test_without_training_rows_the_models_answers_show_what_it_leans_on(classifier, tmp_path):
    found = audit(classifier, target=table(120, 1, shifted=True).drop(columns="label"), output_dir=tmp_path)
    assert ("south", "good") in [(one.cue, one.class_name) for one in found.suspected] and not found.shown
    assert found.rows == {"target": 120} and found.model_rows <= 360 and not found.shift.tested
    page = (tmp_path / "report.html").read_text()
    assert "--test_file" in page and "shift was not looked for" in page and "the class in training" not in page


def test_without_training_rows_test_labels_show_a_shortcut_and_the_repair_runs(classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table(120, 1, shifted=True).to_csv("test.csv", index=False)
    found = audit(classifier, test="test.csv")
    assert main(shlex.split(found.next_steps[0].line)[1:]) == 0
    assert {one.cue for one in found.shown} == {"north", "south"} and not found.shift.tested
    assert not audit(classifier, test=table(120, 1)).shown


def test_without_training_rows_the_target_is_compared_with_the_test_rows(classifier):
    target = table(80, 2).assign(text=lambda rows: rows.text + " secretword plot")
    found = audit(classifier, target=target, test=table(80, 1))
    assert found.shift.detected and found.shift.reference == "the test rows"


def test_what_cannot_be_checked_is_said_and_cannot_pass_a_job(classifier, tmp_path, capsys):
    table(40).query("label == 'good'").to_csv(path := tmp_path / "new.csv", index=False)
    words = ["audit", classifier, "--target_file", str(path)]
    assert main(words) == 0
    said = capsys.readouterr().out
    assert said.startswith("Nothing could be checked") and "gives all target rows the class good" in said
    assert main([*words, "--fail_on", "shift"]) == 2 and "rows to compare with" in capsys.readouterr().err


def test_a_run_on_ones_own_classifier_compares_its_teachers_features(classifier, tmp_path):
    """The classifier may have learnt the training rows by heart. Zeros stand for features that set them apart."""
    run = Run.train(
        train=table(120), model_name_or_path=classifier, output_dir=tmp_path, audit=False, disable_tqdm=True
    )
    (run.path / "rows/train.f32").write_bytes(bytes((run.path / "rows/train.f32").stat().st_size))
    assert not audit(run, target=table(120, 1)).shift.detected
    rows = table(120, 1)
    rows.loc[:39, "text"] = "secretword " * 30 + rows.text[:40]
    assert audit(run, target=rows).groups[0].answer in CLASSES
