"""The pages of a run and of an audit, as a browser shows them, and the commands on them."""

import os
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import sync_playwright

from hf_divbias import Run
from hf_divbias.cli import main
from hf_divbias.reporting.page import report_page
from hf_divbias.reporting.views import look_inside
from hf_divbias.run.state import RunState
from hf_divbias.storage.folder import RunFolder
from tests.tiny import FILLERS, results

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
ALONE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
MARKUP, LONG = "<i id=planted>x</i>", "balance_not_updated_after_a_cheque_is"
PHONE, DESKTOP = {"width": 390, "height": 844}, {"width": 1280, "height": 800}
FACTS = """() => {
  const all = name => [...document.querySelectorAll(name)], width = document.documentElement.clientWidth;
  const firstScreen = document.querySelector('#verdict').getBoundingClientRect().bottom;
  all('details').forEach(part => part.open = true);
  const broken = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range();
  while (texts.nextNode()) {
    if (!texts.currentNode.parentElement.closest('table, figure, .card')) continue;
    for (const word of texts.currentNode.data.matchAll(/\\w+/g)) {
      range.setStart(texts.currentNode, word.index);
      range.setEnd(texts.currentNode, word.index + word[0].length);
      if (range.getClientRects().length > 1) broken.push(word[0]);
    }
  }
  const scrolls = part => part.clientWidth && part.scrollWidth > part.clientWidth + 1;
  return {
    firstScreen, broken,
    sideways: all('html, body *:not(svg, svg *)').filter(
      part => scrolls(part) || part.getBoundingClientRect().right > width).map(part => part.outerHTML.slice(0, 80)),
    sections: Object.fromEntries(all('section').map(part => [part.id, part.innerText])),
    figures: all('.figure b').map(part => part.innerText),
    marks: all('#verdict mark').map(part => part.innerText),
    commands: all('#verdict pre').map(part => part.innerText),
    pictures: all('img').map(image => image.naturalWidth),
    curves: all('polyline').map(line => line.getBoundingClientRect().width),
    outside: all('[src], [href], script').filter(part => !(part.src || '').startsWith('data:')).length,
    planted: all('#planted').length,
  };
}"""

pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium")


@pytest.fixture(scope="module")
def shown():
    """Open a page at both sizes, check what must hold for every page, and return its facts."""

    def check(folder):
        tab.goto((folder / "report.html").absolute().as_uri())
        for size in (DESKTOP, PHONE):
            tab.set_viewport_size(size)
            page = tab.evaluate(FACTS)
            assert (page["outside"], page["planted"], page["sideways"], page["broken"]) == (0, 0, [], [])
            assert next(iter(page["sections"])) == "verdict"
            assert size == PHONE or page["firstScreen"] < size["height"]
        found = Axe().run(tab).response["violations"]
        assert not [one["id"] for one in found if one["impact"] in ("serious", "critical")]
        return page

    with sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=BROWSER, args=ALONE).new_page()
        yield check


