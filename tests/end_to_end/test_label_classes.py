"""A class is added on the labelling page, in a real browser."""

import shutil

from playwright.sync_api import expect

from hf_divbias import Run
from tests.end_to_end.label_pages import MARKUP, READING, answer, assert_usable, read, stored


def name_class(page, name=None):
    shown = read(page)
    page.keyboard.press("n")
    expect(page.get_by_label("Its name")).to_be_focused()
    if name:
        page.keyboard.insert_text(name)
    page.keyboard.press("Enter")
    return shown


def test_a_class_gets_a_key_outlasts_a_restart_and_is_taken_back_by_undo(page, run, serve):
    served, buttons = serve(run, round_size=100), page.locator("#buttons button")
    page.goto(served.url)
    expect(page.locator("#run")).to_contain_text("target: ")
    read(page)
    page.get_by_role("button", name="New class").click()
    assert_usable(page)
    page.keyboard.type("1us")  # These keys would label, undo and skip.
    page.keyboard.press("Escape")
    name_class(page, "fruad")
    expect(buttons).to_have_text(["00", "11", "2fruad"])
    page.keyboard.press("u")
    expect(buttons).to_have_text(["00", "11"])
    given = {name_class(page, MARKUP): MARKUP, name_class(page): "other", name_class(page, " Other "): "other"}
    assert stored(page, run) == given
    served._shut()
    page.goto(serve(run, round_size=100).url)
    expect(buttons).to_have_text(["00", "11", f"2{MARKUP}", "3other"])
    given |= dict.fromkeys(answer(page, "3"), "other")
    assert stored(page, run) == given and not page.locator("#planted").count()
    page.locator("#finish").click()
    expect(page.locator("#heading")).to_have_text("Finished")
    assert run.results.classes == ["0", "1", MARKUP, "other"]


def test_among_many_classes_a_name_that_is_not_found_is_added(page, trained_on_pictures, tmp_path, serve):
    run = Run.open(shutil.copytree(trained_on_pictures, tmp_path / "run"))
    page.goto(serve(run).url)
    expect(page.locator("#search")).to_be_focused()
    page.wait_for_function("document.querySelector('#row img').complete")
    for keys in ("new thing+", "new"):
        page.keyboard.type(keys)
        page.wait_for_timeout(READING)
        page.keyboard.press("Enter")
        expect(page.get_by_role("option")).to_have_count(32)
    assert list(stored(page, run).values()) == ["new thing"] * 2
