import shutil
from contextlib import ExitStack

import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from hf_divbias import Run
from tests import children, tiny
from tests.end_to_end.label_pages import BROWSER, DESKTOP, QUICK, THINGS, pairs


@pytest.fixture
def launch(tmp_path, texts, monkeypatch):
    """Run `hf-divbias train` in other processes, each run with its own cache. Return its folder and its output."""

    def run(out, flags, processes=1, status=0, **trouble):
        monkeypatch.setenv("HF_DIVBIAS_CACHE", str(tmp_path / f"{out}-cache"))
        words = tiny.flags(**{"dataset": texts, "output_dir": tmp_path / out, "use_cpu": True, **flags})
        started = children.start(words, tmp_path / "log", processes, **trouble)
        return tmp_path / out, children.finish(started, tmp_path / "log", status)

    return run


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("needs Chromium")
    alone = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as driver:
        expect.set_options(timeout=60_000)
        yield driver.chromium.launch(executable_path=BROWSER, args=alone)


@pytest.fixture
def page(browser):
    """A tab, in which no script may fail and nothing may come from elsewhere."""
    tab, errors, loaded = browser.new_page(viewport=DESKTOP), [], []
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("request", lambda request: loaded.append(request.url))
    yield tab
    tab.close()
    assert not errors and all(address.startswith(("http://127.0.0.1", "data:")) for address in loaded)


@pytest.fixture(scope="session")
def trained_on_pairs(tmp_path_factory, models):
    rows = {"train": pairs(40, 0), "target": pairs(100, 1), "model_name_or_path": models("bert"), "max_length": 32}
    return Run.train(**rows, output_dir=tmp_path_factory.mktemp("pairs") / "run", **QUICK).path


@pytest.fixture(scope="session")
def trained_on_pictures(tmp_path_factory, models):
    """Each of the 31 classes has its own shade of red."""

    def pictures(greens):
        shades = [(8 * n, green, 0) for green in greens for n in range(len(THINGS))]
        return pd.DataFrame({"image": [Image.new("RGB", (40, 30), s) for s in shades], "label": THINGS * len(greens)})

    rows = {"train": pictures([0, 9]), "target": pictures([99]), "model_name_or_path": models("timm")}
    return Run.train(**rows, output_dir=tmp_path_factory.mktemp("pictures") / "run", **QUICK).path


@pytest.fixture
def run(trained_on_pairs, tmp_path):
    return Run.open(shutil.copytree(trained_on_pairs, tmp_path / "run"))


@pytest.fixture
def serve():
    """`serve(run)` starts its page. Whatever is open at the end is dropped, with no last fit."""
    with ExitStack() as stack:

        def start(run, **settings):
            served = run.label(port=0, **settings)
            stack.callback(served._shut)
            return served

        yield start
