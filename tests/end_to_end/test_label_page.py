"""The page for labelling, in a real browser."""

import base64
import io
import shutil
import time
import urllib.error
import urllib.request

import numpy as np
import pandas as pd
import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from hf_divbias import Run
from hf_divbias.labelling.session import SKIP
from tests import children
from tests.tiny import image_rows, text_rows

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUICK = {"num_heads": 2, "max_steps": 5, "disable_tqdm": True, "save_strategy": "no"}
PATIENCE = 60_000


@pytest.fixture
def page():
    if not BROWSER:
        pytest.skip("needs Chromium")
    alone = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=BROWSER, args=alone).new_page()
        expect.set_options(timeout=PATIENCE)
        yield tab


def serving(run, log):
    port = children.free_port()
    (child,) = children.start([run.path, "--port", port], log, command="label")
    while "Open http" not in (log.read_text() if log.exists() else ""):
        assert child.is_alive(), log.read_text()
        time.sleep(0.1)
    return child, f"http://127.0.0.1:{port}"


def label_by_keyboard(page, first, last):
    for count in range(first, last):
        expect(page.locator("#progress")).to_have_text(f"{count} of 32 labelled")
        picture = Image.open(
            io.BytesIO(base64.b64decode(page.locator("#row img").get_attribute("src").partition(",")[2]))
        )
        page.keyboard.press("2" if np.mean(picture) > 113 else "1")
    expect(page.locator("#progress")).to_have_text(f"{last} of 32 labelled")


def test_32_images_by_keyboard_with_a_kill_in_the_middle(page, models, tmp_path):
    rows = {"train": image_rows(20), "target": image_rows(50, 1)}
    run, log = (
        Run.train(**rows, model_name_or_path=models("timm"), output_dir=tmp_path / "run", **QUICK),
        tmp_path / "log",
    )
    child, url = serving(run, log)
    try:
        assert {one.laddr.ip for one in psutil.Process(child.pid).net_connections() if one.status == "LISTEN"} == {
            "127.0.0.1"
        }
        with pytest.raises(urllib.error.HTTPError, match="404"):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"{url}/gradio_api/file={run.path}/results.json"
            )
        loaded = []
        page.on("response", lambda response: loaded.append(response.url))
        page.goto(url)
        label_by_keyboard(page, 0, 13)
        child.kill()
        children.finish([child], log, children.KILLED)
        child, url = serving(run, log)
        page.goto(url)
        label_by_keyboard(page, 13, 22)
        expect(page.locator("#status")).to_contain_text("90% interval")
        page.keyboard.press("u")
        label_by_keyboard(page, 21, 32)
        expect(page.locator("#row")).to_contain_text("The model is in")
        page.locator("#finish").click()
        assert "The model is in" in children.finish([child], log)
    finally:
        child.kill()
    assert all(address.startswith(("http://127.0.0.1", "data:", "blob:")) for address in loaded)
    assert run.results.choice.rows == 32 and run.results.splits["selection"].accuracy > 0.9
    assert run.evaluate(image_rows(20, 2)).accuracy > 0.9


@pytest.fixture(scope="module")
def many_classes(tmp_path_factory, models):
    markup = "<i id=planted>x</i> ${document.title='planted'} {{value}}"
    train = pd.DataFrame({"text": text_rows(48)["text"][:], "label": [f"<b>class {n % 12}</b>" for n in range(48)]})
    target = pd.DataFrame({"text": [f"{text} {markup}" for text in text_rows(12, 1, True)["text"]]})
    folder = tmp_path_factory.mktemp("many") / "run"
    return Run.train(train=train, target=target, model_name_or_path=models("bert"), output_dir=folder, **QUICK), markup


def test_many_classes_get_a_search_box_and_text_stays_text(page, many_classes, tmp_path):
    run = Run.open(shutil.copytree(many_classes[0].path, tmp_path / "run"))
    served = run.label(port=children.free_port())
    try:
        page.goto(served.url)
        expect(page.locator("#row")).to_contain_text(many_classes[1])
        page.get_by_label("Type to find the class").fill("class 11")
        page.get_by_role("option", name="<b>class 11</b>").click()
        expect(page.locator("#progress")).to_have_text("1 of 32 labelled")
        assert not page.locator("#planted").count() and "planted" not in page.title()
    finally:
        served.close()
    assert run.results.splits["selection"].classes["<b>class 11</b>"].rows == 1


def test_skips_undos_and_stale_clicks(many_classes, tmp_path):
    run = Run.open(shutil.copytree(many_classes[0].path, tmp_path / "run"))
    labelling = run._labelling(32, 2)
    labelling.answer(skipped := labelling.current, SKIP)
    labelling.answer(skipped, 3)
    labelling.answer(second := labelling.current, 4)
    assert (labelling.count, run.results.choice.rows) == (1, 1)
    labelling.undo()
    assert (labelling.current, labelling.count) == (second, 0)
    with (run.path / "ledger.jsonl").open("a") as log:
        log.write('{"row": 1, "la')
    again, seen = run._labelling(32, 20), []
    assert "selection" not in run.results.splits
    while again.current is not None:
        seen.append(again.current)
        again.answer(again.current, len(seen) % 2)
    assert second in seen and skipped not in seen and run.results.choice.rows == 11


def test_a_skip_does_not_move_the_refits(many_classes, tmp_path):
    run = Run.open(shutil.copytree(many_classes[0].path, tmp_path / "run"))
    labelling = run._labelling(32, 3)
    for label in (SKIP, 0, 1, 2):
        labelling.answer(labelling.current, label)
    assert run.results.choice.rows == 3
