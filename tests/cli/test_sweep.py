import csv
import fcntl
import json
import os
import signal
import threading
from argparse import ArgumentParser

import pytest
import yaml

from hf_divbias import cli
from hf_divbias.cli import commands
from hf_divbias.errors import UserError
from tests.children import quick_train

TOY = {"dataset": "toy", "method": "irm", "max_steps": 2, "dataset_options": {"size": 200, "test_size": 10}}


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sweeps").mkdir()
    (tmp_path / "sweeps" / "toy.yaml").write_text(yaml.safe_dump(TOY))

    def run(*flags, **sections):
        (tmp_path / "sweeps" / "s.yaml").write_text(yaml.safe_dump({"recipe": "toy.yaml", **sections}, sort_keys=False))
        commands.sweep(ArgumentParser(), ["sweeps/s.yaml", "--output_dir", "out", *flags], cli.main)

    return run


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Return a function that gives the seed and further flags of each cell started since it was last called."""
    record = tmp_path / "calls"
    monkeypatch.setattr("hf_divbias.cli.main", quick_train)
    record.touch()

    def take():
        lines = record.read_text().splitlines()
        record.write_text("")
        return sorted(map(json.loads, lines))

    return take


def table(tmp_path):
    return list(csv.DictReader((tmp_path / "out" / "table.csv").read_text().splitlines()))


def test_real_cells_of_which_one_fails(sweep, tmp_path):
    with pytest.raises(UserError, match=r"cell prevalence=0\.999 failed with status 2 .*train\.log.*rarest label"):
        sweep("--jobs", "2", "--max_steps", "3", grid={"dataset_options.prevalence": [0.999, 1]})

    (run,) = (path.parent for path in tmp_path.glob("out/cells/*/run/results.json"))
    settings = yaml.safe_load((run / "run.yaml").read_text())
    assert settings["max_steps"] == 3
    assert settings["dataset_options"].items() >= {"size": 200, "prevalence": 1}.items()
    failed, finished = table(tmp_path)
    assert (failed["seeds"], finished["seeds"]) == ("0", "1")
    accuracy = json.loads((run / "results.json").read_text())["splits"]["test"]["accuracy"]
    assert float(finished["splits.test.accuracy mean"]) == accuracy
    assert (tmp_path / "out" / "plot.png").is_file()
    assert (run / "model").is_dir() and not list(run.glob("checkpoint-*"))


def test_only_unfinished_cells_keep_their_checkpoints(sweep, calls, tmp_path, monkeypatch):
    monkeypatch.setenv("FAIL", "1")
    with pytest.raises(UserError):
        sweep(seeds=[1, 3])
    unfinished, finished = (run / "checkpoint-2" for run in sorted(tmp_path.glob("out/cells/*/run")))
    for checkpoint in (unfinished, finished):
        checkpoint.mkdir()
    with pytest.raises(UserError):
        sweep(seeds=[1, 3])
    assert (unfinished.exists(), finished.exists()) == (True, False)

    monkeypatch.delenv("FAIL")
    calls()
    sweep(seeds=[1, 3])
    assert calls() == [[1, "--resume_from_checkpoint"]]
    assert not unfinished.exists()


def test_only_unfinished_or_changed_cells_run_again(sweep, calls, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FAIL", "1")
    with pytest.raises(UserError, match=r"seed=1 failed.*Out of luck"):
        sweep(seeds=[1, 3])
    assert calls() == [[1], [3]]

    monkeypatch.delenv("FAIL")
    sweep(seeds=[1, 3])
    assert calls() == [[1, "--resume_from_checkpoint"]]
    assert "0.200 ± 0.100" in capsys.readouterr().out

    sweep(seeds=[1, 3], grid={"max_steps": [2]})
    assert calls() == []

    (tmp_path / "sweeps" / "toy.yaml").write_text(yaml.safe_dump({**TOY, "learning_rate": 0.5}))
    sweep(seeds=[1])
    sweep("--dataset_options", "{size: 300}", seeds=[1])
    assert calls() == [[1], [1]]


def test_cells_that_resolve_alike_share_a_run(sweep, calls, tmp_path):
    sweep("--hub_token", "hf_secret", grid={"method": ["erm", "irm"], "penalty_weight": [10, "1e2"]}, seeds=[1])
    assert len(calls()) == 3
    assert [row["seeds"] for row in table(tmp_path)] == ["1"] * 4
    assert "hf_secret" not in "".join(path.read_text() for path in tmp_path.glob("out/cells/*/cell.yaml"))


def test_variants_cross_the_grid_and_get_a_mean_and_a_heat_map(sweep, calls, tmp_path):
    variants = {"plain": {"method": "erm"}, "usual": None}
    report = ["splits.test.accuracy", "splits.test*.accuracy"]
    sections = {"variants": variants, "grid": {"max_steps": [2, 6]}, "seeds": [1, 3], "report": report}
    sweep(**sections, mean_over="max_steps", plot={"y": "variant"})
    methods = [yaml.safe_load(path.read_text())["method"] for path in sorted(tmp_path.glob("out/cells/*/cell.yaml"))]
    assert methods == ["erm"] * 4 + ["irm"] * 4
    rows = table(tmp_path)
    assert [(row["variant"], row["max_steps"]) for row in rows] == [
        (v, n) for v in variants for n in ("2", "6", "mean")
    ]
    assert [float(row[f"{report[1]} mean"]) for row in rows[:3]] == pytest.approx([0.2, 0.4, 0.3])
    assert float(rows[2][f"{report[1]} std"]) == pytest.approx(0.05)
    assert (tmp_path / "out" / "heat_map.png").is_file()


def test_a_failure_is_named_even_on_the_line_of_a_progress_bar(sweep, calls, monkeypatch):
    monkeypatch.setenv("FULL", "1")
    with pytest.raises(UserError, match=r"\)\. The disk is full"):
        sweep(seeds=[1])


def test_jobs_divide_the_cores(sweep, calls, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    sweep("--jobs", "2", seeds=[1, 2, 3])
    assert calls() == [[seed, "--num_threads", "4"] for seed in (1, 2, 3)]


def test_a_stopped_sweep_stops_its_cell(sweep, calls, tmp_path, monkeypatch):
    monkeypatch.setenv("HANG", str(os.getpid()))
    with pytest.raises(KeyboardInterrupt):
        sweep(seeds=[1, 2])
    assert calls() == [[1]]
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
    assert signal.getsignal(signal.SIGTERM) is not signal.default_int_handler


def test_a_cell_that_is_still_running_is_waited_for(sweep, calls, tmp_path):
    sweep(seeds=[1])
    (results,) = tmp_path.glob("out/cells/*/run/results.json")
    hidden = results.rename(tmp_path / "hidden")
    with (results.parents[1] / "train.log").open("ab") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        threading.Timer(0.5, hidden.rename, [results]).start()
        sweep(seeds=[1])
    assert calls() == [[1]]
    assert table(tmp_path)[0]["seeds"] == "1"


def test_a_mistyped_report_costs_no_runs(sweep, calls):
    with pytest.raises(UserError, match=r"Did you mean 'splits\.test\.accuracy'"):
        sweep(seeds=[1], report=["splits.test.acuracy"])
    sweep(seeds=[1], report=["splits.test.accuracy"])
    assert calls() == [[1]]


@pytest.mark.parametrize(
    ("flags", "sections", "message"),
    [
        ([], {"gird": {}}, "Did you mean 'grid'"),
        ([], {"grid": {"method": "irm"}}, "list of values"),
        ([], {"grid": {"method": ["irm", "nope"]}}, "In the cell method=nope"),
        ([], {"grid": {"dataset_options.sise": [10]}}, "Did you mean 'size'"),
        ([], {"grid": {"seed": [1]}}, "under `seeds`"),
        ([], {"seeds": [1, 1]}, "twice"),
        ([], {"settings": {"max_stepz": 1}}, "max_stepz"),
        ([], {"settings": {"output_dir": "x"}}, "sets output_dir"),
        ([], {"grid": {"max_steps": [1]}, "plot": {"x": "steps"}}, "must be one of: max_steps"),
        ([], {"grid": {"max_steps": [1]}, "plot": {"y": "max_steps"}}, "two different keys"),
        ([], {"grid": {"max_steps": [1]}, "mean_over": "steps"}, "must be one of: max_steps"),
        ([], {"grid": {"max_steps": [1]}, "variants": {"a": {"max_steps": 2}}}, "variant a sets max_steps"),
        (["--dataset_options", "size=9"], {"variants": {"a": {"dataset_options.size": 2}}}, "variant a sets dataset_"),
        ([], {"variants": {"a": "erm"}}, "The variant a"),
        (["--seed", "3"], {"seeds": [1]}, "varies seed"),
        (["--push_to_hub"], {}, "does not push"),
        (["--jobs", "0"], {}, "at least 1"),
    ],
)
def test_bad_sweeps_are_refused_before_any_cell(sweep, calls, tmp_path, flags, sections, message):
    with pytest.raises(UserError, match=message):
        sweep(*flags, **sections)
    assert not (tmp_path / "out").exists()
