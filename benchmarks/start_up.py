"""How long each `--help`, and the message for a slip, takes, against one second and against importing torch."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from timing import Verdicts, seconds, side_by_side

from hf_divbias.cli import COMMANDS

PROGRAM = Path(sys.executable).with_name("hf-divbias")
LINES = [
    "--help",
    *(f"{command} --help" for command in COMMANDS),
    "train --trian_file a.csv",
    "train --train_file none.csv",
]


def run(words: list, status: int) -> None:
    """Run a program, which must end with this status."""
    assert subprocess.run(words, capture_output=True).returncode == status, words


def main() -> int:
    jobs = {
        f"hf-divbias {line}": partial(run, [PROGRAM, *line.split()], 0 if "--help" in line else 2) for line in LINES
    }
    jobs["torch"] = partial(run, [sys.executable, "-c", "import torch"], 0)
    times, verdicts = side_by_side({name: partial(seconds, job, 1) for name, job in jobs.items()}, 3), Verdicts()
    torch = times.pop("torch")
    for name, time in times.items():
        verdicts.add(f"{name} / one second", 1000 * time, 1000, "ms", most=1)
    verdicts.add("the slowest / import torch", 1000 * max(times.values()), 1000 * torch, "ms", most=0.5)
    return verdicts.close()


if __name__ == "__main__":
    sys.exit(main())
