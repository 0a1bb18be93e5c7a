"""`hf-divbias train`: what it writes, and what it says to bad input."""

import pytest
import torch
import yaml
from datasets import DatasetDict

from hf_divbias import Run
from hf_divbias.cli import main
from hf_divbias.settings.resolve import resolve
from tests.tiny import results, text_rows, text_splits, weights


@pytest.fixture
def quick(train, models, texts):
    usual = {"dataset": texts, "model_name_or_path": models("bert"), "num_heads": 3, "max_steps": 20}
    return lambda **flags: train(**usual | flags)


def saved(folder, **splits):
    DatasetDict(splits).save_to_disk(folder)
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_results_score_every_head_on_every_labelled_split(quick, capsys):
    found = results(quick(diversity_weight=1))
    assert (found["format_version"], found["method"], found["seed"]) == (4, "diverse", 42)
    assert list(found["candidates"]) == ["control", "diverse-1", "diverse-2", "diverse-3"]
    assert set(found["splits"]) == {"train", "validation", "selection", "test"}
    test, on_selection = found["splits"]["test"], found["splits"]["selection"]["heads"]["each"]
    heads, (control, *diverse) = test["heads"], test["heads"]["each"].values()
    assert on_selection[found["choices"]["selection"]["best"]] == max(on_selection.values())
    assert (test["rows"], test["accuracy"]) == (21, heads["each"][heads["selected_head"]])
    assert (heads["control"], heads["oracle"]) == (control, max(diverse))
    assert heads["mean"] == pytest.approx(sum(diverse) / 3)
    assert {"total", "features", "training"} <= set(found["seconds"])
    assert "21 labels" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("off", "gone"),
    [
        ("refit", {"refit"}),
        ("word_head", {"words"}),
        ("target_heads", {"target"}),
    ],
)
def test_each_part_of_the_default_pool_can_be_switched_off(quick, off, gone):
    run = quick(selection_rule="accuracy", **{"refit": True, off: False})
    kinds = {made["kind"] for made in results(run)["candidates"].values()}
    assert kinds == {"plain", "diverse", "refit", "target", "words"} - gone


@pytest.mark.parametrize(
    ("given", "method"),
    [
        ({}, "adapt"),
        ({"backbone_training": "first", "metric": "accuracy", "ignore_words": ["north"]}, "adapt"),
        ({"num_heads": 64}, "diverse"),
        ({"diversity_weight": 1}, "diverse"),
        ({"max_steps": 5}, "diverse"),
        ({"backbone_training": "joint"}, "diverse"),
        ({"model_name_or_path": "none"}, "diverse"),
        ({"dataset": "bar"}, "diverse"),
    ],
)
def test_diverse_heads_are_trained_on_a_backbone_only_if_asked_for(given, method, tmp_path):
    settings = resolve({"dataset": "me/rows", "output_dir": str(tmp_path), **given})
    assert settings.run.method == resolve(settings.values).run.method == method


def test_by_default_no_step_is_taken_and_a_lone_control_can_be_adapted(train, models, tmp_path):
    data = saved(tmp_path / "data", train=text_rows(60), test=text_rows(21, 4, True))
    run = Run.open(train(dataset=data, model_name_or_path=models("bert"), word_head=False))
    assert (run.results.method, run.results.steps, list(run.results.candidates)) == ("adapt", 0, ["control"])
    assert "oracle" not in results(run.path)["splits"]["test"]["heads"]
    asked = run.ask(16, target=text_rows(40, 2, True).remove_columns("label"))
    opposite = ["bad" if text.endswith("great") else "good" for text in asked.text]
    assert run.select(asked.assign(label=opposite)).results.head == "adapted"
    assert run.select(rule="accuracy").results.head == "control"


def test_selection_labels_bear_on_no_head_but_those_that_say_so(quick, tmp_path):
    splits = text_splits()
    splits["selection"] = splits["selection"].map(lambda row: {"label": 1 - row["label"]})
    first = results(quick())
    second = results(quick(out="flipped", dataset=saved(tmp_path / "data", **splits)))
    each = [found["splits"]["test"]["heads"]["each"] for found in (first, second)]
    changed = {name for name in each[1] if each[1][name] != each[0].get(name)}
    assert "adapted" in changed
    assert all(second["candidates"][name].get("fitted_on") == "selection" for name in changed)


