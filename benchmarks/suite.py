"""The defaults of `--method diverse`, unchanged, on every task; then each part left out; then rival target heads.

python benchmarks/suite.py --data_root DATA --output_dir runs/suite [--tasks digits bar]
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import planted
import rivals
import torch
from datasets import DatasetDict
from runs import RESNET, SENTENCES, accuracy, bare_pool, finished, flags, opened, print_table, spread

from hf_divbias.heads.control import fit_logistic
from hf_divbias.heads.kind import Provenance
from hf_divbias.run.state import RunState
from hf_divbias.selection.choose import Selecting
from hf_divbias.training.dfr import DFRConfig

Splits = Callable[[Path, int], DatasetDict]


def marked(source: Callable[[Path], DatasetDict], plant: planted.Plant | None) -> Splits:
    """Return a maker of planted data. The seed draws the labelled rows, so all seeds share their features."""
    return lambda root, seed: planted.with_selection(planted.planted(source(root), plant), seed)


TASKS: dict[str, tuple[Splits | None, dict[str, Any]]] = {
    "digits": (None, {"dataset": "digits"}),
    "reviews-phrase": (marked(planted.reviews, planted.opening), SENTENCES),
    "reviews-clean": (marked(planted.reviews, None), SENTENCES),
    "pacs-frame": (marked(planted.pictures, planted.frame), RESNET),
    "pacs-wide-frame": (marked(planted.pictures, partial(planted.frame, share=1 / 6)), RESNET),
    "pacs-clean": (marked(planted.pictures, None), RESNET),
    "bar": (None, {"dataset": "bar"}),
    "collages": (None, {"dataset": "collages", "dataset_options": {"target_size": 0}}),
    "collages-shuffled": (None, {"dataset": "collages", "dataset_options": {"target_size": 0, "shuffle_blocks": True}}),
}


def ablations(run: RunState) -> dict[str, tuple[Callable[[Provenance], bool], Selecting]]:
    """The sets of heads train independently, so leaving heads out gives the run that never had them."""

    def at_weight_one(provenance: Provenance) -> bool:
        return run.results.candidates.get(provenance.details.get("of"), provenance).details.get("weight", 1) == 1

    usual = Selecting("adapt", run.results.metric)
    return {
        "One weight": (at_weight_one, usual),
        "No refit": (lambda provenance: provenance.kind != "refit", usual),
        "No target heads": (lambda provenance: provenance.kind != "target", usual),
        "No word head": (lambda provenance: provenance.kind != "words", usual),
        "The control alone": (lambda provenance: provenance.kind == "control", usual),
        "By accuracy": (lambda provenance: True, Selecting("accuracy")),
    }


def measure(run: RunState) -> dict[str, float]:
    """Return every column for one run, as the mean over its test splits that have selection rows."""
    splits, found, classes = run.rows.splits, defaultdict(list), len(run.results.classes)
    train = run.selector.train.moments
    for name in run.results.selections:
        rows, test = splits[name], splits[name.replace("selection", "test")]
        scores = run.results.splits[name.replace("selection", "test")]
        dfr = fit_logistic(rows.values, rows.labels, classes, DFRConfig.dfr_strength).layers()
        own = {"Control": scores.heads.control, "DFR": accuracy(dfr, test), "Selected": scores.accuracy}
        own["Oracle"] = max(scores.heads.each.values())
        for title, (keep, how) in ablations(run).items():
            model = bare_pool(run, keep)
            choice = replace(run.selector, pool=model).choose(name, run.labelled(name), how)
            own[title] = accuracy(model.head(choice.head), test)
        if "target" in splits and "clean" not in run.folder.path.name:
            target, seed = splits["target"].values, run.results.seed
            closed = rivals.closed_form(train, target, torch.tensor(run.pool.predict(target).heads[0]).long())
            losses = [head for strength in (1, 10, 100) for head in rivals.divdis(train, target, strength, seed)]
            own["Closed form"] = accuracy(closed, test)
            own["DivDis (oracle of 6)"] = max(accuracy(head, test) for head in losses)
            own["Split (oracle of 10)"] = max(v for n, v in scores.heads.each.items() if n.startswith("target"))
        for title, value in own.items():
            found[title].append(value)
    return {title: fmean(values) for title, values in found.items()}


def main() -> None:
    """Run what is missing, and print the tables."""
    parser = flags(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    given = parser.parse_args()
    tables: list[list[dict[str, str]]] = [[], [], []]
    for task in given.tasks:
        (make, settings), found, seconds = TASKS[task], [], []
        for seed in given.seeds:
            splits = make and (lambda make=make, seed=seed: make(given.data_root, seed))
            folder = given.output_dir / f"{task}-{seed}"
            run = opened(finished(folder, splits, **settings, seed=seed, data_root=str(given.data_root)))
            found.append(measure(run))
            seconds.append(run.results.seconds["total"] - run.results.seconds["features"])
        cells = [(title, spread(one[title] for one in found)) for title in found[0]]
        tables[0].append({"Task": task, **dict(cells[:4]), "Seconds": f"{fmean(seconds):.0f}"})
        tables[1].append({"Task": task, "All parts": cells[2][1], **dict(cells[4:10])})
        tables[2] += [{"Task": task, **dict(cells[10:])}] * bool(cells[10:])
    for table in tables:
        print_table(table)


if __name__ == "__main__":
    main()
