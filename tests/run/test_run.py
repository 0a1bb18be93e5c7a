"""`Run` from Python, on frames."""

import re

import pandas as pd
import pytest
import torch
from datasets import Dataset

from hf_divbias import IRMConfig, IRMTrainer, MultiHeadModel, Run
from hf_divbias.cli import main
from hf_divbias.run.backbones import DEFAULT_BACKBONES
from hf_divbias.settings.resolve import resolve
from tests.tiny import CLASSES, ROOT, flags, image_rows, text_rows, weights


def reviews(count, seed):
    rows = text_rows(count, seed, shifted=seed > 0).to_pandas()[["text", "label"]]
    return rows.assign(label=[CLASSES[label] for label in rows.label])


def photos(count, seed):
    rows = image_rows(count, seed)
    for number, row in enumerate(rows):
        row["image"].save(f"{seed}-{number}.png")
    return pd.DataFrame(
        {"image": [f"{seed}-{n}.png" for n in range(count)], "label": [CLASSES[n] for n in rows["label"]]}
    )


@pytest.fixture
def quick(models, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return {"model_name_or_path": models("bert"), "num_heads": 3, "max_steps": 40, "disable_tqdm": True}


@pytest.mark.parametrize(("make", "model"), [(reviews, "distilbert"), (photos, "timm")])
def test_the_example_of_the_readme(quick, models, monkeypatch, hub, make, model):
    for task in DEFAULT_BACKBONES:
        monkeypatch.setitem(DEFAULT_BACKBONES, task, models(model))
    truth, test = make(40, 1), make(20, 2)
    names = {"labelled": make(60, 0), "unlabelled": truth.drop(columns="label"), "held_out": test}
    names |= {"new_rows": test.set_axis(range(100, 120)), "your_labels": lambda rows: truth.label[rows.index]}
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    exec(code.replace("me/robust", "robust"), names)
    run, predicted = Run.open("runs/tickets"), names["run"].predict(names["new_rows"])
    assert run.results.choices["selection"].rows == 8
    assert list(predicted.index) == list(range(100, 120))
    assert (predicted.prediction == predicted.label).mean() == run.results.splits["test"].accuracy
    assert not {*run.ask(8).index} & {*names["questions"].index}


def test_frames_data_sets_and_the_command_give_equal_weights(quick):
    frames = {split: reviews(40, seed) for seed, split in enumerate(["train", "target", "selection"])}
    for split, frame in frames.items():
        frame.to_csv(f"{split}.csv", index=False)
    assert (
        main(["train", *flags(output_dir="command", **quick, **{f"{name}_file": f"{name}.csv" for name in frames})])
        == 0
    )
    runs = [
        Run.train(**frames, output_dir="frames", **quick),
        Run.train(
            dataset={name: Dataset.from_pandas(rows) for name, rows in frames.items()}, output_dir="sets", **quick
        ),
    ]
    for run in runs:
        for part in ("model", "heads"):
            torch.testing.assert_close(
                weights(run.path / part), weights(run.path.with_name("command") / part), atol=0, rtol=0
            )
        assert list(run.ask(5).text) == list(Run.open("command").ask(5).text)
        assert "--train_file YOUR_TRAIN_FILE" in run.results.card.command


def test_images_in_memory_are_asked_as_files_and_known_again(quick):
    rows = {"train": image_rows(20), "target": image_rows(6, 1)}
    run = Run.train(**rows, output_dir="run", **quick | {"model_name_or_path": "none"})
    first = run.ask(4)
    run.select(first.assign(label=[CLASSES[index % 2] for index in first.index]))
    assert sorted([*first.index, *run.ask(4).index]) == list(range(6))


def test_a_notebook_shows_the_verdict_and_a_failed_select_changes_nothing(quick):
    run = Run.train(train=reviews(40, 0), test=reviews(20, 1), output_dir="<b>", **quick)
    assert "is still the plain control" in run._repr_html_() and "<b>/" not in run._repr_html_()
    assert "Balanced accuracy on 20 test rows" in repr(run)
    with pytest.raises(ValueError, match="selection_rule is 'best'"):
        run.select(reviews(9, 2), rule="best")
    with pytest.raises(ValueError, match="Give labelled rows"):
        run.select()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": reviews(9, 0).assign(label=["good", None, *["bad"] * 7])}, "<train>, row 2: the label is empty"),
        ({"train": reviews(9, 0).rename(columns={"label": "verdict"})}, "Name it with --label_column"),
        ({"test": reviews(3, 0).assign(label="god")}, "Did you mean 'good'"),
        ({"train": [("a", 1)]}, "must be a DataFrame, a Dataset or a path"),
        ({"num_head": 3}, "Did you mean 'num_heads'"),
    ],
)
def test_frames_pass_the_checks_of_files(quick, tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        Run.train(**{"train": reviews(9, 0), "output_dir": "run", **quick, **change})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("training", "model", "rate"), [("frozen", "bert", 3e-3), ("joint", "bert", 5e-5), ("joint", "none", 3e-3)]
)
def test_irm_has_the_same_defaults_in_python_and_in_the_command(quick, models, training, model, rate):
    name = model if model == "none" else models(model)
    heads = MultiHeadModel.from_backbone(name, labels=CLASSES, num_heads=0, pixel_shape=(1, 2, 2))
    ours = IRMTrainer(heads, IRMConfig("out", backbone_training=training)).args
    given = {"train_file": "a.csv", "method": "irm", "model_name_or_path": name, "backbone_training": training}
    theirs = resolve(given | {"output_dir": "out"}).args
    assert ours.learning_rate == theirs.learning_rate == rate
    assert (ours.train_batch_size, ours.max_grad_norm) == (theirs.train_batch_size, theirs.max_grad_norm)
