"""Several targets, new classes and versions."""

import json
import os
import shutil

import pandas as pd
import pytest
from transformers import AutoConfig, pipeline

from hf_divbias import Run
from hf_divbias.cli import main
from hf_divbias.storage.targets import adapted_to
from hf_divbias.storage.versions import fitted_ids
from tests.run.test_rounds import TEST, answered, reviews
from tests.tiny import CLASSES, FILLERS, image_rows

QUIET = {"disable_tqdm": True, "audit": False}
MARCH = reviews(150, 1)
APRIL = reviews(150, 2).assign(text=lambda rows: "the " + rows.text + " a")
ODD = pd.DataFrame({"text": [f"{'fraud ' * n}{word}" for n in range(3, 9) for word in FILLERS[:6]]})  # An unknown word.


def with_odd(questions):
    labels = answered(questions).label
    return questions.assign(label=labels.where(~questions.text.isin(ODD.text), "other"))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def march(tmp_path_factory, models):
    rows = {"train": reviews(200, 0), "target": MARCH, "test": TEST}
    run = Run.train(**rows, model_name_or_path=models("bert"), output_dir=tmp_path_factory.mktemp("m") / "run", **QUIET)
    return run.select(answered(run.ask(24))).path


@pytest.fixture
def run(march, tmp_path):
    return Run.open(shutil.copytree(march, tmp_path / "run"))


def test_a_new_target_becomes_the_current_one_and_the_estimate_is_about_it_alone(run, caplog):
    model = files(run.path / "model")
    assert run.results.choice.estimate and run.results.target.adapted_to == 1
    late = answered(run.ask(4))
    questions = run.ask(20, target=APRIL)
    assert "now the current target (number 2)" in caplog.text and questions.text.isin(APRIL.text).all()
    assert run.results.choice.estimate is None and files(run.path / "model") == model
    for text in (repr(run), (run.path / "report.html").read_text()):
        assert "untested on the current target" in text and "Label a few dozen rows of the current target" in text
    assert len(adapted_to(run._folder)[1].keys) == len(MARCH)
    assert Run.open(run.path).ask(20).equals(questions)

    choice = run.select(answered(questions[:12]), late).results.choice
    assert (choice.rows, choice.earlier, choice.estimate) == (40, 28, None)
    choice = run.select(answered(questions[12:])).results.choice
    assert choice.current == 20 and choice.estimate
    assert "estimated from 20 labels" in repr(run).splitlines()[2]
    assert len(adapted_to(run._folder)[1].keys) == len(APRIL)
    run.ask(4, target=APRIL[::-1])
    assert run.results.target.number == 2 and run.results.choice == choice


def test_new_rows_under_an_old_name_are_a_new_target(run, tmp_path, caplog):
    APRIL[:60].to_csv(file := tmp_path / "rows.csv", index=False)
    run.ask(4, target=file)
    APRIL[60:].to_csv(file, index=False)
    os.utime(file, (2**32, 2**32))
    assert run.ask(4).text.isin(APRIL.text[:60]).all() and "has changed since the run read it" in caplog.text
    assert run.ask(4, target=file).text.isin(APRIL.text[60:]).all() and run.results.target.number == 3
    assert len(pd.read_parquet(run.path / "targets/2.parquet")) == 60
    with pytest.raises(ValueError, match="is a training row"):
        run.ask(4, target=reviews(200, 0))
    assert run.results.target.number == 3


def test_a_read_only_run_asks_about_new_rows_and_stays_as_it_is(run, monkeypatch):
    wanted = Run.open(shutil.copytree(run.path, run.path.with_name("copy"))).ask(8, target=APRIL)
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert run.ask(8, target=APRIL).equals(wanted)
    assert run.results.target.number == 1 and run.ask(8).text.isin(MARCH.text).all()


