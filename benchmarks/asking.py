"""On collages, the rows that `ask` picks against random ones, by the test accuracy of the head that they select.

    python benchmarks/asking.py RUN [--draws 20]

RUN is a finished run on `--dataset collages`. Each draw takes half of its target rows, and labels them by each block.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from runs import accuracy, bare_pool, print_table, spread

from hf_divbias.builders.build import build_dataset
from hf_divbias.heads.linear import Moments
from hf_divbias.models.values import all_logits
from hf_divbias.run.run import Run
from hf_divbias.selection.choose import Selecting, choose_from_pool
from hf_divbias.selection.posterior import prior_weights
from hf_divbias.selection.queries import query_rows


def main() -> None:
    """Print the mean and the spread over the draws."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--draws", type=int, default=20)
    given = parser.parse_args()
    run = Run.open(given.run)
    stored, splits, how = run.folder.stored_settings(), run.stored.splits, Selecting(**run.results["selecting"])
    root = stored["data_root"] and Path(stored["data_root"])
    target = build_dataset("collages", stored["dataset_options"], root, stored["seed"]).splits["target"]
    labels = {name: np.array(target[name.removeprefix("selection_")][:]) for name in run.results["selections"]}
    features, model, found = splits["target"].values, bare_pool(run), defaultdict(list)
    logits, train = all_logits(model, features), Moments.of(splits["train"].values, splits["train"].labels, 2)
    prior = prior_weights(list(model.origins.values()))
    for draw in range(given.draws):
        pool = np.random.default_rng(draw).permutation(len(features))[: len(features) // 2]
        ways = {
            "32 by ask": pool[query_rows(logits[pool], prior, 32)],
            "32 random": pool[:32],
            "128 random": pool[:128],
        }
        for way, indices in ways.items():
            scores = []
            for name, truth in labels.items():
                rows = features[indices], truth[indices], truth[indices]
                choice = choose_from_pool(model, "selection", *rows, lambda: train, how)
                scores.append(accuracy(model.head(choice.head), splits[name.replace("selection", "test")]))
            found[way].append(np.mean(scores))
    print_table([{way: spread(scores) for way, scores in found.items()}])


if __name__ == "__main__":
    main()
