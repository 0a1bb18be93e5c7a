"""Threads and progress bars, on a machine that has other work and no terminal."""

import logging
import os
import sys

import datasets
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from hf_divbias import DiversityTrainer, IRMConfig, MultiHeadModel, Run
from hf_divbias.cli import main
from hf_divbias.features.inference import Inference
from hf_divbias.run import training
from hf_divbias.threads import use_threads
from hf_divbias.training.base import BaseTrainer
from tests.tiny import text_rows


def threads():
    return torch.get_num_threads(), max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")


@pytest.fixture
def callers_threads():
    """The calling program has chosen three threads for torch and two for BLAS."""
    with threadpool_limits(2, "blas"):
        torch.set_num_threads(3)
        yield
        torch.set_num_threads(1)


@pytest.mark.parametrize(("flags", "allowed"), [({}, (3, 2)), ({"num_threads": 1}, (1, 1))])
def test_only_large_work_takes_the_allowed_threads(
    train, models, texts, cache, callers_threads, monkeypatch, flags, allowed
):
    seen = {}

    def note(owner, name, stage):
        usual = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: seen.update({stage: threads()}) or usual(*a, **k))

    note(BaseTrainer, "compute_terms", "fine-tuning")
    note(DiversityTrainer, "compute_terms", "heads")
    note(training, "conclude", "selection")
    note(Inference, "_batch", "features")
    backbone = MultiHeadModel.from_backbone(models("bert"), labels=["a", "b"], num_heads=2).backbone
    monkeypatch.setattr("hf_divbias.threads._FEWEST_PARALLEL_WEIGHTS", backbone.num_parameters())
    settings = {"num_heads": 2, "max_steps": 1, "backbone_training": "first", "backbone_max_steps": 1, "audit": False}

    train(dataset=texts, model_name_or_path=models("bert"), **settings, **flags)

    assert seen == {"fine-tuning": allowed, "features": allowed, "heads": (1, 1), "selection": (1, 1)}
    assert threads() == (3, 2)


def test_threads_are_restored_after_a_failure(callers_threads):
    with pytest.raises(KeyboardInterrupt), use_threads(parallel=False):
        raise KeyboardInterrupt
    assert threads() == (3, 2)


def test_a_launched_process_gets_its_share_of_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with use_threads(parallel=False), use_threads(parallel=True):
        assert torch.get_num_threads() == 3
    assert torch.get_num_threads() == 1


def test_a_log_file_gets_plain_lines_and_no_bar(tmp_path, cache, capfd, caplog, monkeypatch):
    monkeypatch.setattr("hf_divbias.progress._SECONDS_BETWEEN_LINES", 0)
    caplog.set_level(logging.INFO, "hf_divbias")
    datasets.enable_progress_bars()
    words = ["--dataset", "digits", "--num_heads", "2", "--max_steps", "2", "--audit", "false"]
    assert main(["train", *words, "--output_dir", str(tmp_path / "run")]) == 0
    output = "".join(capfd.readouterr())
    assert "\r" not in output and "%|" not in output and "'loss'" not in output
    assert "Step 2 of 2." in caplog.messages
    assert datasets.is_progress_bar_enabled()


def test_bars_stay_on_a_terminal_and_when_asked_for(tmp_path, monkeypatch):
    assert not IRMConfig(tmp_path, disable_tqdm=False).disable_tqdm
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert not IRMConfig(tmp_path).disable_tqdm


def test_later_commands_keep_to_num_threads_and_restore_the_callers(train, models, texts, callers_threads, monkeypatch):
    run = train(dataset=texts, model_name_or_path=models("bert"), audit=False, num_threads=1)
    seen, usual = set(), Inference._batch
    monkeypatch.setattr(Inference, "_batch", lambda *given: seen.add(threads()) or usual(*given))
    Run.open(run, num_threads=1).select(text_rows(4, 9)).predict(text_rows(4))
    assert (seen, threads()) == ({(1, 1)}, (3, 2))
