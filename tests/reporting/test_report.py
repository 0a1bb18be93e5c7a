"""report.html, as a browser shows it."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from datasets import ClassLabel, DatasetDict

from tests.tiny import results, text_splits

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
ALONE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
MARKUP = "<i id=planted>x</i>"
# The report forbids scripts, so a page around it does the measuring.
FRAME = """<pre id="facts"></pre><iframe src="report.html" width="{width}" height="900" onload="
const page = this.contentDocument, all = name => [...page.querySelectorAll(name)];
page.getElementById('details').open = true;
document.getElementById('facts').textContent = JSON.stringify({{
  sections: Object.fromEntries(all('section').map(part => [part.id, part.innerText])),
  pictures: all('img').map(image => image.naturalWidth),
  curves: all('polyline').map(line => line.getBoundingClientRect().width),
  outside: all('[src], [href], script').filter(part => !(part.src || '').startsWith('data:')).length,
  planted: all('#planted').length,
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
}})"></iframe>"""

pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium")


def shown(run, width=1100):
    (run / "frame.html").write_text(FRAME.format(width=width))
    words = [BROWSER, "--headless", *ALONE, "--allow-file-access-from-files", f"--user-data-dir={run / 'browser'}"]
    words += ["--no-sandbox"] * (os.geteuid() == 0)
    output = subprocess.check_output([*words, "--dump-dom", (run / "frame.html").as_uri()], text=True, timeout=120)
    page = json.loads(html.unescape(re.search(r'<pre id="facts">(.*?)</pre>', output)[1]))
    assert (page["outside"], page["planted"], page["overflow"]) == (0, 0, 0)
    assert next(iter(page["sections"])) == "verdict"
    assert page["curves"] and min(page["curves"]) > 100
    return page


def test_the_digits_report_has_every_part_and_fits_a_phone(train):
    run = train(dataset="digits")
    page, test = shown(run, width=400), results(run)["splits"]["test"]
    assert list(page["sections"]) == [
        "verdict",
        "findings",
        "scores",
        "classes-1",
        "heads",
        "disputes",
        "curves",
        "data",
    ]
    assert "beats the plain control" in page["sections"]["verdict"]
    assert f"{test['accuracy']:.1%}" in page["sections"]["verdict"]
    assert all(group in page["sections"]["scores"] for group in test["groups"])
    assert len(page["pictures"]) > 10 and min(page["pictures"]) > 0


def test_text_stays_text_and_the_shortcut_is_among_the_words(train, models, tmp_path):
    splits = DatasetDict(text_splits().map(lambda row: {"text": row["text"] + MARKUP, "environment": MARKUP}))
    splits.cast_column("label", ClassLabel(names=["bad", MARKUP])).save_to_disk(tmp_path / "data")
    run = train(dataset=tmp_path / "data", model_name_or_path=models("bert"), num_heads=3, max_steps=50)
    sections = shown(run)["sections"]
    assert MARKUP in sections["scores"] and MARKUP in sections["data"]
    assert re.search("north|south", sections["heads"])


def test_an_irm_run_on_images(train, models, images):
    page = shown(train(dataset=images, method="irm", model_name_or_path=models("timm"), max_steps=6))
    assert "The control is the same model" in page["sections"]["verdict"]
    assert "Control" in page["sections"]["scores"]
    assert "environment 1" in page["sections"]["scores"]
    assert "Penalty" in page["sections"]["curves"]