def test_neither_test_nor_target_labels_bear_on_the_model(quick, tmp_path):
    splits = text_splits()
    flipped = {name: splits[name].map(lambda row: {"label": 1 - row["label"]}) for name in ("test", "target")}
    first, second = quick(), quick(out="flipped", dataset=saved(tmp_path / "data", **{**splits, **flipped}))
    torch.testing.assert_close(weights(first / "model"), weights(second / "model"), atol=0, rtol=0)
    assert results(second)["splits"]["test"]["accuracy"] == pytest.approx(
        1 - results(first)["splits"]["test"]["accuracy"]
    )


def test_each_selection_split_gets_its_own_model_and_the_control_stands_for_the_rest(quick, tmp_path, capsys):
    rows = {
        name: text_rows(21, seed, True) for seed, name in enumerate(["selection_a", "selection_b", "test_a", "test"])
    }
    rows["selection_a"] = rows["selection_a"].map(lambda row: {"label": 1 - row["label"]})  # The control must change.
    run = quick(dataset=saved(tmp_path / "data", train=text_rows(60), **rows))
    splits = results(run)["splits"]
    assert sorted(path.name for path in run.glob("model*")) == ["model", "model_a", "model_b"]
    assert splits["test_a"]["heads"]["selected_on"] == "selection_a"
    assert (splits["test"]["heads"]["selected_on"], splits["test"]["heads"]["selected_head"]) == (None, "control")
    assert [name for name in splits["test_a"]["heads"]["each"] if name.startswith("adapted")] == ["adapted_a"]
    assert not any(name.startswith("adapted") for name in splits["test"]["heads"]["each"])
    assert "the main model is still the plain control" in capsys.readouterr().out
    assert "plain control" in (run / "model/README.md").read_text()


def test_a_lone_selection_split_gives_the_model(quick, tmp_path, capsys):
    rows = {"train": text_rows(60), "selection_a": text_rows(21, 1, True), "test": text_rows(21, 2, True)}
    run = quick(dataset=saved(tmp_path / "data", **rows))
    assert "test is not paired with selection_a" in capsys.readouterr().out
    files = [{path.name: data for path, data in contents(run / name).items()} for name in ("model", "model_a")]
    assert files[0] == files[1] and "model.safetensors" in files[0]


@pytest.mark.parametrize(
    ("given", "warning"),
    [
        ({"regulariser_weight": 5}, "no regulariser is named"),
        ({"method": "irm", "num_heads": 3}, "one head"),
        ({"method": "irm", "refit": True}, "does not use: refit"),
        ({"regulariser_weight": 5, "regulariser": "jacobian", "num_heads": 3}, None),
    ],
)
def test_a_setting_without_effect_gives_a_warning(given, warning, caplog, tmp_path):
    resolve({"dataset": "digits", "output_dir": str(tmp_path), **given})
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


def test_a_method_with_one_model_spends_no_time_on_the_target(quick, cache):
    found = results(quick(method="erm", backbone_training="frozen"))
    assert found["rows_extracted"] == sum(found["data"]["rows"].values()) - found["data"]["rows"]["target"]


@pytest.mark.parametrize("method", ["diverse", "irm"])
def test_run_yaml_repeats_the_run(quick, train, method):
    first = quick(method=method, seed=7, learning_rate=0.02, head_hidden_sizes=[4, 3])
    second = train(first / "run.yaml", out="again")
    torch.testing.assert_close(weights(first / "model"), weights(second / "model"), atol=0, rtol=0)


def test_flags_override_the_recipe_which_overrides_the_preset(train, tmp_path):
    (tmp_path / "recipe.yaml").write_text("dataset: digits\nmax_steps: 3\nnum_heads: 5\nlearning_rate: 1e-2\n")
    stored = yaml.safe_load((train(tmp_path / "recipe.yaml", num_heads=2) / "run.yaml").read_text())
    assert [stored[name] for name in ("num_heads", "max_steps", "learning_rate")] == [2, 3, 0.01]
    assert stored["model_name_or_path"] == "none"


@pytest.mark.parametrize("training", ["frozen", "first", "joint"])
@pytest.mark.parametrize("method", ["diverse", "erm", "irm"])
def test_only_a_frozen_backbone_keeps_its_weights(quick, models, tmp_path, method, training):
    run = quick(method=method, backbone_training=training, backbone_max_steps=2, max_steps=4)
    name = "encoder.layer.0.output.dense.weight"
    kept = torch.equal(weights(run / "model")[f"bert.{name}"], weights(tmp_path / models("bert"))[name])
    assert kept == (training == "frozen")
    assert ("heads" in results(run)["splits"]["test"]) == (method == "diverse")


