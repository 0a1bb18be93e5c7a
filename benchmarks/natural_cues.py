"""Inferred environments beside the true groups, on natural shortcuts with a rare class, and on planted ones.

python benchmarks/natural_cues.py --data_root DATA --output_dir runs/natural

The backbone is frozen. The figures are the worst group's accuracy; a group is a class and whether the shortcut holds.
"""

import json
import tempfile
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import baselines
import numpy as np
from datasets import Dataset, DatasetDict, Image
from natural_tasks import DEVELOPMENT, TESTS
from regions import OBJECTS, pasted
from runs import RESNET, flags, print_table, spread

from hf_divbias.run.assembly import make_trainer, modality_wanted
from hf_divbias.settings.loading import load_task
from hf_divbias.settings.resolve import resolve

NATURAL = DEVELOPMENT | TESTS
BACKBONES = {name: task.backbone for name, task in NATURAL.items()} | {"scenes": RESNET}
BACKBONES |= {name: task[2] for name, task in baselines.TASKS.items()}
METHODS = {"balanced classes": {"method": "erm", "sampling": "groups"}} | baselines.METHODS
COMPARED = ["erm", "true groups, group_dro", "inferred, group_dro", "true groups, irm", "inferred, irm"]


def scenes(root: Path, seed: int, told: bool) -> DatasetDict:
    """Return cartoons on scenes. In training, 48 of a class have its own scene, and 4 each of the other two."""
    rng, rows = np.random.default_rng(seed), {"train": [], "test": []}
    own = rng.permutation(len(OBJECTS))
    for (label, place), made in pasted(root).items():
        group, count = ("holds", 48) if place == own[label] else ("fails", 4)
        for rank, index in enumerate(rng.permutation(len(made))):
            row = {"image": made[index][0], "label": OBJECTS[label], "group": group}
            rows["train" if rank < count else "test"].append(row)
    found = DatasetDict({name: Dataset.from_list(own).cast_column("image", Image()) for name, own in rows.items()})
    return found if told else DatasetDict(found | {"train": found["train"].remove_columns("group")})


@cache
def splits(task: str, root: Path, seed: int, told: bool) -> DatasetDict:
    """Return `train` and `test`. A natural task draws its rows anew for each seed."""
    if task == "scenes":
        return scenes(root, seed, told)
    return NATURAL[task].splits(root, seed, told) if task in NATURAL else baselines.splits(task, root, told)


def measure(task: str, method: str, root: Path, seed: int) -> dict[str, Any]:
    """Train with the method's trainer alone, since a whole run would spend most of its time on the export."""
    values = BACKBONES[task] | METHODS[method]
    with tempfile.TemporaryDirectory() as folder:
        values |= {"backbone_training": "frozen", "seed": seed, "output_dir": folder, "save_strategy": "no"}
        settings = resolve(values, dict(splits(task, root, seed, method.startswith("true"))))
        rows, _ = load_task(settings, modality_wanted(settings.run), None)
        trainer = make_trainer(settings, rows)
        trainer.train()
        scores = trainer.predict(rows.splits["test"]).metrics
    found = {"worst": scores["test_worst_group_accuracy"], "accuracy": scores["test_accuracy"]}
    return found | {"rejected": bool(trainer.inference_problem)}


def main() -> None:
    """Run what is missing, and print a table for each task."""
    parser = flags(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=BACKBONES, default=[*TESTS, "scenes", "thin-frame"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=COMPARED)
    given = parser.parse_args()
    given.output_dir.mkdir(parents=True, exist_ok=True)
    for task in given.tasks:
        rows, worst = [], {}
        for method in given.methods:
            paths = {seed: given.output_dir / f"{task}-{method}-{seed}.json" for seed in given.seeds}
            for seed in (seed for seed, path in paths.items() if not path.exists()):
                paths[seed].write_text(json.dumps(measure(task, method, given.data_root, seed)))
            runs = [json.loads(path.read_text()) for path in paths.values()]
            worst[method] = fmean(run["worst"] for run in runs)
            told = method.replace("inferred", "true groups")
            possible = worst[told] - worst["erm"] if told != method and {told, "erm"} <= worst.keys() else 0
            rows.append(
                {task: method, **{key: spread(run[key] for run in runs) for key in ("worst", "accuracy")}}
                | {
                    "of the true groups' gain": f"{(worst[method] - worst['erm']) / possible:.0%}"
                    if possible > 0
                    else ""
                }
                | {"rejected": str(sum(run["rejected"] for run in runs))}
            )
        print_table(rows)


if __name__ == "__main__":
    main()
