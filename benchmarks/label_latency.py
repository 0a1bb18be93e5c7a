"""How soon the next row follows a key on the labelling page, at rest and during a refit, against 100 ms.

python benchmarks/label_latency.py [--task hatecheck] [--run RUN] [--answers 64]

It trains on a task of shift_tasks.py, whose data HF_DIVBIAS_DATA names, or else works on a copy of a finished run with
at most ten classes. Chromium then gives three answers a second. A time runs from the key's event to the end of the
first frame that has the next row, with its picture decoded. The time until the answer is on disk is given too.
"""

import argparse
import logging
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright
from shift_tasks import TASKS, load_task
from timing import Verdicts

from hf_divbias import Run
from hf_divbias.labelling.page import LabelPage

_PROBE = """
window.times = [];
const frame = () => new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)));
const until = async holds => { do await frame(); while (!holds()); };
addEventListener("keydown", async event => {
  const row = document.getElementById("row"), before = row.dataset.id;
  await until(() => row.dataset.id && row.dataset.id !== before);
  await row.querySelector("img")?.decode();
  const shown = performance.now() - event.timeStamp;
  if (document.body.dataset.unsaved !== "0") await until(() => document.body.dataset.unsaved === "0");
  times.push({at: event.timeStamp, shown, stored: performance.now() - event.timeStamp});
}, {capture: true});
"""


def measure(served: LabelPage, answers: int) -> list[dict[str, float]]:
    """Return for each key the milliseconds until `shown` and until `stored`, and whether the model was `refitting`."""
    rng, refitting = np.random.default_rng(0), []
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.add_init_script(_PROBE)
        page.goto(served.url)
        page.locator("#row > *").wait_for()
        keys = page.locator("#buttons kbd").all_text_contents()
        for _ in range(answers):
            time.sleep(1 / 3)
            refitting.append(served._labelling.refitting)
            page.keyboard.press(str(rng.choice(keys)))
        time.sleep(2)
        times = sorted(page.evaluate("times"), key=lambda one: one["at"])
    if len(times) < answers:
        sys.exit(f"No row followed {answers - len(times)} keys. The target needs more rows than --answers.")
    return [one | {"refitting": busy} for one, busy in zip(times, refitting, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=TASKS, default="hatecheck")
    parser.add_argument("--run", type=Path)
    parser.add_argument("--answers", type=int, default=64)
    flags = parser.parse_args()
    logging.getLogger("hf_divbias").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        if flags.run:
            run = Run.open(shutil.copytree(flags.run, folder, dirs_exist_ok=True))
        else:
            rows = load_task(flags.task, Path(os.environ["HF_DIVBIAS_DATA"]))
            run = Run.train(train=rows["train"], target=rows["target"], output_dir=folder, disable_tqdm=True)
        served = run.label(rows=1000, port=0, fine_tune=False)
        times = measure(served, flags.answers)
        served.close()
    verdicts = Verdicts()
    for refitting, when in ((False, "at rest"), (True, "during a refit")):
        if own := [one for one in times if one["refitting"] == refitting]:
            shown, stored = ([one[name] for one in own] for name in ("shown", "stored"))
            for name, values in (("next row", shown), ("on disk", stored)):
                print(f"{len(own)} keys {when}, {name}: median {np.median(values):.0f} ms, most {max(values):.0f} ms")
            verdicts.add(f"key to row {when}, 95th percentile / 100 ms", np.percentile(shown, 95), 100, "ms", most=1)
    return verdicts.close()


if __name__ == "__main__":
    sys.exit(main())
