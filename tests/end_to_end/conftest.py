import pytest

from tests import children, tiny


@pytest.fixture
def launch(tmp_path, texts, monkeypatch):
    """Run `hf-divbias train` in other processes, each run with its own cache. Return its folder and its output."""

    def run(out, flags, processes=1, status=0, **trouble):
        monkeypatch.setenv("HF_DIVBIAS_CACHE", str(tmp_path / f"{out}-cache"))
        words = tiny.flags(**{"dataset": texts, "output_dir": tmp_path / out, "use_cpu": True, **flags})
        started = children.start(words, tmp_path / "log", processes, **trouble)
        return tmp_path / out, children.finish(started, tmp_path / "log", status)

    return run
