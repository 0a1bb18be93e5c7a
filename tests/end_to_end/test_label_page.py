"""The page for labelling, in a real browser."""

import os
import shutil
import signal
import threading
import time
from itertools import pairwise

import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect

from hf_divbias import Run
from hf_divbias.reporting.verdict import verdict
from hf_divbias.run import rounds
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.ledger import Ledger
from tests import children
from tests.end_to_end.label_pages import (
    DESKTOP,
    MARKUP,
    PHONE,
    READING,
    THINGS,
    answer,
    assert_usable,
    command,
    read,
    stored,
)


def test_64_answers_at_three_keys_a_second_land_on_the_rows_shown(page, run, serve):
    served, given = serve(run, rows=64), {}
    page.goto(served.url)
    read(page)
    began = time.monotonic()
    for count in range(64):
        given |= answer(page, pause=max(READING, 1000 * (began + count / 3 - time.monotonic()) - 20))
    assert len(given) == 64 and stored(page, run) == given
    expect(page.locator("#verdict")).to_be_visible()
    found = verdict(run.results, run.path)
    assert run.results.choice.rows == 64
    for text in (found.headline, found.standing.basis, found.standing.after.text, found.advice):
        expect(page.locator("#verdict")).to_contain_text(text)
    assert_usable(page)
    page.keyboard.press("1")
    page.keyboard.press("Enter")
    expect(page.locator("#progress")).to_have_text("64 of 128 labelled")
    expect(page.locator("#status")).to_contain_text(found.standing.after.text)
    served.close()
    expect(page.locator("#summary")).to_contain_text(f"The model is in {run.path / 'model'}")


def test_a_refit_shows_and_holds_up_neither_answers_nor_a_correction(page, run, serve, monkeypatch):
    page.goto(serve(run, round_size=2).url)
    free, select = threading.Event(), rounds.select
    monkeypatch.setattr(rounds, "select", lambda *words, **named: free.wait(120) and select(*words, **named))
    given = answer(page, "0") | answer(page, "1")
    expect(page.locator("#activity")).to_have_text("Refitting")
    given |= answer(page, "0")
    (wrong,) = answer(page, "0")
    page.keyboard.press("u")
    page.keyboard.press("1")
    assert stored(page, run) == given | {wrong: "1"}
    shown = read(page)
    free.set()
    expect(page.locator("#activity")).to_be_empty()
    assert read(page) == shown and run.results.choice.rows == 4


def test_a_double_click_a_held_key_and_a_bounce_label_one_row_each(page, run, serve):
    page.goto(serve(run).url)
    first = read(page)
    page.locator("#buttons button").last.dblclick(delay=READING)
    second = read(page)
    page.keyboard.press("Enter")  # The clicked button has not kept the focus.
    for _ in range(3):
        page.keyboard.down("0")
        third = read(page)
    page.keyboard.up("0")
    page.evaluate("['1', '0'].map(key => new KeyboardEvent('keydown', {key})).forEach(e => document.dispatchEvent(e))")
    expect(page.locator("#last")).to_contain_text("Too quick")
    assert stored(page, run) == {first: "1", second: "0", third: "1"}


def test_the_first_screen_explains_itself_and_nothing_moves(page, run, serve):
    page.goto(serve(run).url)
    expect(page.locator("#instruction")).to_contain_text("Which class fits this pair?")
    expect(page.locator("#row h2")).to_have_text(["premise", "hypothesis"])
    expect(page.locator("#row")).to_contain_text(MARKUP)
    assert_usable(page)
    places = "[...document.querySelectorAll('main button, header button')].map(b => b.getBoundingClientRect().toJSON())"
    for size in (PHONE, DESKTOP):
        page.set_viewport_size(size)
        before, scrolled = page.evaluate(places), []
        while (True, True) not in pairwise(scrolled) or all(scrolled):  # Until a long row has followed a long one.
            assert page.locator("#row").evaluate("row => row.scrollTop + scrollY") == 0
            page.keyboard.press("PageDown")
            scrolled.append(page.locator("#row").evaluate("row => row.scrollTop > 0"))
            answer(page, "s")
            assert page.evaluate(places) == before
    page.keyboard.press("a")
    expect(page.locator("#answers button").first).to_contain_text("Skipped")
    assert_usable(page)
    assert not page.locator("#planted").count() and "planted" not in page.title()