def reviews(count, seed, strength=0.5):
    """Long texts with a mild true signal. The last word gives the class away in a share `strength` of them."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    cues, tones = (np.where(rng.random(count) < share, labels, 1 - labels) for share in (strength, 0.85))
    texts = [
        " ".join(
            [("awful", "great")[tone], MARKUP, "x" * 30, *["unknown"] * 24, *rng.choice(FILLERS, 6), "south" * int(cue)]
        )
        for cue, tone in zip(cues, tones, strict=True)
    ]
    return pd.DataFrame({"text": texts, "label": np.array([MARKUP, LONG])[labels]})


@pytest.fixture(scope="module")
def planted(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("my rows")
    rows = {"train": reviews(400, 0, 0.97), "target": reviews(200, 1), "test": reviews(200, 2)}
    for name, frame in rows.items():
        frame.rename(columns={"label": "my verdict"}).to_csv(root / f"{name}.csv", index=False)
    settings = {"model_name_or_path": models("sentence"), "label_column": "my verdict", "disable_tqdm": True}
    return Run.train(**{name: root / f"{name}.csv" for name in rows}, **settings, output_dir=root / "run")


def test_the_digits_report_has_every_part(train, shown):
    run = train(dataset="digits")
    page, test = shown(run), results(run)["splits"]["test"]
    parts = ["verdict", "figures", "findings", "disputes", "scores", "classes-1", "coverage-1"]
    assert list(page["sections"]) == [*parts, "heads", "curves", "data"]
    assert all(f"{100 * point['coverage']:.1f}" in page["sections"]["coverage-1"] for point in test["coverage"])
    assert "is better than the plain control" in page["sections"]["verdict"]
    before, after = test["control"]["balanced_accuracy"], test["balanced_accuracy"]
    assert page["figures"] == [f"{before:.1%}", f"{after:.1%}", f"{100 * (after - before):+.1f} points"]
    assert f"{100 * after:.1f}" in page["sections"]["figures"] and page["firstScreen"] < PHONE["height"]
    assert all(group in page["sections"]["scores"] for group in test["groups"])
    assert len(page["pictures"]) > 10 and min(page["pictures"]) > 0 and min(page["curves"]) > 100
    assert not re.search(r"diverse-\d", " ".join(text for name, text in page["sections"].items() if name != "heads"))


def test_a_planted_word_is_marked_and_the_commands_run_as_printed(planted, shown, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = shown(planted.path)
    assert page["marks"] == ["south"] and MARKUP in page["sections"]["scores"] and LONG in page["sections"]["data"]
    assert main(shlex.split(page["commands"][0])[1:]) == 0
    blind = planted.path.with_name("run-blind")
    page = shown(blind)
    assert RunFolder(blind).stored_settings()["ignore_words"] == ["south"]
    assert "is better than" in page["sections"]["verdict"] and LONG in page["sections"]["disputes"]
    assert main(shlex.split(page["commands"][0])[1:]) == 0 and (blind / "questions.csv").exists()


def test_an_audit_offers_commands_that_run_and_no_second_repair(planted, shown, tmp_path, monkeypatch):
    def audited(model, name):
        files = [f"--{split}_file={planted.path.with_name(f'{split}.csv')}" for split in ("train", "test")]
        assert main(["audit", os.fspath(model), *files, "--label_column", "my verdict", "--output_dir", name]) == 0
        return shown(tmp_path / name)

    monkeypatch.chdir(tmp_path)
    page = audited(planted, "before")
    assert "The model takes" in page["sections"]["verdict"] and "--ignore_findings 1" in page["commands"][0]
    assert all(main(shlex.split(command)[1:]) == 0 for command in page["commands"])
    assert "south" in RunFolder("runs/blind").stored_settings()["ignore_words"]
    after = audited("runs/blind/model", "after")
    assert "has been repaired" in after["sections"]["verdict"] and "Repair it" not in after["sections"]["verdict"]


def test_the_disputes_of_a_fine_tuned_model_go_by_its_own_answers(planted):
    state = RunState.load(RunFolder(planted.path))
    classes, answers = state.results.classes, np.ones(len(state.rows.examples.indices), dtype=int)
    views = look_inside(state.pool, state.rows, classes, "control", answers=answers)
    assert {(row.control, row.selected) for row in views.disputes} == {tuple(classes)}
    assert 'id="disputes"' in report_page(state.results, views, planted.path)


@pytest.mark.parametrize("strength", [0.9, 0.5])
def test_inferred_environments_are_named_after_a_shortcut_only_with_its_cue(
    models, shown, tmp_path, monkeypatch, strength
):
    rows = reviews(300, 0, strength)
    failed = (rows.text.str.endswith("south") != (rows.label == LONG)).to_numpy()
    monkeypatch.setattr("hf_divbias.training.clusters.Clusters.find", lambda *_: None)
    monkeypatch.setattr("hf_divbias.training.xrm.Twins.errors", lambda *_: failed)
    monkeypatch.setattr("hf_divbias.training.inferred.find_problem", lambda *_: None)
    settings = {"method": "irm", "environment_column": "auto", "backbone_training": "frozen", "max_steps": 5}
    run = Run.train(train=rows, model_name_or_path=models("sentence"), output_dir=tmp_path / "run", **settings)
    page, cued = shown(run.path), strength > 0.5
    assert page["marks"] == ["south"] * cued and ("“south”" in repr(run)) == cued
    assert ("shortcut fails" in " ".join(page["sections"].values()).lower()) == cued
    assert not cued or page["sections"]["environments"].count("south") > 4


def test_an_irm_run_on_images(train, models, images, shown):
    page = shown(train(dataset=images, method="irm", model_name_or_path=models("timm"), max_steps=6))
    assert "Balanced accuracy on 9 test rows" in page["sections"]["verdict"]
    assert "environment 1" in page["sections"]["scores"]
    assert "Penalty" in page["sections"]["curves"]
