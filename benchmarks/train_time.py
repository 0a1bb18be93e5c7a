"""The CPU time of the default `train` with features cached, against another checkout's.

    OMP_NUM_THREADS=1 python benchmarks/train_time.py --release CHECKOUT --data_root DATA [--tasks text]

Each checkout trains twice in one process: the first run fills the cache, and the second is timed. Python's start-up
and the imports, which are the same for both, are not counted.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from datasets import Dataset, DatasetDict
from runs import data_flags
from shift_tasks import load_task
from timing import Verdicts

CLASSES = 250
TRAIN = """
import sys, time
from hf_divbias import Run
for name in ("first", "second"):
    began = time.process_time()
    Run.train(dataset=sys.argv[1], output_dir=f"{sys.argv[2]}/{name}", disable_tqdm=True)
print(time.process_time() - began)
"""


def many_classes(root: Path) -> DatasetDict:
    """Return short texts whose class is a pair of words, among others that change with the shift."""
    rng, words = np.random.default_rng(0), sorted({*" ".join(load_task("fever", root)["train"]["text"]).split()})
    words = rng.permutation([word for word in words if word.isalpha() and word.islower()])
    cues, splits = words[: 2 * CLASSES].reshape(CLASSES, 2), DatasetDict()
    for name, count, fillers in (
        ("train", 2000, words[-40:]),
        ("target", 1000, words[-80:]),
        ("test", 500, words[-80:]),
    ):
        labels = np.arange(count) % CLASSES
        texts = [" ".join(rng.permutation([*cues[label], *rng.choice(fillers, 3)])) for label in labels]
        splits[name] = Dataset.from_dict({"text": texts, "label": [f"class {label}" for label in labels]})
    return splits


TASKS = {"text": lambda root: load_task("hatecheck", root), "classes": many_classes}


def seconds(checkout: Path, data: Path, output: Path) -> float:
    """Return the time of a checkout's second run."""
    command, variables = [sys.executable, "-c", TRAIN, data, output], os.environ | {"PYTHONPATH": str(checkout)}
    done = subprocess.run(command, cwd=checkout, env=variables, check=True, stdout=subprocess.PIPE, text=True)
    return float(done.stdout.split()[-1])


def main() -> int:
    parser = data_flags(__doc__)
    parser.add_argument("--release", type=Path, required=True, help="A checkout of the version to compare with.")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    given, verdicts = parser.parse_args(), Verdicts()
    checkouts = {"own": Path(__file__).resolve().parents[1], "release": given.release.resolve()}
    for task in given.tasks:
        with tempfile.TemporaryDirectory() as name:
            TASKS[task](given.data_root).save_to_disk(data := Path(name, "data"))
            own, release = (seconds(checkout, data, Path(name, who)) for who, checkout in checkouts.items())
        verdicts.add(f"train / the release's, {task}", own, release, "s", most=0.333)
    return verdicts.close()


if __name__ == "__main__":
    sys.exit(main())
