"""Several processes do the work of one."""

import re
from datetime import timedelta

import pytest
import torch
import yaml
from accelerate.commands.config.config_args import load_config_from_file

from tests import children
from tests.tiny import ROOT, curve, flags, results, weights

CONFIGS = ROOT / "trainers" / "accelerate"
IRM = {"method": "irm", "penalty_weight": 10, "penalty_warmup_steps": 3}
HEADS = {"num_heads": 3, "head_hidden_sizes": 4}
METHODS = {
    "irm": IRM,
    "irm-last": {"method": "irm"},
    "irm-unbiased": IRM | {"control": False, "penalty_form": "unbiased", "gradient_accumulation_steps": 2},
    "irm-stopping": IRM | {"control": False, "early_stopping": "strict", "early_stopping_patience": 1},
    "erm": {"method": "erm"},
    "group_dro": {"method": "group_dro", "group_step_size": 0.5, "control": False},
    "dfr": {"method": "dfr", "backbone_training": "first", "backbone_max_steps": 3},
    "frozen": HEADS,
    "tokens": {"num_heads": 3, "diversity_space": "tokens"},
    "first": HEADS | {"backbone_training": "first", "backbone_max_steps": 3, "backbone_learning_rate": 0.05},
    "joint": HEADS | {"backbone_training": "joint", "backbone_learning_rate": 0.05, "diversity_score": "probability"},
}
# Plain gradient descent, unlike Adam, would show a gradient that is scaled wrongly.
DESCENT = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "max_steps": 9, "logging_steps": 1}


def batch(rows):
    return {"per_device_train_batch_size": rows, "backbone_batch_size": rows, "per_device_eval_batch_size": 4}


def approximate(scores):
    """AUC and calibration error may differ by the rounding of the logits. All other scores are counts."""
    if not isinstance(scores, dict):
        return scores
    return {
        name: pytest.approx(value, abs=1e-4) if name in ("auc", "calibration_error") else approximate(value)
        for name, value in scores.items()
    }


def assert_same_run(one, two):
    alone, together = results(one), results(two)
    assert (alone["processes"], together["processes"]) == (1, 2)
    folder = "heads" if alone["method"] == "diverse" else "model"
    wanted, found = weights(one / folder), weights(two / folder)
    assert wanted.keys() == found.keys()
    if "reached" in alone["candidates"].get("irm", {}):
        # That layer is solved for on features that differ by rounding, and its weights reach 35 where others stay
        # near 1. So it is compared in units of its largest weight.
        size = wanted["classifier.weight"].abs().max()
        wanted, found = ({n: w / size if "classifier" in n else w for n, w in own.items()} for own in (wanted, found))
    for name in wanted:  # The added heads solve linear systems on the features, which magnifies rounding.
        torch.testing.assert_close(found[name], wanted[name], atol=2e-3 if "added" in name else 2e-5, rtol=1e-4)
    assert curve(together["history"], "risk") == pytest.approx(curve(alone["history"], "risk"), abs=1e-4)
    assert together["splits"] == approximate(alone["splits"])  # No split of 21 rows divides into these batches.
    assert together["rows_extracted"] == alone["rows_extracted"]


@pytest.mark.parametrize("method", METHODS)
def test_two_processes_at_half_the_batch_end_as_one_does(launch, models, method):
    settings = {"model_name_or_path": models("bert"), **DESCENT, **METHODS[method]}
    one, _ = launch("one", settings | batch(16))
    two, output = launch("two", settings | batch(8), processes=2)
    assert_same_run(one, two)
    written = re.findall(rf"wrote ({re.escape(str(two))}.*)", output)
    assert all(path.endswith("rng_state_1.pth") for path in written), written
    assert output.count("The model is in ") == 1


def test_waiting_for_another_process_does_not_time_out(launch, models):
    """DFR has no training step: its processes only wait for locks, features, the fit and the run's files."""
    settings = {"model_name_or_path": models("bert"), "method": "dfr", "control": False}
    run, _ = launch("run", settings, processes=2, timeout=timedelta(milliseconds=1))
    assert results(run)["processes"] == 2


def test_the_shipped_cpu_config_joins_two_processes(launch, models, texts, tmp_path):
    settings = {"model_name_or_path": models("bert"), **DESCENT, **IRM}
    one, _ = launch("one", settings | batch(16))
    words = flags(dataset=texts, output_dir="two", use_cpu=True, **settings | batch(8))
    launcher = ["--config_file", CONFIGS / "multi_cpu.yaml", "--main_process_port", children.free_port()]
    children.program("accelerate", "launch", *launcher, ROOT / "trainers/run.py", *words, cwd=tmp_path)
    assert_same_run(one, tmp_path / "two")


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["irm", "frozen"])
def test_the_shipped_gpu_config_joins_two_processes(launch, models, texts, tmp_path, method):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    settings = {"model_name_or_path": models("bert"), **DESCENT, **METHODS[method]}
    one, _ = launch("one", settings | batch(16))
    words = flags(dataset=texts, output_dir="two", **settings | batch(8))
    launcher = ["--config_file", CONFIGS / "multi_gpu.yaml", "--main_process_port", children.free_port()]
    children.program("accelerate", "launch", *launcher, "-m", "hf_divbias", "train", *words, cwd=tmp_path)
    assert_same_run(one, tmp_path / "two")


def test_processes_that_would_train_independent_copies_are_refused(launch, models):
    if torch.accelerator.is_available():
        pytest.skip("here the processes would join up")
    run, output = launch("run", {"model_name_or_path": models("bert"), "use_cpu": False}, processes=2, status=2)
    assert "each would train its own copy" in output
    assert not run.exists()


def test_every_process_ends_on_a_mistake_that_only_the_first_can_see(launch, models, tmp_path):
    (tmp_path / "run" / "model").mkdir(parents=True)
    _, output = launch("run", {"model_name_or_path": models("bert")}, processes=2, status=2)
    assert "already holds a run" in output
    assert "Traceback" not in output


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_accelerate_reads_the_shipped_configs(path):
    assert load_config_from_file(str(path)).num_processes == yaml.safe_load(path.read_text())["num_processes"] > 1


def test_two_runs_at_once_extract_the_shared_features_once(models, texts, tmp_path, cache):
    settings = {"dataset": texts, "model_name_or_path": models("bert"), "max_steps": 3, "per_device_eval_batch_size": 1}
    started = {n: children.start(flags(output_dir=tmp_path / n, **settings), tmp_path / f"{n}.log") for n in "ab"}
    for name, processes in started.items():
        children.finish(processes, tmp_path / f"{name}.log")
    assert sum(results(tmp_path / name)["rows_extracted"] for name in "ab") == 2 * 60 + 4 * 21
    torch.testing.assert_close(weights(tmp_path / "a/heads"), weights(tmp_path / "b/heads"), atol=0, rtol=0)
