"""`evaluate --against`: the gate before shipping."""

import json
from pathlib import Path

import pandas as pd
import pytest

from hf_divbias import Run
from hf_divbias.cli import main
from tests.tiny import CLASSES, text_rows

SOUND = {"bad": "awful", "good": "great"}


def table(name, *kinds):
    """Write so many rows of each (text, label, count)."""
    rows = [(text, label) for text, label, count in kinds for _ in range(count)]
    pd.DataFrame(rows, columns=["text", "label"]).rename_axis("id").to_csv(name)
    return name


def gate(new, old, *words, status=0):
    """Return the JSON scores of each file."""
    Path("scores.json").unlink(missing_ok=True)
    flags = ["--fail_on", "worse", "--output_file", "scores.json", "--test_file"]
    assert main(["evaluate", *map(str, [new, "--against", old, *flags, *words])]) == status
    return list(json.loads(Path("scores.json").read_text())["splits"].values()) if status < 2 else None


@pytest.fixture
def pair(keyword_model):
    """A sound model and one with a shortcut, whose classes come in the other order."""
    table("same.csv", ("north awful", "bad", 30), ("south great", "good", 30))
    table("shifted.csv", ("north awful", "bad", 30), ("south great", "good", 18), ("north great", "good", 12))
    return keyword_model("sound", **SOUND), keyword_model("lazy", Good="south", Bad="north")


def test_a_loss_on_any_file_fails_and_the_changed_rows_are_written(pair, capsys):
    sound, lazy = pair
    same, shifted = (one["against"] for one in gate(lazy, sound, "same.csv", "shifted.csv", status=1))
    assert (same["changed"], same["worse"], same["gain_intervals"]["accuracy"]) == (0, False, [0, 0])
    assert (shifted["gained"], shifted["lost"], shifted["gains"]["accuracy"]) == (0, 12, pytest.approx(-0.2))
    assert shifted["gain_intervals"]["accuracy"][0] < -0.2 < shifted["gain_intervals"]["accuracy"][1] < 0
    assert {name: (own["old"], own["new"]) for name, own in shifted["classes"].items()} == {
        "Bad": (1, 1),
        "Good": (1, 0.6),
    }
    assert "The new model is worse on shifted.csv." in capsys.readouterr().out
    changed = pd.read_csv("changed_rows.csv")
    assert (list(changed.id), list(changed.test_row)) == (list(range(48, 60)), list(range(50, 62)))
    said = changed[["text", "change", "old_prediction", "new_prediction", "test_file"]].drop_duplicates()
    assert said.to_numpy().tolist() == [["north great", "broken", "Good", "Bad", "shifted.csv"]]
    gate(sound, lazy, "same.csv", "shifted.csv")
    assert pd.read_csv("changed_rows.csv").equals(changed) and {*pd.read_csv("changed_rows-2.csv").change} == {"fixed"}
    assert main(["evaluate", lazy, "--against", sound, "--test_file", "shifted.csv"]) == 0


@pytest.mark.parametrize(("good", "status", "said"), [(20, 1, "may be chance"), (60, 0, "cannot rule out a loss")])
def test_a_loss_that_the_rows_cannot_prove_is_not_passed_in_silence(pair, capsys, good, status, said):
    table("few.csv", ("north awful", "bad", 20), ("south great", "good", good - 1), ("north great", "good", 1))
    (scores,) = gate(*pair[::-1], "few.csv", status=status)
    assert scores["against"]["gain_intervals"]["balanced_accuracy"][1] > 0 and said in capsys.readouterr().out


def test_a_new_class_counts_as_a_gain_and_hides_no_loss_on_the_old_ones(keyword_model, capsys):
    old, new = keyword_model("old", **SOUND), keyword_model("new", fraud="plot", **SOUND)
    table(
        "rows.csv", ("awful", "bad", 30), ("great", "good", 20), ("great plot plot", "good", 10), ("plot", "fraud", 30)
    )
    (scores,) = gate(new, old, "rows.csv")
    assert (scores["accuracy"], scores["against"]["old"]["accuracy"]) == pytest.approx((80 / 90, 60 / 90))
    out = capsys.readouterr().out
    assert "both models know: balanced accuracy -16.7" in out and "loses recall on 'good'" in out
    assert gate(old, new, "rows.csv", status=1)[0]["classes"]["fraud"]["recall"] == 0


def test_class_names_go_to_the_model_that_has_none(pair, keyword_model, capsys):
    unnamed = keyword_model("unnamed", LABEL_0="great", LABEL_1="awful")
    gate(pair[0], unnamed, "same.csv", status=2)
    assert "None has the same name" in capsys.readouterr().err
    assert gate(pair[0], unnamed, "same.csv", "--class_names", "good", "bad")[0]["against"]["changed"] == 0
    assert gate(unnamed, unnamed, "same.csv", "--class_names", "good", "bad")[0]["against"]["old"]["accuracy"] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--fail_on worse", "Name it with --against"),
        ("--against 2", "is no run, so it has no version 2"),
        ("--against lazy --recall 0.9", "cannot be used with --against"),
        ("--against lazy --changed_rows same.csv", "Name another --changed_rows"),
        ("--against lazy --output_file changed.csv", "takes the scores"),
    ],
)
def test_mistakes_are_named(pair, capsys, words, message):
    assert main(["evaluate", "sound", "--test_file", "same.csv", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_neither_model_is_scored_on_rows_that_one_was_fitted_on(keyword_model, capsys):
    rows = text_rows(200, 0, shifted=True).to_pandas().drop_duplicates("text")[:120]
    rows = pd.DataFrame({"text": rows.text, "label": [CLASSES[label] for label in rows.label]})
    first = keyword_model("first", LABEL_0="north", LABEL_1="south")
    quick = {"model_name_or_path": first, "class_names": CLASSES, "audit": False, "disable_tqdm": True}
    old = Run.train(train=rows[:40].rename(columns={"text": "ticket"}), output_dir="old", **quick)
    new = Run.train(train=rows[30:60], output_dir="new", **quick).select(rows[60:80], fine_tune=False)
    found = new.evaluate(rows, against=old, changed_rows="changed.parquet")
    assert (found.rows, found.against.fitted_rows) == (40, 80)
    assert found.accuracy == new.evaluate(rows[80:]).accuracy
    assert found.against.old.accuracy == old.evaluate(rows[80:]).accuracy
    differ = new.predict(rows[80:]).prediction != old.predict(rows[80:]).prediction
    assert sorted(pd.read_parquet("changed.parquet").text) == sorted(rows[80:].text[differ]) != []
    start, version = (new.evaluate(rows, against=other) for other in (first, 1))
    assert (start.rows, version.rows, version.against.model) == (70, 70, "version 1")
    assert start.against.old.accuracy == old.evaluate(pd.concat([rows[:30], rows[80:]])).accuracy
    assert version.against.old.accuracy == start.against.old.accuracy != version.accuracy
    plain = Run.train(train=rows[100:], method="erm", max_steps=1, control=False, output_dir="erm", **quick)
    assert new.evaluate(rows, against=plain).rows == 50
    rows[:80].to_csv("seen.csv", index=False)
    gate("new/model", "old", "seen.csv", status=2)
    gate("new", 9, "seen.csv", status=2)
    errors = capsys.readouterr().err
    assert "none is left to compare" in errors and "version 9" in errors
