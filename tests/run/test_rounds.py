"""Rounds of `ask` and `select`, what they report, and that a run changes wholly or not at all."""

import itertools
import os
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
from sklearn import metrics
from transformers import pipeline

from hf_divbias import Run
from hf_divbias.cli import main
from tests.tiny import CLASSES, text_rows


def reviews(count, seed):
    rows = text_rows(count, seed, shifted=seed > 0).to_pandas().drop_duplicates("text", ignore_index=True)
    return pd.DataFrame({"text": rows.text + " the" * (seed > 0), "label": [CLASSES[label] for label in rows.label]})


def answered(questions):
    return questions.assign(label=[CLASSES["great" in text] for text in questions.text])


TEST = reviews(100, 8).loc[lambda rows: ~rows.text.isin(reviews(150, 1).text)]


@pytest.fixture(scope="module")
def quick(models):
    return {
        "model_name_or_path": models("bert"),
        "num_heads": 2,
        "max_steps": 10,
        "disable_tqdm": True,
        "save_strategy": "no",
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory, quick):
    rows = {"train": reviews(200, 0), "target": reviews(150, 1), "test": TEST}
    return Run.train(**rows, output_dir=tmp_path_factory.mktemp("rounds") / "run", audit=False, **quick).path


@pytest.fixture
def run(trained, tmp_path):
    return Run.open(shutil.copytree(trained, tmp_path / "my run"))


def test_labels_add_up_a_later_one_wins_and_they_can_be_forgotten(run):
    first = answered(run.ask(8))
    second = answered(run.select(first).ask(8))
    assert not {*first.index} & {*second.index}
    assert Run.open(run.path).select(second).results.choice.rows == 16
    flipped = first[:3].assign(label=first.label[:3].map({"good": "bad", "bad": "good"}))
    counts = {name: own.rows for name, own in run.select(flipped).results.splits["selection"].classes.items()}
    assert counts == pd.concat([first[3:], second, flipped]).label.value_counts().to_dict()
    assert run.select(second[:5], forget_labels=True).results.choice.rows == 5
    assert run.select(forget_labels=True).results.head == "control" and "selection" not in run.results.splits


def test_the_printed_commands_work_round_after_round_and_lose_no_answer(run, capsys):
    def follow():
        assert (
            main(shlex.split([line for line in capsys.readouterr().out.splitlines() if "  hf-divbias" in line][-1])[1:])
            == 0
        )

    print(repr(run))
    for name in ("questions.csv", "questions-2.csv"):
        follow()
        answered(pd.read_csv(run.path / name))[:10].to_csv(run.path / name, index=False)
        assert main(["ask", str(run.path), "--output_file", str(run.path / name), "--overwrite"]) == 2
        follow()
    assert run.results.choice.rows == 20
    assert main(["ask", str(run.path), "--overwrite", "--use_cpu", "--num_threads", "1"]) == 0


def test_the_verdict_has_the_estimate_the_baseline_and_each_recall(run):
    text = repr(run.select(answered(run.ask(32))))
    test, estimate = run.results.splits["test"], run.results.choice.estimate
    assert estimate.low < estimate.value < estimate.high
    assert test.balanced_accuracy > test.control.balanced_accuracy
    for part in (
        "90% interval",
        "commonest class gives 50.0%",
        f"{test.classes['good'].recall:.1%} for good",
    ):
        assert part in text and part in (run.path / "report.html").read_text()
    assert run.select(metric="macro_f1").select().results.metric == "macro_f1"


def test_a_useless_model_is_called_so(quick, tmp_path):
    same = pd.DataFrame({"text": ["the film"] * 9, "label": ["good"] * 6 + ["bad"] * 3})
    assert "gives one class to all rows of test" in repr(
        Run.train(train=reviews(40, 0), test=same, output_dir=tmp_path, **quick)
    )


