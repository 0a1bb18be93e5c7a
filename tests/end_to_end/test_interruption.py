"""A run that gets SIGKILL, or meets a full disk, goes on to the weights of an unbroken one."""

import pytest
import torch
from datasets import DatasetDict

from tests.children import KILLED
from tests.tiny import curve, image_rows, results, weights

STEP = "hf_divbias.training.terms.TermLog.add"
CHECKPOINT = (
    "hf_divbias.training.saving.SavingTrainer._save_rng_state"  # The weights and optimiser are written by then.
)
BLOCK = "hf_divbias.features.store._append"
EXPORT = "hf_divbias.hub.export.ExportedModel._verify"
RESULTS = "hf_divbias.storage.results.Results.write"

STEPS = 14
USUAL = {"max_steps": STEPS, "save_steps": 3, "logging_steps": 1, "learning_rate": 0.01, "warmup_steps": 2}
IRM = {"method": "irm", "penalty_warmup_steps": 8, "reset_optimizer_at_switch": True, "control": False}
HEADS = {"num_heads": 3, "per_device_eval_batch_size": 1}  # Features are then stored 32 rows at a time.
FIRST = HEADS | {"backbone_training": "first", "backbone_max_steps": 7, "backbone_learning_rate": 0.01}


@pytest.fixture
def broken(launch, models):
    """Kill a run at each of `kills` in turn, resume it, and compare. Return its results and the last part's updates."""

    def run(method, processes, *kills):
        batch = dict.fromkeys(["per_device_train_batch_size", "backbone_batch_size"], 16 // processes)
        settings = {"model_name_or_path": models("dropout-bert"), **USUAL, **batch, **method}
        whole, _ = launch("whole", settings, processes)
        for kill_at in kills:
            folder, _ = launch("broken", settings, processes, KILLED, kill_at=kill_at)
            assert not (folder / "results.json").exists()
            settings = settings | {"resume_from_checkpoint": True}
        _, output = launch("broken", settings, processes)
        assert_same_end(folder, whole)
        assert results(folder)["processes"] == processes
        return results(folder), output.count("'loss'")

    return run


def assert_same_end(folder, whole):
    for part in whole.glob("[mh]*/"):
        torch.testing.assert_close(weights(folder / part.name), weights(part), atol=0, rtol=0)
    assert results(folder)["splits"] == results(whole)["splits"]
    assert curve(results(folder)["history"], "risk") == curve(results(whole)["history"], "risk")
    assert sorted(path.name for path in folder.iterdir()) == sorted(path.name for path in whole.iterdir())


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize(("step", "stored"), [(2, 0), (5, 3), (8, 6), (14, 12)])
def test_irm_killed_on_either_side_of_the_switch(broken, processes, step, stored):
    """An epoch has 5 updates and the switch comes after 8, so 6 and 12 lie inside later epochs."""
    assert broken(IRM, processes, (STEP, step))[1] == STEPS - stored


def test_a_run_killed_after_its_control_trains_neither_again(broken):
    found, updates = broken({"method": "afr"}, 1, (RESULTS, 1))
    assert updates == 0 and "control" in found["splits"]["test"]


@pytest.mark.parametrize("processes", [1, 2])
def test_heads_killed_in_a_later_epoch_extract_nothing_twice(broken, processes):
    found, updates = broken(HEADS, processes, (STEP, 11))
    assert (updates, found["rows_extracted"]) == (STEPS - 9, 60 + 4 * 21)


@pytest.mark.parametrize("processes", [1, 2])
def test_extraction_goes_on_after_its_last_whole_block(broken, processes):
    assert broken(HEADS, processes, (BLOCK, 2))[0]["rows_extracted"] == 2 * 60 - 32 + 4 * 21


@pytest.mark.parametrize("processes", [1, 2])
def test_a_half_written_checkpoint_is_passed_over(broken, processes):
    assert broken(IRM | {"save_total_limit": 1}, processes, (CHECKPOINT, 3))[1] == STEPS - 6


def test_killed_in_the_refit(broken):
    found, updates = broken(HEADS | {"refit": True}, 1, ("hf_divbias.heads.refit.refit_heads", 1))
    assert (updates, found["candidates"]["refit-1"]["kind"]) == (0, "refit")


def test_killed_in_the_export_and_again_before_the_results(broken):
    found, updates = broken(HEADS, 1, (EXPORT, 1), (RESULTS, 1))
    assert (updates, found["rows_extracted"]) == (0, 0)


@pytest.mark.parametrize(("call", "updates"), [(5, 7 - 3 + STEPS), (9, STEPS), (12, STEPS - 3)])
def test_killed_during_and_after_the_fine_tuning(broken, call, updates):
    assert broken(FIRST, 1, (STEP, call))[1] == updates


def test_killed_in_an_augmented_fine_tuning_that_keeps_its_best_checkpoint(broken, models, tmp_path):
    DatasetDict(train=image_rows(24), validation=image_rows(8, 1)).save_to_disk(tmp_path / "rows")
    pictures = {"dataset": tmp_path / "rows", "model_name_or_path": models("timm"), "diversity_weight": 1}
    broken(FIRST | pictures | {"augment": True, "backbone_checkpoints": 3, "head_figures": True}, 1, (STEP, 5))


@pytest.mark.parametrize("processes", [1, 2])
def test_group_dro_remembers_its_weights(broken, processes):
    assert (
        broken({"method": "group_dro", "group_step_size": 0.5, "control": False}, processes, (STEP, 8))[1] == STEPS - 6
    )


def test_early_stopping_remembers_its_rounds(broken):
    assert broken(IRM | {"early_stopping": "tolerant", "early_stopping_patience": 9}, 1, (STEP, 11))[1] == STEPS - 9


def test_accumulation_with_a_moving_backbone(broken):
    joint = HEADS | {"backbone_training": "joint", "gradient_accumulation_steps": 2}
    assert broken(joint, 1, (STEP, 8))[1] == STEPS - 3


@pytest.mark.parametrize(("method", "largest_file"), [(IRM, 12_000), (IRM, 30_000), (HEADS, 12_000)])
def test_a_full_disk_is_named_with_the_command_that_goes_on(launch, models, method, largest_file):
    settings = {"model_name_or_path": models("dropout-bert"), **USUAL, **method}
    folder, output = launch("broken", settings, status=2, largest_file=largest_file)
    assert "The disk is full" in output
    assert f"hf-divbias train --output_dir {folder} --resume_from_checkpoint" in output
    assert "Traceback" not in output
    launch("broken", {"resume_from_checkpoint": True})
    assert_same_end(folder, launch("whole", settings)[0])
