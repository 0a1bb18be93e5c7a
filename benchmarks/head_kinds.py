"""What each kind of candidate head adds to the `Adapter`, on runs that hold all kinds.

    python benchmarks/head_kinds.py RUNS --data_root DATA [--tasks bar fever] [--draws 5]

RUNS/TASK/run is a run of `--method diverse` on a task of shifts.py, or on a planted task of suite.py. Each draw offers
a random half of the target rows, and 32 of those are asked in rounds of 8. The score is the balanced accuracy on the
other half, so no test row is read.
"""

from pathlib import Path

import numpy as np
import planted
from datasets import Dataset
from runs import data_flags, opened, print_table
from shift_tasks import TASKS, load_task

from hf_divbias import Adapter
from hf_divbias.adaptation.adapter import CANDIDATES_PRIOR
from hf_divbias.metrics.functions import balanced_accuracy

PLANTED = {"reviews-phrase": planted.reviews, "pacs-frame": planted.pictures}
KEPT = {
    "All kinds": {"diverse", "target", "words"},
    "No diverse heads": {"target", "words"},
    "Nor target heads": {"words"},
    "Nor the word head": {"target"},
    "The control alone": set(),
}


def draw(adapter: Adapter, features: np.ndarray, labels: np.ndarray, seed: int) -> float:
    """Return the score after four rounds."""
    offered = np.random.default_rng(seed).permutation(len(labels)) % 2 == 0
    adapter.update(features[:0], [], forget=True)
    for _ in range(4):
        asked = adapter.query(8, offered)
        adapter.update(features[asked], labels[asked])
    return balanced_accuracy(adapter.predict(features[~offered]), labels[~offered])


def measure(folder: Path, target: Dataset, draws: int) -> list[float]:
    """Return the mean score for each entry of `KEPT`."""
    run = opened(folder)
    pool, train, features = run.pool, run.selector.train, run.rows.splits["target"].values
    labels = np.array(
        [run.results.classes.index(name) for name in target.features["label"].int2str(target["label"][:])]
    )
    scores: dict[tuple[str, ...], float] = {}
    priors = {name: CANDIDATES_PRIOR * prior for name, prior in pool.candidate_priors().items()}
    choices = [tuple(name for name in priors if pool.provenance[name].kind in kinds) for kinds in KEPT.values()]
    for names in dict.fromkeys(choices):
        heads = {"control": pool.head("control"), "candidates": {name: pool.head(name) for name in names}}
        adapter = Adapter().fit(train.features, train.labels, features, **heads, priors=priors)
        scores[names] = float(np.mean([draw(adapter, features, labels, seed) for seed in range(draws)]))
    return [scores[names] for names in choices]


def main() -> None:
    """Print the table."""
    parser = data_flags(__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=[*TASKS, *PLANTED], default=list(TASKS))
    parser.add_argument("--draws", type=int, default=5)
    given, found = parser.parse_args(), {}
    for task in given.tasks:
        splits = PLANTED[task](given.data_root) if task in PLANTED else load_task(task, given.data_root)
        found[task] = measure(given.runs / task / "run", splits["target"], given.draws)
    found["mean"] = np.mean(list(found.values()), 0).tolist()
    cells = {task: {title: f"{100 * v:.1f}" for title, v in zip(KEPT, own, strict=True)} for task, own in found.items()}
    print_table([{"Task": task, **own} for task, own in cells.items()])


if __name__ == "__main__":
    main()
