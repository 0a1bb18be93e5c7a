"""Does selection harm where there is no shift, or where one class is rare?

    python benchmarks/shift_harm.py runs/shifts --data_root DATA

It reads the features of the runs that shifts.py left, and runs `Adapter` on them, with no candidate
heads. Each cell is the gain in balanced accuracy over the control, at 0, 32 and 128
asked labels, as the mean of five draws.
"""

from pathlib import Path

import numpy as np
from runs import data_flags, opened, print_table
from shift_tasks import TASKS, load_task

from hf_divbias import Adapter
from hf_divbias.heads.control import fit_control
from hf_divbias.metrics.functions import balanced_accuracy

Rows = tuple[np.ndarray, np.ndarray]
RARE, DRAWS, ROUNDS = 0.05, 5, (8, 8, 8, 8, 96)


def thinned(rows: Rows, label: int, rng: np.random.Generator) -> Rows:
    """Drop rows of one class until it is 5% of all, or half of an even share if that is less."""
    own, share = rows[1] == label, min(RARE, 0.5 / len(np.unique(rows[1])))
    most = max(2, round(share / (1 - share) * (~own).sum()))
    kept = np.sort(np.concatenate([np.flatnonzero(~own), rng.permutation(np.flatnonzero(own))[:most]]))
    return rows[0][kept], rows[1][kept]


def variants(train: Rows, target: Rows, test: Rows, seed: int) -> dict[str, tuple[Rows, Rows, Rows]]:
    """Return the splits of each case. With no shift, all three are cut from the training rows."""
    rng = np.random.default_rng(seed)
    parts, rare = (
        np.split(rng.permutation(len(train[1])), np.array([2, 3]) * len(train[1]) // 4),
        seed % (train[1].max() + 1),
    )
    return {
        "No shift": tuple((train[0][part], train[1][part]) for part in parts),
        "Rare in training": (thinned(train, rare, rng), target, test),
        "Rare in the target": (train, thinned(target, rare, rng), test),
    }


def gains(train: Rows, target: Rows, test: Rows, classes: int) -> list[float]:
    """Return the gains at 0, 32 and 128 labels."""
    control, found = fit_control(*train, classes)[0], []
    adapter = Adapter().fit(*train, target[0], control=control.layers())
    for size in (0, *ROUNDS):
        asked = adapter.query(size)
        found.append(balanced_accuracy(adapter.update(target[0][asked], target[1][asked]).predict(test[0]), test[1]))
    return [found[index] - balanced_accuracy(control(test[0]).argmax(1), test[1]) for index in (0, -2, -1)]


def main() -> None:
    """Print the table."""
    parser = data_flags(__doc__)
    parser.add_argument("output_dir", type=Path)
    given, table = parser.parse_args(), []
    for task in TASKS:
        run, target = opened(given.output_dir / task / "run"), load_task(task, given.data_root)["target"]
        train, test = (
            (np.array(run.rows.splits[name].values), run.rows.splits[name].labels) for name in ("train", "test")
        )
        labels = [run.results.classes.index(name) for name in target.features["label"].int2str(list(target["label"]))]
        found: dict[str, list[list[float]]] = {}
        for seed in range(1, DRAWS + 1):
            for name, splits in variants(
                train, (np.array(run.rows.splits["target"].values), np.array(labels)), test, seed
            ).items():
                found.setdefault(name, []).append(gains(*splits, len(run.results.classes)))
        table.append(
            {"Task": task}
            | {name: ", ".join(f"{100 * gain:+.1f}" for gain in np.mean(own, 0)) for name, own in found.items()}
        )
    print_table(table)


if __name__ == "__main__":
    main()
