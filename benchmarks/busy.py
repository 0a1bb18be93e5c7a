"""How much longer the demo takes beside one busy process than on an idle machine. The target is at most twice."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

DEMO = [sys.executable, "-m", "hf_divbias", "train", "--dataset", "digits", "--output_dir"]
BUSY = [sys.executable, "-c", "while True: pass"]


def demo_seconds() -> float:
    """Time the whole command, with an empty cache and without any setting for threads that this shell may have."""
    tuned = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "TOKENIZERS_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(tuned)}
    with tempfile.TemporaryDirectory() as folder:
        environment["HF_DIVBIAS_CACHE"] = f"{folder}/cache"
        began = time.perf_counter()
        done = subprocess.run([*DEMO, f"{folder}/run"], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return time.perf_counter() - began


def seconds_beside_busy_process() -> float:
    with subprocess.Popen(BUSY) as busy:
        try:
            return demo_seconds()
        finally:
            busy.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="Each times both cases. Default: 3.")
    rounds = parser.parse_args().rounds
    if hasattr(os, "sched_setaffinity"):  # With more cores, the busy process could find one that the demo leaves idle.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    times = []
    for _ in range(rounds):
        times.append((demo_seconds(), seconds_beside_busy_process()))
        print("alone {:.1f} s, beside a busy process {:.1f} s".format(*times[-1]), flush=True)
    alone, beside = map(median, zip(*times, strict=True))
    print(f"ratio of the medians: {beside / alone:.2f} (target: at most 2)")
    return int(beside > 2 * alone)


if __name__ == "__main__":
    sys.exit(main())
