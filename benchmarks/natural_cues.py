"""IRM with inferred environments on a natural shortcut: the style of PACS's pictures, with a rare class.

python benchmarks/natural_cues.py --data_root DATA --output_dir runs/natural --seeds 1 2
"""

import datasets
import numpy as np
from runs import RESNET, finished, flags, print_table

from hf_divbias import Run

# The common class, its usual styles, those of the rare class `dog`, and the training rows of the four groups.
TASKS = {
    "photo": ("person", ("photo",), ("art_painting",), (300, 20, 52, 6)),
    "sketch": ("horse", ("sketch",), ("photo", "art_painting"), (680, 40, 110, 9)),
}
TEST_ROWS = 80  # Of each group, at most.
SETTINGS = RESNET | {"method": "irm", "environment_column": "auto", "backbone_training": "frozen"}


def splits(pictures: datasets.Dataset, task: str, rng: np.random.Generator) -> datasets.DatasetDict:
    """Return `train`, and `test` with the style as its group."""
    labels = np.array(pictures.features["label"].names)[np.array(pictures["label"])]
    styles, (common, usual, other, sizes) = np.array(pictures["domain"]), TASKS[task]
    chosen: dict[str, list[int]] = {"train": [], "test": []}
    for (name, own), size in zip(
        [(common, usual), (common, other), ("dog", other), ("dog", usual)], sizes, strict=True
    ):
        order = rng.permutation(np.flatnonzero((labels == name) & np.isin(styles, own))).tolist()
        chosen["train"] += order[:size]
        chosen["test"] += order[size : size + TEST_ROWS]
    images = pictures.select_columns("image")
    found = {name: images.select(rows).add_column("label", labels[rows].tolist()) for name, rows in chosen.items()}
    found["test"] = found["test"].add_column("group", np.isin(styles[chosen["test"]], usual).astype(str).tolist())
    return datasets.DatasetDict(found)


def main() -> None:
    """Run what is missing, and print the worst group's accuracy for each seed."""
    given, rng, rows = flags(__doc__).parse_args(), np.random.default_rng(0), []
    pictures = datasets.load_dataset(str(given.data_root / "pacs"))["train"]
    for task in TASKS:
        data = splits(pictures, task, rng)
        for seed in given.seeds:
            folder = finished(given.output_dir / f"{task}-{seed}", lambda data=data: data, seed=seed, **SETTINGS)
            results = Run.open(folder).results
            test = results.splits["test"]
            scores = {"Control": test.control or test, "IRM": test}
            cells = {title: f"{100 * own.worst_group_accuracy:.1f}" for title, own in scores.items()}
            rows.append({"Task": task, "Seed": str(seed), **cells, "Rejected": str(bool(results.inference_problem))})
    print_table(rows)


if __name__ == "__main__":
    main()