def test_a_second_run_does_not_touch_the_backbone(quick, cache, monkeypatch):
    assert results(quick())["rows_extracted"] == 2 * 60 + 4 * 21
    assert results(quick(out="second", seed=1, diversity_weight=0))["rows_extracted"] == 0
    assert results(quick(out="shorter", max_length=6))["rows_extracted"] == 2 * 60 + 4 * 21


def test_a_folder_of_parquet_files_and_pairs_of_texts(quick, tmp_path):
    for name in ("train", "test"):
        rows = text_rows(20).rename_column("text", "Premise").add_column("Hypothesis", ["the film"] * 20)
        rows.to_parquet(tmp_path / "data" / f"{name}.parquet")
    assert "text_pair" in (quick(dataset=tmp_path / "data") / "model/README.md").read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"num_head": 3}, "no flag --num_head. Did you mean '--num_heads'?"),
        ({"num_heads": "many"}, "num_heads"),
        ({"diversity_weight": "strong"}, "auto or a number"),
        ({"selection_rule": "best"}, "adapt"),
        ({"num_heads": 0}, "1 or more"),
        ({"method": "irn"}, "must be one of"),
        ({"diversity_similarity": "cos"}, "cosine"),
        ({"learning_rate": "nan"}, "learning_rate"),
        ({"label_column": "lable"}, "Did you mean 'label'?"),
        ({"text_column": "body"}, "the columns are: text, label, environment"),
        ({"method": "irm", "environment_column": "site"}, "environment_column is 'site'"),
        ({"method": "irm", "per_device_train_batch_size": 1}, "to 2 or more"),
        ({"dataset": "digitz"}, "Did you mean 'digits'?"),
        ({"dataset": "user/nothing"}, "Cannot open the data set 'user/nothing'"),
        ({"dataset": "digits"}, "text"),
        ({"dataset": "digits", "dataset_options": "digit=3"}, "Did you mean 'digits'?"),
        ({"model_name_or_path": "user/nothing"}, "Cannot load the model 'user/nothing'"),
        ({"max_length": 999}, "from 5 to 64"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(quick, hub, capsys, flags, words):
    assert not contents(quick(status=2, **flags))
    assert words in capsys.readouterr().err


def test_a_single_class_is_refused(quick, tmp_path, capsys):
    quick(status=2, dataset=saved(tmp_path / "data", train=text_rows(20).filter(lambda row: row["label"] == 1)))
    assert "a single class, 'good'" in capsys.readouterr().err


def test_a_stored_run_is_never_overwritten(quick, capsys):
    before = contents(run := quick())
    quick(status=2)
    assert "already holds a run" in capsys.readouterr().err
    quick(status=2, resume_from_checkpoint=True, num_heads=4)
    assert "num_heads was 3 and is now 4" in capsys.readouterr().err
    quick(resume_from_checkpoint=True)
    assert contents(run) == before


@pytest.mark.parametrize("method", ["diverse", "irm"])
def test_a_loss_that_turns_non_finite_is_named_with_its_step(quick, capsys, method):
    run = quick(status=2, method=method, optim="sgd", learning_rate=1e30, max_grad_norm=0, head_hidden_sizes=4)
    assert "The risk became nan at step 2" in capsys.readouterr().err
    assert {path.name for path in run.glob("[!.]*")} == {"run.yaml", "fingerprints.json"}


def test_a_model_that_predicts_one_class_is_warned_of(quick, tmp_path, capsys):
    same = text_rows(21).map(lambda row: {"text": "the film"})
    quick(dataset=saved(tmp_path / "data", train=text_rows(60), test=same))
    assert "gives one class to all rows of test" in capsys.readouterr().out


def test_the_help_puts_our_flags_first(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help", "all"])
    text = capsys.readouterr().out
    assert text.index("--diversity_weight") < text.index("--penalty_weight") < text.index("--adam_beta1")


def test_head_figures_follow_every_head_and_change_nothing(train, images):
    settings = {"dataset": images, "model_name_or_path": "none", "num_heads": 2, "max_steps": 6, "diversity_weight": 1}
    plain, drawn = train(**settings), train(**settings, head_figures=True, out="drawn")
    assert results(drawn)["splits"] == results(plain)["splits"]
    points = [entry for entry in results(drawn)["history"] if "head_accuracy" in entry]
    assert [entry["step"] for entry in points] == [1, 2, 3, 4, 5, 6]
    each = results(drawn)["splits"]["test"]["heads"]["each"]
    assert points[-1]["head_accuracy"]["test"] == pytest.approx(list(each.values()), abs=1e-4)
    assert {path.name for path in drawn.glob("*.png")} == {"head_curves.png", "gradient_maps.png"}
    train(**settings, method="erm", head_figures=True, out="refused", status=2)
