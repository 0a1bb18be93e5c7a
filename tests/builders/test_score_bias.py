import os
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from hf_divbias.builders import score_bias as module
from hf_divbias.builders.base import BiasModel
from hf_divbias.builders.rows import strings
from hf_divbias.builders.score_bias import score_bias
from hf_divbias.errors import UserError
from tests.builders.nli_sources import HINTS, pairs, save_encoder

NGRAMS = BiasModel("hypothesis", "ngrams", 3)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DIVBIAS_CACHE", str(tmp_path / "cache"))


def rows(columns):
    return {name: np.array(values) if name == "label" else strings(values) for name, values in columns.items()}


def hinted(size=300):
    test = {"premise": ["a"] * 3, "hypothesis": [f"a dog {word}" for word in HINTS], "label": [0, 1, 2]}
    return {"test": rows(test), "train": rows(pairs(size, "t"))}


def fine_tuned(folder):
    return BiasModel("hypothesis", str(folder), 3, folds=2, epochs=4, batch_size=30, learning_rate=1e-2)


@pytest.fixture
def fits(monkeypatch):
    """Replace the n-gram model by one that records its rows and gives its own number as every score."""
    calls = []

    def fit(_, kept, wanted):
        calls.append(set(kept))
        return np.full((len(wanted), 3), float(len(calls)))

    monkeypatch.setattr(module, "_fit_ngrams", fit)
    return calls


def test_training_rows_are_scored_out_of_fold_and_the_rest_by_the_mean(fits):
    scores = score_bias(NGRAMS, hinted(40))
    for number, kept in enumerate(fits, 1):
        assert len(kept) == 30
        assert set(np.flatnonzero(scores["train"][:, 0] == number)) == set(range(40)) - kept
    assert np.all(scores["test"] == 2.5)


def test_only_missing_and_damaged_folds_are_trained_again(fits, tmp_path):
    score_bias(NGRAMS, hinted())
    files = sorted((tmp_path / "cache").rglob("*.npy"))
    files[1].unlink()
    files[3].write_bytes(files[3].read_bytes()[:200])
    assert np.all(score_bias(NGRAMS, hinted())["test"] == (1 + 5 + 3 + 6) / 4)
    assert fits[4:] == [fits[1], fits[3]]


def test_other_data_or_settings_do_not_meet_the_cache(fits):
    retold, relabelled = hinted(), hinted()
    retold["test"]["hypothesis"][0] = "another"
    relabelled["train"]["label"][0] = (relabelled["train"]["label"][0] + 1) % 3
    for model, splits in [
        (NGRAMS, hinted()),
        (NGRAMS, retold),
        (NGRAMS, relabelled),
        (replace(NGRAMS, seed=1), hinted()),
    ]:
        before = len(fits)
        score_bias(model, splits)
        assert len(fits) == before + 4


def test_ngrams_find_the_hints():
    scores = score_bias(NGRAMS, hinted())
    assert np.all(scores["test"].diagonal() > 0.6)
    assert scores["train"].sum(1) == pytest.approx(np.ones(300))


def test_the_overlap_model_weighs_classes_equally_and_follows_its_encoder(tmp_path):
    # Copies are entailed half of the time, which is far more often than the tenth of rows overall.
    train = {"premise": ["a dog runs"] * 200, "hypothesis": ["a dog runs"] * 40 + ["nobody"] * 160}
    splits = {"train": rows({**train, "label": [1] * 20 + [0] * 180})}
    model = BiasModel("overlap", save_encoder(tmp_path / "encoder"), 2, folds=2, epochs=60, learning_rate=0.02)
    scores = score_bias(model, splits)["train"]
    assert scores[:40, 1].min() > 0.75 and scores[40:, 1].max() < 0.2
    save_encoder(tmp_path / "encoder", seed=1)
    assert not np.array_equal(score_bias(model, splits)["train"], scores)


def test_fine_tuning_finds_the_hints_and_leaves_the_generators_alone(tmp_path):
    model = fine_tuned(save_encoder(tmp_path / "encoder"))
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert score_bias(model, hinted())["test"].argmax(1).tolist() == [0, 1, 2]
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_too_few_rows_are_refused():
    with pytest.raises(UserError, match="4 folds need more training rows"):
        score_bias(NGRAMS, hinted(3))


def test_two_processes_get_the_same_scores(tmp_path):
    save_encoder(tmp_path / "encoder")
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    variables = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    subprocess.run([sys.executable, *launch, __file__, str(tmp_path)], env=variables, check=True, timeout=300)
    first, second = (np.load(tmp_path / f"rank{rank}.npy") for rank in range(2))
    assert np.array_equal(first, second)
    assert first[:2].argmax(2).tolist() == [[0, 1, 2]] * 2


if __name__ == "__main__":
    from transformers import Trainer, TrainingArguments

    folder = sys.argv[1]
    arguments = TrainingArguments(folder, use_cpu=True, bf16=True)
    assert arguments.world_size == 2
    overlap = BiasModel("overlap", f"{folder}/encoder", 3, folds=2, epochs=1)
    results = [score_bias(model, hinted())["test"] for model in (NGRAMS, fine_tuned(f"{folder}/encoder"), overlap)]
    accelerator = Trainer(torch.nn.Linear(1, 1), arguments).accelerator  # The run's own comes after the folds'.
    assert (accelerator.mixed_precision, accelerator.num_processes) == ("bf16", 2)
    np.save(f"{folder}/rank{arguments.process_index}.npy", results)
    torch.distributed.destroy_process_group()
