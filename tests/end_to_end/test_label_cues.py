"""The labelling page asks whether the audit's cues should matter, in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect

from hf_divbias import Run
from hf_divbias.storage.folder import RunFolder
from tests.end_to_end.label_pages import QUICK, assert_usable
from tests.run.test_repair import reviews


@pytest.fixture(scope="module")
def audited(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cues")
    reviews(400, 0).to_csv(folder / "train.csv", index=False)
    rows = {"train": folder / "train.csv", "target": reviews(400, 1), "test": reviews(200, 2)}
    return Run.train(
        **rows, model_name_or_path=models("sentence"), output_dir=folder / "run", **QUICK | {"audit": True}
    )


@pytest.fixture
def run(audited, tmp_path):
    return Run.open(shutil.copytree(audited.path, tmp_path / "run"))


def test_ticked_cues_are_ignored_with_no_label(page, run, serve):
    served = serve(run)
    page.goto(served.url)
    for word in ("north", "south"):
        page.get_by_role("checkbox", name=f"“{word}”").check()
    page.keyboard.press("1")  # It would label the row behind.
    assert_usable(page)
    page.get_by_role("button", name="Ignore these 2 cues").click()
    page.get_by_role("button", name="Finish").click()
    expect(page.locator("#heading")).to_have_text("Finished", timeout=60_000)
    results, test = run.results, run.results.splits["test"]
    assert results.head == "blind" and test.accuracy > test.control.accuracy + 0.05 and run.labels().empty
    assert {*RunFolder(run.path).stored_settings()["ignore_words"]} == {"north", "south"}
    assert len(run.history()) == 2 and not run._labelling(8, 8).cues.asked


def test_cues_that_should_matter_change_nothing_and_are_asked_once(run):
    labelling, head = run._labelling(8, 8), run.results.head
    assert labelling.cues.asked
    labelling.ignore([])
    labelling.refit_if_due()
    assert run.results.head == head and not Run.open(run.path)._labelling(8, 8).cues.asked


def test_changed_training_rows_are_named_and_the_labelling_goes_on(run, tmp_path):
    reviews(400, 7).to_csv(tmp_path / "other.csv", index=False)
    folder = RunFolder(run.path)
    folder.write_settings(folder.stored_settings() | {"train_file": str(tmp_path / "other.csv")})
    labelling = run._labelling(8, 8)
    labelling.ignore([1])
    labelling.refit_if_due()
    assert "have changed" in labelling.cues.problem and labelling.queue and "blind" not in run.results.candidates
    assert run._labelling(8, 8).cues.asked
