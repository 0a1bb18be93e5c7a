"""`predict`: abstaining, large files, and several processes."""

import json
import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyarrow import parquet

from hf_divbias.cli import main
from hf_divbias.prediction.classifier import Classifier
from hf_divbias.prediction.table import Rule, predictions
from hf_divbias.settings.declarations import Reading
from tests import children
from tests.tiny import image_rows

WORDS = {"bad": "awful", "good": "great", "fraud": "plot"}


def texts(count):
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice([*WORDS.values(), "the"], rng.integers(1, 12))) for _ in range(count)]


def predict(*words, status=0):
    assert main(["predict", *map(str, words)]) == status


@pytest.fixture
def model(keyword_model):
    return keyword_model("model", **WORDS)


@pytest.fixture
def in_batches(monkeypatch):
    """From this call on, Parquet files come in batches of 8 rows, and none can be read whole."""

    def switch():
        monkeypatch.setattr("hf_divbias.data.parquet.BATCH_ROWS", 8)
        monkeypatch.setattr("hf_divbias.data.formats.MOST_TABLE_BYTES", 10)

    return switch


def test_abstaining_gives_the_coverage_and_accuracy_that_evaluate_shows(model, capsys):
    rows = pd.DataFrame({"text": texts(200)})
    rows["label"] = [max(WORDS, key=lambda name: text[3:].count(WORDS[name])) for text in rows.text]
    rows.to_csv("rows.csv", index=False)
    assert main(["evaluate", model, "--test_file", "rows.csv", "--output_file", "scores.json"]) == 0
    scores = json.loads(Path("scores.json").read_text())["splits"]["rows.csv"]
    assert "Accuracy against coverage" in capsys.readouterr().out and len(scores["coverage"]) > 4
    assert scores["coverage"][0]["accuracy"] == scores["accuracy"] < scores["coverage"][-1]["accuracy"]
    for point in scores["coverage"][::2]:
        least = point["abstain_below"]
        predict(model, "--target_file", "rows.csv", "--output_file", f"{least}.csv", "--abstain_below", least)
        said = pd.read_csv(f"{least}.csv")
        assert list(said.abstained) == list(said.prediction.isna()) == list(said.confidence < least)
        assert (said.prediction == said.label)[~said.abstained].mean() == point["accuracy"]
        assert (said.best_guess == said.label).mean() == scores["accuracy"]
        assert f"Abstained on {200 - point['rows']} rows" in capsys.readouterr().out
    predict(model, "--target_file", "rows.csv", "--output_file", "percent.csv", "--abstain_below", 80, status=2)


@pytest.mark.parametrize("ending", ["csv", "json", "jsonl", "parquet", "xlsx"])
def test_batches_give_the_file_and_the_messages_of_a_whole_table(model, in_batches, caplog, capsys, ending):
    rows = pd.DataFrame({"text": texts(45), "confidence": pd.Categorical(["=1+1", "b", "c"] * 15)})
    rows = rows.assign(when=pd.Timestamp("2020-01-02"), more=[{"a": n} if n > 20 else None for n in range(45)])
    rows.loc[[*range(8), 44], "text"] = None  # The whole first batch.
    rows.rename_axis("id").to_parquet("rows.parquet", row_group_size=13, index=True)
    out, seen = Path(f"out.{ending}"), []
    words = [model, "--target_file", "rows.parquet", "--output_file", out, "--max_length", 8, "--abstain_below", 0.6]
    for _ in range(2):
        caplog.clear()
        capsys.readouterr()
        with caplog.at_level(logging.INFO):
            predict(*words, status=2)
            refusal = capsys.readouterr().err.rpartition("error: ")[2]
            assert not list(Path().glob("*out*"))
            predict(*words, "--skip_bad_rows")
        content = parquet.read_table(out) if ending == "parquet" else out.read_bytes()
        content = pd.read_excel(out).to_csv() if ending == "xlsx" else content
        seen.append([content, refusal, capsys.readouterr().out, *caplog.messages])
        out.unlink()
        in_batches()
    assert seen[0] == seen[1]
    assert "9 of the 45 rows" in refusal and "row 45: the column 'text' is empty" in refusal
    assert "of the 36 rows of rows.parquet" in caplog.text


def test_python_gets_the_same_frame_from_batches_of_images(train, images, in_batches, tmp_path):
    run = train(dataset=images, method="erm", model_name_or_path="none", max_steps=5, control=False)
    image_rows(20, 5).to_parquet(tmp_path / "rows.parquet")
    frames = []
    for _ in range(2):
        classifier = Classifier(str(run), Reading())
        frames.append(predictions(classifier, tmp_path / "rows.parquet", None, False, Rule(classifier.classes)))
        in_batches()
    pd.testing.assert_frame_equal(*frames)
    assert frames[1].confidence.nunique() > 10


def test_a_failure_in_a_later_batch_leaves_the_earlier_file(model, in_batches, monkeypatch):
    pd.DataFrame({"text": texts(40)}).to_parquet("rows.parquet")
    Path("out.csv").write_text("earlier")
    calls, answers = [], Rule.answers

    def interrupted(rule, logits):
        calls.append(len(logits))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return answers(rule, logits)

    monkeypatch.setattr(Rule, "answers", interrupted)
    in_batches()
    predict(model, "--target_file", "rows.parquet", "--output_file", "out.csv", "--overwrite", status=130)
    assert [path.read_text() for path in Path().glob("*out*")] == ["earlier"]


def test_two_processes_write_the_same_file_as_one(model, tmp_path):
    pd.DataFrame({"text": texts(1100)}).to_parquet("rows.parquet")
    words = [tmp_path / model, "--target_file", tmp_path / "rows.parquet", "--use_cpu", "--output_file"]
    predict(*words, "one.parquet")
    started = children.start([*words, tmp_path / "two.parquet"], tmp_path / "log", 2, command="predict")
    said = children.finish(started, tmp_path / "log")
    assert Path("one.parquet").read_bytes() == Path("two.parquet").read_bytes()
    assert said.count("Wrote 1,100 predictions") == 1 and f"wrote {tmp_path}" not in said