def test_a_new_class_is_learnt_and_a_version_comes_back_bit_for_bit(run, capsys):
    second, scores = files(run.path / "model"), run.results.splits
    questions = with_odd(run.ask(24, target=pd.concat([APRIL[["text"]], ODD], ignore_index=True)))
    with pytest.raises(ValueError, match="--new_classes other"):
        run.select(questions)
    assert run.select(questions, new_classes=["other"]).results.classes == [*CLASSES, "other"]
    run.select(with_odd(run.ask(8)))
    third, unasked = files(run.path / "model"), list(ODD.text[~ODD.text.isin(run.labels().text)])
    classify = pipeline("text-classification", run.path / "model")
    assert classify.model.config.id2label == dict(enumerate([*CLASSES, "other"]))
    assert sum(one["label"] == "other" for one in classify(unasked)) > 0.8 * len(unasked)
    assert run.evaluate(TEST).accuracy > scores["test"].accuracy - 0.1

    assert list(run.select().history().version) == [1, 2, 3, 4]
    assert main(["select", str(run.path), "--version", "2"]) == 0
    assert files(run.path / "model") == second and run.results.splits == scores and run.results.classes == CLASSES
    assert (run.results.target.number, run.results.target.adapted_to, run.results.choice.estimate) == (2, 1, None)
    assert "lacks 32 of the run's labels" in repr(run) and "Label a few dozen" not in repr(run)
    assert len(run.ask(4)) == 4 and len(run.predict(TEST)) == len(TEST)
    history = run.history()
    assert history[["labels", "target_labels", "classes", "in_use"]].to_numpy().tolist() == [
        [0, 0, 2, False],
        [24, 24, 2, True],
        [48, 24, 3, False],
        [56, 32, 3, False],
    ]
    assert len(fitted_ids(run._folder, 4)) - len(fitted_ids(run._folder)) == 32
    assert main(["history", str(run.path)]) == 0 and "32 + 24" in capsys.readouterr().out
    assert files(run.select(version=4).path / "model") == third and run.results.choice.estimate
    assert run.select(version=1).select().results.classes == [*CLASSES, "other"]
    assert run.select(forget_labels=True).results.classes == CLASSES and run.results.model_version == 6
    assert (
        main(["select", str(run.path), "--version", "9"]) == 2 and "It has 1, 2, 3, 4, 5, 6" in capsys.readouterr().err
    )


def test_a_fresh_run_does_not_take_an_old_targets_labels_for_its_own(run, models, tmp_path):
    rows = {"train": reviews(60, 0), "target": APRIL, "selection": run.labels()}
    choice = Run.train(**rows, model_name_or_path=models("bert"), output_dir=tmp_path / "b", **QUIET).results.choice
    assert (choice.rows, choice.earlier, choice.estimate, choice.head) == (24, 24, None, "adapted")


def test_versions_share_the_backbone_and_a_damaged_one_is_refused(run):
    from safetensors.numpy import load_file

    stored = {path.read_bytes() for path in (run.path / "versions").glob("*.part")}
    weights = load_file(run.path / "heads/model.safetensors")
    assert not any(values.tobytes() in stored for name, values in weights.items() if name.startswith("backbone."))
    before = files(run.path / "model")
    first, second = (json.loads((run.path / f"versions/{n}.json").read_text())["files"] for n in (1, 2))
    own = next(part for part in first["model/model.safetensors"] if part not in second["model/model.safetensors"])
    (run.path / f"versions/{own}.part").write_bytes(b"damaged")
    with pytest.raises(ValueError, match="missing or damaged"):
        run.select(version=1)
    assert files(run.path / "model") == before


@pytest.mark.parametrize("kind", ["timm", "vit"])
def test_an_own_image_classifier_keeps_its_class_and_ids_when_it_gains_a_class(kind, models, tmp_path):
    rows, common = image_rows(40, 0), {"disable_tqdm": True, "audit": False, "save_strategy": "no"}
    plain = Run.train(
        train=rows, model_name_or_path=models(kind), method="erm", max_steps=2, output_dir=tmp_path / "a", **common
    )
    target = image_rows(40, 1).remove_columns("label")
    run = Run.train(
        train=rows,
        target=target,
        model_name_or_path=plain.path / "model",
        fine_tune=False,
        output_dir=tmp_path / "b",
        **common,
    )
    run.select(run.ask(6).assign(label=[*CLASSES, "night"] * 2), new_classes="night")
    old, new = (AutoConfig.from_pretrained(one.path / "model") for one in (plain, run))
    assert new.architectures == old.architectures and new.id2label == old.id2label | {2: "night"}
    assert Run.open(run.path).select(head="control").predict(target).prediction.equals(plain.predict(target).prediction)


def test_a_run_from_another_runs_model_judges_neither_on_rows_that_it_was_fitted_on(run, tmp_path):
    given = run.labels()[["text", "label"]]
    rows = {"train": reviews(60, 0), "target": MARCH, "selection": given, "test": pd.concat([given, TEST])}
    later = Run.train(
        **rows, model_name_or_path=run.path / "model", fine_tune=False, output_dir=tmp_path / "b", **QUIET
    )
    assert later.results.choice.gain is None and later.results.choice.earlier == len(given)
    later.select(forget_labels=True)
    assert later.results.splits["test"].rows == len(TEST) and not later.ask(200).text.isin(given.text).any()
