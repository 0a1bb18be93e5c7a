"""How long a round (`select`, then `ask`) takes inside one process, at 10,000 target rows, against two seconds.

python benchmarks/round.py [--model_name_or_path MODEL]
"""

import argparse
import logging
import sys
import tempfile
import time
from statistics import median

import numpy as np
import pandas as pd
from timing import Verdicts

from hf_divbias import Run
from hf_divbias.run.backbones import DEFAULT_BACKBONES

OPINIONS = {"bad": ["awful", "dull", "poor", "weak"], "good": ["great", "fine", "lovely", "superb"]}


def rows(count: int, opening: str) -> pd.DataFrame:
    """Return very short texts: a round never runs the backbone over them, so their length does not matter."""
    labels = np.random.default_rng(0).choice(list(OPINIONS), count)
    return pd.DataFrame(
        {"text": [f"{opening} {n} {OPINIONS[own][n % 4]}" for n, own in enumerate(labels)], "label": labels}
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name_or_path", default=DEFAULT_BACKBONES["text"])
    logging.getLogger("hf_divbias").setLevel(logging.ERROR)
    target, times = rows(10_000, "shop"), []
    with tempfile.TemporaryDirectory() as folder:
        run = Run.train(
            train=rows(500, "film"), target=target, output_dir=folder, disable_tqdm=True, **vars(parser.parse_args())
        )
        questions = run.ask(8)
        for _ in range(5):
            began = time.perf_counter()
            questions = run.select(questions.assign(label=target.label[questions.index])).ask(8)
            times.append(time.perf_counter() - began)
    verdicts = Verdicts()
    verdicts.add("a round / two seconds", 1000 * median(times), 2000, "ms", most=1)
    return verdicts.close()


if __name__ == "__main__":
    sys.exit(main())
