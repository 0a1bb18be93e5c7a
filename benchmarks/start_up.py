"""How long `hf-divbias --help` takes, against one second and against importing torch."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from timing import Verdicts, seconds, side_by_side

COMMANDS = {
    "help": [Path(sys.executable).with_name("hf-divbias"), "--help"],
    "torch": [sys.executable, "-c", "import torch"],
}


def main() -> int:
    jobs = {name: partial(subprocess.run, words, check=True, capture_output=True) for name, words in COMMANDS.items()}
    times = side_by_side({name: partial(seconds, job, 1) for name, job in jobs.items()}, 3)
    verdicts = Verdicts()
    verdicts.add("hf-divbias --help / one second", 1000 * times["help"], 1000, "ms", most=1)
    verdicts.add("hf-divbias --help / import torch", 1000 * times["help"], 1000 * times["torch"], "ms", most=0.5)
    return verdicts.close()


if __name__ == "__main__":
    sys.exit(main())