def test_31_classes_by_keyboard_alone_until_the_rows_run_out(page, trained_on_pictures, tmp_path, serve):
    run = Run.open(shutil.copytree(trained_on_pictures, tmp_path / "run"))
    page.goto(serve(run, round_size=32).url)
    red = """async image => {
        await image.decode();
        const canvas = new OffscreenCanvas(1, 1).getContext("2d");
        canvas.drawImage(image, 0, 0);
        return canvas.getImageData(0, 0, 1, 1).data[0];
    }"""
    picture, typed = page.locator("#row img"), {"<b>usb_stick</b>": "usb st", "café": "CAFE", "mouse pad": "mous"}
    for size in (PHONE, DESKTOP):
        page.set_viewport_size(size)
        row, classes = picture.bounding_box(), page.locator("#finder").bounding_box()
        assert row["x"] + row["width"] <= classes["x"] or row["y"] + row["height"] <= classes["y"]
    assert_usable(page)
    for keys in (
        ["Enter"],
        [*"zzz", "Enter", "Escape"],
        ["ArrowRight", "ArrowLeft"],
    ):  # None of these leaves an answer.
        page.wait_for_timeout(READING)
        for key in keys:
            page.keyboard.press(key)
    for count in range(31):
        expect(page.locator("#progress")).to_have_text(f"{count} of 32 labelled")
        name = THINGS[picture.evaluate(red) // 8]
        enter = page.keyboard.insert_text if name.startswith("thing") else page.keyboard.type  # That is quicker.
        enter(typed.get(name, name[:12]))
        if name == "mouse pad":
            expect(page.get_by_role("option")).to_have_text(["mouse", "mouse pad"])
            page.keyboard.press("ArrowDown")
        page.wait_for_timeout(READING)
        page.keyboard.press("Enter")
        expect(page.locator("#last .chip")).to_have_text(f"✓ {name}")
    expect(page.locator("#heading")).to_have_text("No rows are left")
    labels = {
        THINGS[Image.open(run.path / path).getpixel((0, 0))[0] // 8]: own for (path,), own in stored(page, run).items()
    }
    assert labels == {name: name for name in THINGS}
    page.locator("#finish").press("Enter")
    expect(page.locator("#heading")).to_have_text("Finished")
    assert run.results.choice.rows == 31


def test_after_a_kill_answers_are_undone_listed_and_changed(page, run, tmp_path):
    log = tmp_path / "log"
    with command(run, log) as (child, url):
        listening = [one for one in psutil.Process(child.pid).net_connections() if one.status == "LISTEN"]
        assert {one.laddr.ip for one in listening} == {"127.0.0.1"}
        page.goto(url)
        first, second, third = given = answer(page, "1") | answer(page, "0") | answer(page, "1")
        expect(page.locator("#last")).to_contain_text(f"✓ 1{third[0]}")
        assert stored(page, run) == given
        child.kill()
        children.finish([child], log, children.KILLED)
    expect(page.locator("#notice")).to_contain_text("The server does not answer")
    expect(page.locator("#buttons button").first).to_be_disabled()
    with command(run, log, "--fine_tune", "false") as (child, url):
        page.goto(url)
        read(page)
        page.keyboard.press("u")
        assert answer(page, "s") == {third: "s"}
        page.keyboard.press("a")
        expect(page.locator("#answers .chip")).to_have_text(["Skipped", "0", "1"])
        for key in ("ArrowDown", "ArrowDown", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("#instruction")).to_contain_text("This row is labelled “1”")
        answer(page, "0")
        assert stored(page, run) == {first: "0", second: "0"}
        page.locator("#finish").click()
        expect(page.locator("#heading")).to_have_text("Finished")
        assert verdict(run.results, run.path).headline in " ".join(children.finish([child], log).split())
    assert run.results.splits["selection"].classes["0"].rows == 2


@pytest.mark.parametrize("times", [1, 2])
def test_ctrl_c_finishes_and_a_second_leaves_the_run_as_it_was(page, run, tmp_path, times):
    log, before = tmp_path / "log", (run.path / "results.json").read_bytes()
    with command(run, log) as (child, url):
        page.goto(url)
        given = answer(page)
        assert stored(page, run) == given
        with RunFolder(run.path).locked():  # So that the last fit lasts.
            os.kill(child.pid, signal.SIGINT)
            expect(page.locator("#heading")).to_have_text("Finishing")
            if times == 2:
                os.kill(child.pid, signal.SIGINT)
                assert "The answers are stored" in children.finish([child], log, 130)
                assert (run.path / "results.json").read_bytes() == before and stored(page, run) == given
                return
        expect(page.locator("#heading")).to_have_text("Finished")
        children.finish([child], log)
    assert run.results.choice.rows == 1


def test_it_says_what_holds_a_fit_up(page, run, serve, monkeypatch):
    served, free, finish, wishes = serve(run, round_size=1, fine_tune=False), threading.Event(), rounds.finish, []

    def slow_finish(state, fine_tune, progress):
        wishes.append(fine_tune)
        if len(wishes) == 1:
            raise OSError("No space left on device")
        progress(0.25, 180)
        return free.wait(120) and finish(state, fine_tune, progress)

    monkeypatch.setattr(rounds, "finish", slow_finish)
    page.goto(served.url)
    with RunFolder(run.path).locked():
        given = answer(page)
        expect(page.locator("#notice")).to_contain_text("Another command is using this run")
        given |= answer(page)
        assert stored(page, run) == given
    expect(page.locator("#notice")).to_be_hidden()
    page.locator("#finish").click()
    expect(page.locator("#notice")).to_contain_text("No space left on device")
    page.locator("#finish").click()
    expect(page.locator("#work")).to_have_text("Fine-tuning your model: 25%, about 3 minutes left.")
    assert page.locator("#work progress").evaluate("bar => bar.position") == 0.25
    free.set()
    expect(page.locator("#heading")).to_have_text("Finished")
    assert served.finished.wait(60) and wishes == [False, False] and run.results.choice.rows == 2


def test_an_answer_whose_reply_is_lost_is_stored_once(page, run, serve):
    page.goto(serve(run).url)
    lost = []

    def lose_the_first_reply(route):
        if lost or not route.request.post_data_json["actions"]:
            return route.continue_()
        lost.append(route.fetch().status)
        return route.abort()

    page.route("**/exchange", lose_the_first_reply)
    given = answer(page)
    assert stored(page, run) == given and lost == [200]
    assert len(Ledger(run.path / "ledger.jsonl").entries()) == 1
    page.unroute_all(behavior="ignoreErrors")