def test_probabilities_scores_and_thresholds_are_those_of_the_pipeline(run, capsys, tmp_path):
    run.select(answered(run.ask(24)))
    predicted, scores, good = run.predict(TEST), run.evaluate(TEST), TEST.label == "good"
    wanted = [
        {one["label"]: one["score"] for one in row}["good"]
        for row in pipeline("text-classification", run.path / "model", top_k=None)(list(TEST.text))
    ]
    assert list(predicted.probability_good) == pytest.approx(wanted, abs=1e-3)
    assert scores.auc == pytest.approx(metrics.roc_auc_score(good, wanted), abs=1e-3)
    assert scores.confusion == metrics.confusion_matrix(TEST.label, predicted.prediction).tolist()
    assert scores.control.accuracy == run.results.splits["test"].control.accuracy != scores.accuracy
    for kind, score in (("recall", metrics.recall_score), ("precision", metrics.precision_score)):
        found = run.evaluate(TEST, positive_class="Good", **{kind: 0.9}).threshold
        cut = run.predict(TEST, threshold=found.probability, positive_class="good").prediction == "good"
        assert score(good, cut) == pytest.approx(getattr(found, kind)) and getattr(found, kind) >= 0.9
    TEST.to_csv(file := tmp_path / "test.csv")
    words = ["evaluate", str(run.path), "--test_file", str(file), "--recall", "0.9", "--max_length", "20", "--use_cpu"]
    assert (main(words), main([*words, "--positive_class", "good"])) == (2, 0)
    assert "predict --threshold" in capsys.readouterr().out


def test_a_run_without_a_target_adopts_the_one_that_ask_is_given(quick, tmp_path):
    run = Run.train(train=reviews(60, 0), output_dir=tmp_path, **quick)
    run.select(answered(run.ask(8, target=reviews(50, 1))))
    assert len(Run.open(tmp_path).ask(8)) == 8 and run.results.target.rows == len(reviews(50, 1))


def test_only_unseen_rows_are_scored_and_the_card_keeps_the_rows_values_to_itself(quick, tmp_path):
    train = reviews(60, 0).assign(domain=lambda rows: [f"customer{n % 2}.example" for n in rows.index])
    test = pd.concat([train[:15], reviews(20, 8).assign(domain="customer3.example")])
    run = Run.train(train=train, test=test, output_dir=tmp_path / "a", **quick).select(test[15:19])
    scores, card = run.results.splits["test"], (run.path / "model/README.md").read_text()
    assert (scores.rows, scores.rows_seen_in_training, scores.rows_seen_in_selection) == (len(test) - 19, 15, 4)
    assert "leaves out 15 rows of test that the model was trained on and 4 rows" in card
    assert "customer" not in card
    assert "test" not in run.select(test).results.splits and "has no score" in repr(run)
    asked = Run.train(train=train, test=test, groups_in_card=True, output_dir=tmp_path / "b", **quick)
    assert "customer3" in (asked.path / "model/README.md").read_text()


def stored(folder):
    return {
        name: (folder / name).read_bytes()
        for name in (
            "results.json",
            "report.html",
            "model/model.safetensors",
            "heads/model.safetensors",
            "rows/index.json",
        )
    }


def test_a_kill_at_any_write_of_select_leaves_the_old_run_or_the_new_one(run, tmp_path, monkeypatch):
    """Before each rename or removal, a copy is made: it is what a kill at that moment would leave."""
    run.select(answered(run.ask(8)))
    answers, old, copies = answered(run.ask(8)), stored(run.path), (tmp_path / str(n) for n in itertools.count())
    with monkeypatch.context() as patch:
        for real in (os.rename, os.replace, os.unlink, os.rmdir):

            def watched(*arguments, real=real, **named):
                shutil.copytree(run.path, next(copies))
                return real(*arguments, **named)

            patch.setattr(os, real.__name__, watched)
        run.select(answers)
    new, seen = stored(run.path), []
    for copy in sorted(tmp_path.glob("[0-9]*"), key=lambda path: int(path.name)):
        assert not (copy / "results.json").exists() or stored(copy) in (old, new)
        seen.append(stored(Run.open(copy).path) == new)
        assert seen[-1] or stored(copy) == old
    assert seen == sorted(seen) and 3 < sum(seen) < len(seen) - 1
    for copy in (tmp_path / str(seen.index(True) + offset) for offset in (-1, 2)):
        assert Run.open(copy).select(answers).results.choice.rows == 16


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mapped files")
def test_select_moves_no_file_that_is_mapped_as_windows_demands(run, monkeypatch):
    for real in (os.rename, os.replace):

        def refusing(source, destination, real=real):
            mapped = [
                Path(line.split(None, 5)[5])
                for line in Path("/proc/self/maps").read_text().splitlines()
                if "my run" in line
            ]
            assert mapped and not any(path.is_relative_to(end) for path in mapped for end in (source, destination))
            return real(source, destination)

        monkeypatch.setattr(os, real.__name__, refusing)
    for count in (8, 16):
        assert (own := Run.open(run.path)).select(answered(own.ask(8))).results.choice.rows == count
