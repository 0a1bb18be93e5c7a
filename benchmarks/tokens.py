"""Diverse heads over tokens, beside the same heads with no penalty and the linear control.

python benchmarks/tokens.py --data_root DATA --output_dir runs/tokens [--tasks bar-dinov2 bar-resnet50-2]

Each of the default tasks takes about 10 minutes on one core, and each style of PACS about 30.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import planted
from datasets import DatasetDict, load_dataset
from runs import SENTENCES, bare_pool, finished, flags, opened, print_table, spread

from hf_divbias.builders.build import build_dataset
from hf_divbias.builders.pacs import STYLES
from hf_divbias.data.roles import Role
from hf_divbias.heads.control import ranks_in_class
from hf_divbias.heads.kind import LabelledRows
from hf_divbias.run.state import RunState
from hf_divbias.selection.choose import Selecting
from hf_divbias.settings.resolve import read_recipe

DINO, RESNET = ({"model_name_or_path": name} for name in ("facebook/dinov2-small", "timm/resnet50.tv_in1k"))
PACS = read_recipe(Path(__file__).parents[1] / "trainers/recipes/pacs.yaml")
_, PACS_OPTIONS = PACS.pop("dataset"), PACS.pop("dataset_options")
LABELS, FEW = 10, 32  # The first is for each class.
COMMON = {"audit": False, "fine_tune": False, "word_head": False}
VARIANTS = {
    "no penalty": {"diversity_space": "tokens", "diversity_weight": 0},
    "diverse": {"diversity_space": "tokens"},
}


def bar(root: Path, seed: int) -> DatasetDict:
    """Return all of BAR."""
    return load_dataset(str(root / "bar"))


def pacs(style: str, root: Path, seed: int) -> DatasetDict:
    """Return the splits of the recipe, with one style left out. They are the same for all seeds."""
    splits = build_dataset("pacs", PACS_OPTIONS | {"test_domain": style}, root, 0).splits
    return DatasetDict(train=splits["train"], target=splits["target"], test=splits["test_shifted"])


def reviews(root: Path, seed: int) -> DatasetDict:
    """Return reviews with a phrase that is always right in training, some labels, and no target rows."""
    splits = planted.planted(planted.reviews(root), planted.opening)
    return DatasetDict(train=splits["train"], selection=splits["target"].select(range(256)), test=splits["test"])


SMALL = {"num_heads": 32, "selection_rule": "accuracy"}
SHORT = {"num_heads": 8, "diversity_weight": 0.1, "max_steps": 300, "per_device_train_batch_size": 32}
SHORT |= {"learning_rate": 2e-3, "weight_decay": 1.0}
COLLAGES = {
    "dataset": "collages",
    "dataset_options": {"target_size": 0, "shuffle_blocks": True, "train_size": 12_800, "test_size": 1024},
    "learning_rate": 1e-2,
    "max_steps": 1000,
}
TASKS: dict[str, tuple[Callable[[Path, int], DatasetDict] | None, dict[str, Any]]] = {
    "bar-dinov2": (bar, DINO),
    "reviews": (reviews, SENTENCES | SMALL | {"max_steps": 600}),
    "collages-shuffled": (None, SMALL | COLLAGES),
    "bar-dinov2-short": (bar, DINO | SHORT),
    **{f"bar-resnet50{layer}": (bar, RESNET | SMALL | {"token_layer": layer}) for layer in (-1, -2, -3)},
    **{f"pacs-{style}": (partial(pacs, style), PACS | SMALL | {"max_steps": 1000}) for style in STYLES},
}


def label_some(run: RunState) -> None:
    """If a run has no selection rows, take a few of each class out of its test rows."""
    if not Role.SELECTION.among(splits := run.rows.splits):
        order = np.random.default_rng(run.results.seed).permutation(len(splits["test"].keys))
        few = ranks_in_class(splits["test"].labels[order]) < LABELS
        splits["selection"], splits["test"] = splits["test"].take(order[few]), splits["test"].take(order[~few])


def measure(run: RunState, adapt: bool) -> dict[str, float]:
    """Return accuracies, as means over the test splits. Those that need no label are on all of `test`, if it exists."""
    splits, found = run.rows.splits, defaultdict(list)
    tests = Role.TEST.among(splits)
    for name in ["test"] if "test" in tests else tests:
        predicted, labels = run.pool.predict(splits[name].values), splits[name].labels
        each = (predicted.heads == labels).mean(1)
        found["Control"].append(each[0])
        if run.pool.num_diverse:
            found["Mean head"].append(each[predicted.diverse].mean())
            found["Ensemble"].append(np.mean(predicted.ensemble == labels))
            found["Oracle"].append(each[predicted.diverse].max())
    label_some(run)
    ways = {"Selected": (run.selector, "accuracy", None), f"Selected, {FEW} labels": (run.selector, "accuracy", FEW)}
    if adapt:
        without = replace(run.selector, pool=bare_pool(run, lambda provenance: provenance.kind != "diverse"))
        if "target" in splits:
            ways |= {"Adapted, no label": (run.selector, "adapt", 0), "Adapted": (run.selector, "adapt", None)}
        ways[f"Adapted, {FEW} labels"] = run.selector, "adapt", FEW
        ways["The same without the heads"] = without, "adapt", FEW
    for name, (title, (selector, rule, count)) in product(Role.SELECTION.among(splits), ways.items()):
        rows, test = splits[name], splits[name.replace("selection", "test")]
        rows = rows.take(np.random.default_rng(run.results.seed).permutation(len(rows.keys))[:count])
        rows = LabelledRows(rows.values, rows.labels, len(run.results.classes), rows.groups.codes)
        head = selector.choose(name, rows, Selecting(rule, run.results.metric)).head
        found[title].append(np.mean(selector.pool.answers_of(head, test.values) == test.labels))
    return {title: fmean(values) for title, values in found.items()}


def trained(task: str, variant: str, seed: int, root: Path, output: Path) -> Path:
    """Train, unless that is done, and return the run's folder."""
    make, settings = TASKS[task]
    settings = COMMON | settings | VARIANTS[variant] | {"seed": seed, "data_root": str(root)}
    return finished(
        output / f"{task}-{variant.replace(' ', '-')}-{seed}", make and partial(make, root, seed), **settings
    )


def figures(task: str, variant: str, seed: int, root: Path, output: Path) -> dict[str, float]:
    """Train and measure, unless that is done."""
    folder = trained(task, variant, seed, root, output)
    if not (kept := folder.with_suffix(".json")).exists():
        kept.write_text(json.dumps(measure(opened(folder), variant == "diverse" and TASKS[task][0] is not None)))
    return json.loads(kept.read_text())


def main() -> None:
    """Run what is missing, and print the table."""
    parser = flags(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS)[:3])
    given = parser.parse_args()
    found = {
        (task, variant): [figures(task, variant, seed, given.data_root, given.output_dir) for seed in given.seeds]
        for task, variant in product(given.tasks, VARIANTS)
    }
    titles = dict.fromkeys(title for seeds in found.values() for title in seeds[0])
    print_table(
        [
            {"Task": task, "Heads": variant}
            | {title: spread(one[title] for one in seeds) if title in seeds[0] else "" for title in titles}
            for (task, variant), seeds in found.items()
        ]
    )


if __name__ == "__main__":
    main()
