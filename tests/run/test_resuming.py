"""Resuming goes on with the same data or not at all, and keeps the labels."""

import shutil

import pandas as pd
import pytest

from hf_divbias import Run
from hf_divbias.cli import main
from tests.tiny import CLASSES, text_rows, weights


def reviews(count, seed):
    rows = text_rows(count, seed, seed > 0).to_pandas().drop_duplicates("text")
    return rows.assign(label=[CLASSES[label] for label in rows.label])


CHANGES = {
    "flipped labels": lambda rows: rows.assign(label=rows.label.map({"good": "bad", "bad": "good"})),
    "renamed classes": lambda rows: rows.assign(label=rows.label + "ish"),
    "another text": lambda rows: rows.assign(text=[rows.text.iloc[0].upper(), *rows.text[1:]]),
    "another order": lambda rows: rows[::-1],
    "other environments": lambda rows: rows.assign(environment=list(rows.environment[::-1])),
}


@pytest.fixture
def quick(models, tmp_path):
    return {"model_name_or_path": models("bert"), "disable_tqdm": True, "audit": False, "output_dir": tmp_path / "run"}


@pytest.mark.parametrize("finished", [False, True])
def test_a_file_that_was_changed_is_refused(quick, tmp_path, capsys, finished):
    (rows := reviews(30, 0)).to_csv(file := tmp_path / "train.csv", index=False)
    run = Run.train(train=file, method="erm", max_steps=4, save_steps=2, **quick)
    resume = ["train", "--output_dir", str(run.path), "--resume_from_checkpoint"]
    if not finished:
        (run.path / "results.json").unlink()
    for change in CHANGES.values():
        change(rows).to_csv(file, index=False)
        assert main(resume) == 2
        assert "the rows or labels of train are not those" in capsys.readouterr().err
    rows.to_csv(file, index=False, sep=";")
    assert main(resume) == 0
    file.unlink()
    assert main(resume) == 0  # A finished run needs its data no more.


def test_a_finished_run_is_not_returned_for_new_rows(quick, caplog):
    rows = {"train": reviews(30, 0), "target": reviews(20, 1)}
    Run.train(**rows, **quick)
    assert Run.train(**rows, **quick, resume_from_checkpoint=True).results.choice is None
    assert "does not use" not in caplog.text
    for split in ("selection", "target", "test"):
        with pytest.raises(ValueError, match=f"labels of {split} are not"):
            Run.train(**rows | {split: reviews(9, 2)}, **quick, resume_from_checkpoint=True)


def test_labels_outlast_the_loss_of_results_and_features(quick):
    rows = {"train": reviews(30, 0), "target": reviews(20, 1), "selection": reviews(6, 2)}
    run = Run.train(**rows, **quick)
    run.select(rows["selection"][:1].assign(label="good"), rows["selection"][1:2].assign(label="bad"), reviews(8, 3))
    count, wanted = run.results.choice.rows, weights(run.path / "model")
    (run.path / "results.json").unlink()
    shutil.rmtree(run.path / "rows")
    assert Run.train(**rows, **quick, resume_from_checkpoint=True).results.choice.rows == count > 6
    pd.testing.assert_frame_equal(
        *(pd.DataFrame(w["classifier.weight"]) for w in (wanted, weights(run.path / "model"))), atol=1e-3
    )
