"""The baselines on frozen features, with a planted shortcut that holds for 95% of the training rows.

python benchmarks/baselines.py --data_root DATA --output_dir runs/baselines
"""

import planted
from runs import SENTENCES, finished, flags, print_table, spread

from hf_divbias import Run

METHODS = {
    "erm": {"method": "erm"},
    "balanced": {"method": "erm", "sampling": "groups"},
    "group_dro": {"method": "group_dro"},
    "dfr": {"method": "dfr"},
}


def main() -> None:
    """Run what is missing, and print the table."""
    given, rows = flags(__doc__).parse_args(), []
    splits = planted.planted(planted.reviews(given.data_root), planted.opening, strength=0.95)
    for name, method in METHODS.items():
        settings = SENTENCES | method | {"backbone_training": "frozen"}
        runs = [finished(given.output_dir / f"{name}-{n}", lambda: splits, seed=n, **settings) for n in given.seeds]
        tests = [Run.open(run).results.splits["test"] for run in runs]
        scores = {key: spread(getattr(test, key) for test in tests) for key in ("accuracy", "worst_group_accuracy")}
        rows.append({"method": name, **scores})
    print_table(rows)


if __name__ == "__main__":
    main()
