"""What the tests of the labelling page do in a browser."""

import re
import shutil
import time
from contextlib import contextmanager

import pandas as pd
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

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


def pairs(count, seed):
    """Pairs with the classes 0 and 1. Every other target row is longer than the screen."""
    rows = text_rows(count, seed, seed > 0)
    notes = [f"note {n} {MARKUP} " + ("x" * 90 + "\nthe" * 40) * (n % 2) if seed else "note" for n in range(count)]
    return pd.DataFrame({"premise": rows["text"][:], "hypothesis": notes, "label": rows["label"][:]})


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
