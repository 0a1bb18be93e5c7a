"""What a release stored must open in every later one. tests/frozen/freeze.py made the archives."""

import hashlib
import json
import os
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file

from hf_divbias import Run, audit
from hf_divbias.cli import main
from hf_divbias.disk import Record
from hf_divbias.run.state import RunState
from hf_divbias.settings.resolve import resolve
from hf_divbias.storage.migration import open_folder
from tests.frozen.freeze import EXPORTS, ROOT_MARK, logits
from tests.tiny import CLASSES, ROOT, results, weights


@pytest.fixture(params=[1, 2])
def frozen(tmp_path, request):
    with tarfile.open(ROOT / f"tests/frozen/version-{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in (*tmp_path.rglob("*.yaml"), *tmp_path.rglob("*.json")):
        path.write_text(path.read_text().replace(ROOT_MARK, str(tmp_path)))
    return tmp_path


def unknown_keys(value):
    if isinstance(value, Record):
        own = [] if hasattr(value, "details") else list(value.model_extra)
        return own + unknown_keys(dict(value))
    return [key for part in value.values() for key in unknown_keys(part)] if isinstance(value, dict) else []


def test_every_export_gives_its_logits(frozen):
    wanted = json.loads((frozen / "logits.json").read_text())
    assert {kind for kind, _ in wanted.values()} == {"BertForSequenceClassification", "OneHeadModel", "ToyModel"}
    for name, folder in EXPORTS.items():
        kind, found = logits(frozen, folder)
        assert kind == wanted[name][0]
        torch.testing.assert_close(found, wanted[name][1], atol=1e-4, rtol=1e-4)


def test_every_score_of_the_results_is_kept(frozen):
    for name in EXPORTS:
        stored, run = results(frozen / name), Run.open(frozen / name)
        written = json.loads(json.dumps(run.results.stored()))
        changed = {key for key in stored if written[key] != stored[key]}
        assert {"format_version"} <= changed <= {"format_version", "selecting", "choices", "candidates", "target"}
        assert stored.get("target", {}).items() <= written.get("target", {}).items()
        assert written["candidates"].keys() == stored["candidates"].keys()
        assert unknown_keys(run.results) == [] and "test rows: " in repr(run)


@pytest.mark.parametrize(
    ("name", "test"), [("text-selected", "test.csv"), ("pixels-selected", "test"), ("irm", "test.csv")]
)
def test_a_run_scores_as_it_did(frozen, name, test):
    run = Run.open(frozen / name)
    assert run.evaluate(frozen / test).accuracy == run.results.splits["test"].accuracy


@pytest.mark.parametrize(("name", "answers"), [("text", "selection.csv"), ("pixels", "selection")])
def test_stored_labels_give_the_model_that_their_file_gives(frozen, name, answers):
    run, stored = Run.open(frozen / name), Run.open(frozen / f"{name}-selected")
    assert len(run.ask(4)) == len(stored.ask(4)) == 4
    count = stored.results.choice.rows
    assert (
        run.select(frozen / answers).results.choice.rows
        == stored.select(head="control").select().results.choice.rows
        == count
    )
    torch.testing.assert_close(weights(run.path / "model"), weights(stored.path / "model"), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("frozen", [2], indirect=True)
def test_select_makes_the_choice_that_the_release_made_under_the_same_rule(frozen):
    run, wanted = Run.open(frozen / "text"), Run.open(frozen / "text-selected")
    assert run.select(frozen / "selection.csv").results.head == wanted.results.head
    # The weights are that release's but for the step that keeps the source, which it did not have.
    with run._working() as state:
        (own,), (released,) = (
            state.selector.adapter._on_target.layers(),
            RunState.load(wanted._folder).pool.head("adapted"),
        )
    torch.testing.assert_close(own, released, atol=1e-3, rtol=1e-3)
    assert run.results.splits["test"].heads.each == wanted.results.splits["test"].heads.each
    assert run.evaluate(frozen / "test.csv").accuracy == wanted.evaluate(frozen / "test.csv").accuracy


@pytest.mark.parametrize("frozen", [2], indirect=True)
def test_a_named_cue_and_an_audit_outlast_a_selection(frozen):
    blind, audited = Run.open(frozen / "blind"), Run.open(frozen / "text")
    assert blind.select(head="control").select(forget_labels=True).results.head == "blind"
    before = audited.results.audit
    assert before is not None and audited.select(frozen / "selection.csv").results.audit == before


def test_a_stopped_run_goes_on_to_the_weights_of_the_whole_one(frozen, caplog):
    assert main(["train", "--output_dir", str(frozen / "stopped"), "--resume_from_checkpoint"]) == 0
    assert "checkpoint-20" in caplog.text
    torch.testing.assert_close(weights(frozen / "stopped/model"), weights(frozen / "irm/model"), atol=1e-3, rtol=1e-3)


def test_a_run_that_was_begun_without_averaging_goes_on_without_it(tmp_path):
    (tmp_path / "run.yaml").write_text("backbone_training: first\ndataset: digits\n")
    args = resolve(open_folder(tmp_path).stored_settings() | {"output_dir": str(tmp_path)}).args
    assert (args.backbone_head_first, args.backbone_averaging) == (False, 0)


def test_a_run_that_was_begun_on_all_rows_holds_none_out(tmp_path):
    (tmp_path / "run.yaml").write_text("method: irm\nbackbone_training: first\ndataset: digits\npenalty_rows: 20000\n")
    assert resolve(open_folder(tmp_path).stored_settings() | {"output_dir": str(tmp_path)}).args.penalty_held_out == 0


LABELLED = pytest.mark.parametrize("frozen", ["2-labels"], indirect=True)


def wanted_of(frozen):
    return json.loads((frozen / "wanted.json").read_text())


def answered(questions):
    return questions.assign(label=[CLASSES["great" in text] for text in questions.text])


@pytest.mark.parametrize("frozen", ["2-labels", "3-labels"], indirect=True)
def test_labelled_runs_predict_the_same_keep_their_labels_and_go_on(frozen):
    wanted = wanted_of(frozen)
    target, *seen = ({*pd.read_csv(frozen / f"{split}.csv").text} for split in ("target", "train", "selection"))
    unseen = target.difference(*seen)
    for name, probabilities in wanted["probabilities"].items():
        run = Run.open(frozen / name)
        assert list(run.predict(frozen / "test.csv").probability_good) == pytest.approx(probabilities, abs=2e-4)
        assert "test rows: " in repr(run) and unknown_keys(run.results) == []
        if name not in wanted["labels"]:
            continue
        count = wanted["labels"][name] + 2 * (name == "page")  # The page left two labels and a skip.
        assert run.select().results.choice.rows == count
        # Before format 3, labels have no inputs, yet a new answer for the same text replaces one.
        assert run.select(frozen / "selection.csv").results.choice.rows == count
        questions = run.ask(100)
        assert name != "page" or not wanted["page"].keys() & {*questions.text}
        assert run.select(answered(questions)).results.choice.rows == count + len(questions)
        assert len(questions) == len(unseen) - 4 - 3 * (name == "page")
    assert Run.open(frozen / "blind").results.candidates["adapted"].details["base"] == "blind"
    assert all(Run.open(frozen / name).results.choice.rule == "adapt" for name in wanted["labels"])


@LABELLED
def test_a_label_that_select_gave_after_the_page_was_killed_stays_the_latest(frozen):
    stored = load_file(frozen / "page/rows/arrays.safetensors")
    row, label = int(stored["selection/keys"][0]), int(stored["selection/labels"][0])
    (frozen / "page/answers.jsonl").write_text(json.dumps({"row": row, "label": 1 - label}) + "\n")
    os.utime(frozen / "page/rows/selection.f32", (2**32, 2**32))
    assert open_folder(frozen / "page").ledger.read().labels[row].label == CLASSES[label]


@LABELLED
def test_an_old_run_that_lost_its_results_is_finished_with_its_labels(frozen):
    (frozen / "page/results.json").unlink()
    run = Run.train(output_dir=frozen / "page", resume_from_checkpoint=True)
    assert run.results.choice.rows == wanted_of(frozen)["labels"]["page"] + 2


@LABELLED
def test_an_old_recipe_repeats_its_run(frozen):
    assert Run.train(frozen / "posterior/run.yaml", output_dir=frozen / "again").results.method == "diverse"


@LABELLED
def test_an_old_run_that_is_read_only_is_asked_and_left_as_it_is(frozen, monkeypatch):
    before = {file: file.stat().st_mtime_ns for file in (frozen / "page").rglob("*")}
    monkeypatch.setattr(os, "access", lambda name, mode: not Path(name).is_relative_to(frozen / "page"))
    run = Run.open(frozen / "page")
    assert not wanted_of(frozen)["page"].keys() & {*run.ask(100).text}
    assert run.evaluate(frozen / "test.csv").accuracy == run.results.splits["test"].accuracy
    assert {file: file.stat().st_mtime_ns for file in (frozen / "page").rglob("*")} == before


@LABELLED
def test_the_nightly_check_leaves_an_old_run_as_it_is(frozen):
    before = {file: file.stat().st_mtime_ns for file in (frozen / "page").rglob("*")}
    assert audit(frozen / "page", target=frozen / "test.csv").shift.reference
    assert {file: file.stat().st_mtime_ns for file in (frozen / "page").rglob("*")} == before


@pytest.mark.parametrize("frozen", ["3-teacher"], indirect=True)
def test_a_stored_teacher_still_teaches_with_no_other_file(frozen, monkeypatch):
    run, wanted = Run.open(frozen / "own"), json.loads((frozen / "wanted.json").read_text())
    assert run.results.choice.teaching.estimate.value == wanted["teacher"]
    for name in ("train.csv", "target.csv", "test.csv"):
        (frozen / name).unlink()
    monkeypatch.setattr("hf_divbias.run.student._CLEAR_LEAD", -1)  # Whoever leads, the stored inputs are read.
    assert run.select().results.choice.teaching.estimate.value == pytest.approx(wanted["teacher"], abs=0.1)


@LABELLED
def test_labels_that_have_no_inputs_are_written_and_read_back_by_their_run(frozen, caplog):
    run, path = Run.open(frozen / "page"), frozen / "labels.csv"
    table = run.labels()
    assert len(table) == wanted_of(frozen)["labels"]["page"] + 2 and "did not keep their rows' inputs" in caplog.text
    assert 0 < len(found := {*table.text.dropna()}) < len(table) and found <= {*pd.read_csv(frozen / "target.csv").text}
    before = (run.path / "ledger.jsonl").read_bytes()
    assert (run.select(table).path / "ledger.jsonl").read_bytes() == before
    table.loc[table.text.isna(), "label"] = "good"
    table.to_csv(path, index=False)
    assert run.select(path).results.splits["selection"].classes["good"].rows == sum(table.label == "good")
    with pytest.raises(ValueError, match="the column 'text' is empty"):
        Run.train(train=frozen / "train.csv", selection=path, output_dir=frozen / "other")


@pytest.mark.parametrize("frozen", ["4-months"], indirect=True)
def test_every_version_of_a_stored_run_comes_back_and_the_run_goes_on(frozen):
    run = Run.open(frozen / "months")
    assert unknown_keys(run.results) == [] and run.results.target.number == 3 and len(run.labels()) == 32
    for number, wanted in enumerate(wanted_of(frozen), 1):
        stored = (run.select(version=number).path / "model/model.safetensors").read_bytes()
        assert hashlib.sha256(stored).hexdigest() == wanted["weights"]
        found = run.predict(frozen / "test.csv").probability_good
        assert list(found) == pytest.approx(wanted["probabilities"], abs=2e-4)
    assert run.select(answered(run.ask(4))).results.classes == [*CLASSES, "fraud"] and len(run.history()) == 4


@pytest.mark.parametrize("frozen", ["2-labels", "3-labels"], indirect=True)
def test_the_model_of_an_old_run_is_its_first_version_and_its_labels_are_the_first_targets(frozen):
    run = Run.open(frozen / "own")
    before, count = (run.path / "model/model.safetensors").read_bytes(), run.results.choice.rows
    april = "the " + pd.read_csv(frozen / "test.csv")[["text"]]
    choice = run.select(answered(run.ask(8, target=april)), fine_tune=False).results.choice
    assert (choice.rows, choice.earlier) == (count + 8, count)
    assert list(run.history().labels) == [count, count + 8]
    assert (run.select(version=1).path / "model/model.safetensors").read_bytes() == before
