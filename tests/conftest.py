import gc
import os
from pathlib import Path

import pytest
import torch

from hf_divbias.cli import main
from tests import tiny

pytest_plugins = ["tests.loopback_hub"]

DATA_ROOT = os.environ.get("HF_DIVBIAS_DATA")

os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)  # The models are tiny, and results then do not depend on the machine's cores.


def pytest_collection_modifyitems(items):
    gc.freeze()  # As the command does after its imports.
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    """Only tests that ask for the real data may see it. Hiding it on import would hide it from xdist's workers."""
    os.environ.pop("HF_DIVBIAS_DATA", None)
    os.environ["HF_DIVBIAS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_environment():
    """Trainer leaves its precision in the environment, where the next one would find it."""
    yield
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("HF_DIVBIAS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def data_root():
    if not DATA_ROOT:
        pytest.skip("HF_DIVBIAS_DATA is not set")
    return Path(DATA_ROOT).resolve()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models("bert")` is the folder of a tiny random model of that kind."""
    root = tmp_path_factory.mktemp("models")

    def folder(kind):
        if not (root / kind).exists():
            with torch.random.fork_rng():  # Or a test's random numbers would depend on whether it came first.
                tiny.save_model(kind, root / kind)
        return str(root / kind)

    return folder


@pytest.fixture(scope="session", autouse=True)
def _tiny_teachers(models):
    """The default teacher would be a download. test_real_data.py has a test of that one."""
    with pytest.MonkeyPatch.context() as patch:
        kinds = {"text": "sentence", "image": "timm"}
        patch.setattr("hf_divbias.run.teacher.default_backbone", lambda modality, *_: models(kinds[modality]))
        yield


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    tiny.text_splits().save_to_disk(folder)
    return str(folder)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    tiny.image_splits().save_to_disk(folder)
    return str(folder)


@pytest.fixture
def train(tmp_path):
    """Run `hf-divbias train` in this process, with keywords as flags, and return the run's folder."""

    def run(*words, out="run", status=0, **flags):
        assert main(["train", *map(str, words), *tiny.flags(output_dir=tmp_path / out, **flags)]) == status
        return tmp_path / out

    return run
