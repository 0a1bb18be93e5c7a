"""Methods on frozen features, with a planted shortcut that holds for 95% of the training rows, and no target rows.

python benchmarks/baselines.py --data_root DATA --output_dir runs/baselines

A group is a class and whether the shortcut holds. Only the methods under "true groups" are told that of `train`.
"""

from functools import cache, partial
from pathlib import Path
from statistics import fmean

import numpy as np
import planted
from datasets import DatasetDict
from runs import RESNET, SENTENCES, finished, flags, print_table, spread

from hf_divbias import Run

AUTO = {"environment_column": "auto"}
METHODS = {
    "erm": {"method": "erm"},
    "true groups, balanced": {"method": "erm", "sampling": "groups"},
    "true groups, group_dro": {"method": "group_dro"},
    "true groups, dfr": {"method": "dfr"},
    "true groups, irm": {"method": "irm", "environment_column": "group", "sampling": "shuffled"},
    "inferred, group_dro": {"method": "group_dro"} | AUTO,
    "inferred, irm": {"method": "irm"} | AUTO,
    "afr": {"method": "afr"},
}
TASKS = {
    "phrase": (planted.reviews, planted.opening, SENTENCES),
    "frame": (planted.dogs_and_horses, partial(planted.frame, share=1 / 6), RESNET),
    "thin-frame": (planted.pictures, planted.frame, RESNET),
}


@cache
def splits(task: str, root: Path, told: bool) -> DatasetDict:
    """Return `train` and `test`. Unless a method is `told`, the training rows have no groups."""
    marked = (
        splits(task, root, True) if not told else planted.planted(TASKS[task][0](root), TASKS[task][1], strength=0.95)
    )
    if not told:
        return DatasetDict(train=marked["train"].remove_columns("group"), test=marked["test"])
    found = DatasetDict()
    for name in ("train", "test"):
        holds = np.equal(marked[name]["group"][:], marked[name]["label"][:])
        found[name] = marked[name].remove_columns("group").add_column("group", np.where(holds, "holds", "fails"))
    return found


def main() -> None:
    """Run what is missing, and print a table for each task."""
    parser = flags(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    given = parser.parse_args()
    for task in given.tasks:
        rows, worst = [], {}
        for name, method in METHODS.items():
            settings = TASKS[task][2] | method | {"backbone_training": "frozen", "control": False}
            data = partial(splits, task, given.data_root, name.startswith("true"))
            runs = [finished(given.output_dir / f"{task}-{name}-{n}", data, seed=n, **settings) for n in given.seeds]
            tests = [Run.open(run).results.splits["test"] for run in runs]
            scores = {key: spread(getattr(one, key) for one in tests) for key in ("accuracy", "worst_group_accuracy")}
            worst[name] = fmean(one.worst_group_accuracy for one in tests)
            possible = worst.get(name.replace("inferred", "true groups"), 0) - worst["erm"]
            share = f"{(worst[name] - worst['erm']) / possible:.0%}" if "inferred" in name and possible > 0 else ""
            rows.append({task: name, **scores, "of the true groups' gain": share})
        print_table(rows)


if __name__ == "__main__":
    main()
