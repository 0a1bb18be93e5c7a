"""The page for labelling, in a real browser."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from urllib.parse import urlsplit

import pandas as pd
import psutil
import pytest
from axe_playwright_python.sync_playwright import Axe
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from hf_divbias import Run
from hf_divbias.cli import main
from hf_divbias.labelling.notebook import frame
from hf_divbias.reporting.verdict import verdict
from hf_divbias.run import rounds
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.ledger import Ledger
from tests import children
from tests.tiny import text_rows

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUICK = {"audit": False, "disable_tqdm": True, "save_strategy": "no"}
MARKUP = "<i id=planted>x</i> ${document.title='planted'} {{value}}"
THINGS = ["mouse pad", "mouse", "mug", "<b>usb_stick</b>", "a class with a name of 37 characters.", "café"]
THINGS += [f"thing {n}" for n in range(25)]
PHONE, DESKTOP = {"width": 390, "height": 760}, {"width": 1280, "height": 760}
READING = 170  # Milliseconds. The page takes no answer for a row that has only just appeared.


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


def pairs(count, seed):
    """Pairs with the classes 0 and 1. Every other target row is longer than the screen."""
    rows = text_rows(count, seed, seed > 0)
    notes = [f"note {n} {MARKUP} " + ("x" * 90 + "\nthe" * 40) * (n % 2) if seed else "note" for n in range(count)]
    return pd.DataFrame({"premise": rows["text"][:], "hypothesis": notes, "label": rows["label"][:]})


@pytest.fixture(scope="module")
def trained_on_pairs(tmp_path_factory, models):
    rows = {"train": pairs(40, 0), "target": pairs(100, 1), "model_name_or_path": models("bert"), "max_length": 32}
    return Run.train(**rows, output_dir=tmp_path_factory.mktemp("pairs") / "run", **QUICK).path


@pytest.fixture(scope="module")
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


@contextmanager
def command(run, log, *flags):
    (child,) = children.start([run.path, "--port", 0, *flags], log, command="label")
    try:
        while not (found := re.search(r"Open (http\S+)", log.read_text() if log.exists() else "")):
            assert child.is_alive(), log.read_text()
            time.sleep(0.05)
        yield child, found[1]
    finally:
        child.kill()


def read(page, pause=READING):
    """Return the texts that are shown, once there was time to read them."""
    texts = page.locator("#row p")
    expect(texts).to_have_count(2)
    shown = tuple(texts.all_text_contents())
    page.wait_for_timeout(pause)
    return shown


def answer(page, key=None, pause=READING):
    shown = read(page, pause)
    page.keyboard.press(key := key or str(int("great" in shown[0])))
    return {shown: key}


def stored(page, run):
    expect(page.locator("body")).to_have_attribute("data-unsaved", "0")
    return {tuple(entry.inputs): entry.label for entry in Ledger(run.path / "ledger.jsonl").read().labels.values()}


def assert_usable(page):
    """On a phone and on a desktop, one light and one dark: no sideways scrolling, and nothing serious from axe-core."""
    wide = "[...document.querySelectorAll('html, #row, #summary, #options, dialog, #answers')]"
    wide += ".filter(part => part.scrollWidth > part.clientWidth).map(part => part.id)"
    for size, scheme in ((PHONE, "dark"), (DESKTOP, "light")):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(wide) == []
        found = Axe().run(page).response["violations"]
        assert [one for one in found if one["impact"] in ("serious", "critical")] == []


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


def fetch(url, body=None, **headers):
    parts = urlsplit(url)
    with closing(http.client.HTTPConnection(parts.netloc)) as connection:
        connection.request("POST" if body else "GET", parts.path, body, headers)
        reply = connection.getresponse()
        return reply.status, reply.getheaders(), reply.read()


@contextmanager
def hub(prefix, port, notebook):
    """Serve a notebook's HTML and, as a hub's proxy does, the page under a prefix. The page sees another host."""

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = 200, [("Content-Type", "text/html")], notebook.encode()
            if self.path.startswith(prefix):
                sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                passed = {name: value for name, value in self.headers.items() if name != "Host"}
                status, headers, body = fetch(
                    f"http://127.0.0.1:{port}{self.path.removeprefix(prefix)}", sent, **passed
                )
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def test_the_rows_need_the_secret_and_no_other_page_can_answer(page, run, serve):
    served = serve(run)
    own, exchange = urlsplit(served.url), f"{served.url}exchange"
    status, _, body = fetch(exchange, '{"tab": "a", "actions": []}')
    action = {"number": 0, "kind": "answer", "row": json.loads(body)["queue"][0]["id"], "label": 1}
    sent = json.dumps({"tab": "a", "actions": [action]})
    for path in ("/", "/exchange", "/answers", f"/{'0' * 32}/exchange"):
        assert fetch(f"http://{own.netloc}{path}")[0] == fetch(f"http://{own.netloc}{path}", sent)[0] == 403
    assert fetch(exchange, sent, Origin="null")[0] == 403
    assert [fetch(served.url + path)[0] for path in ("../results.json", "picture/1")] == [404, 404]
    assert fetch(exchange, "{")[0] == 400
    with hub("/unused", own.port, "<p>Another page</p>") as other:  # It even knows the secret.
        page.goto(other)
        post = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).catch(() => {})"
        page.evaluate(post, [exchange, sent])
    assert not Ledger(run.path / "ledger.jsonl").entries()
    assert status == fetch(exchange, sent, Origin=f"http://{own.netloc}")[0] == 200
    assert len(Ledger(run.path / "ledger.jsonl").entries()) == 1


def test_a_notebooks_frame_works_behind_a_hubs_proxy(page, run, serve, monkeypatch):
    own = urlsplit(serve(run).url)
    assert f"ssh -L {own.port}:127.0.0.1:{own.port}" in frame(own.port, own.path)
    monkeypatch.setenv("JUPYTERHUB_SERVICE_PREFIX", "/user/me/")
    with hub(f"/user/me/proxy/{own.port}", own.port, frame(own.port, own.path)) as notebook:
        page.goto(notebook)
        expect(page.locator("body")).to_contain_text("jupyter-server-proxy")
        inner = page.frame_locator("iframe")
        inner.locator("#row").click()
        page.wait_for_timeout(READING)
        page.keyboard.press("1")
        expect(inner.locator("#progress")).to_have_text("1 of 32 labelled")
        expect(inner.locator("body")).to_have_attribute("data-unsaved", "0")
        assert page.frames[1].url.startswith(notebook)
        page.goto("about:blank")
    assert [entry.label for entry in Ledger(run.path / "ledger.jsonl").entries()] == ["1"]


def test_a_bad_port_is_refused_in_a_sentence(run, capsys):
    assert main(["label", str(run.path), "--port", "99999"]) == 2
    assert "from 0 to 65535" in capsys.readouterr().err
    with pytest.raises(ValueError, match="from 0 to 65535"):
        run.label(port=-1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["label", str(run.path), "--port", str(taken.getsockname()[1])]) == 2
    assert "it is in use. Give another with --port" in capsys.readouterr().err
