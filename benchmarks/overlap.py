"""IRM on the overlap bias of MultiNLI and on HANS, beside the control of the same run.

python benchmarks/overlap.py --data_root DATA --output_dir runs/overlap

`held-out` is the default, and `in-sample` fits the last layer on the rows that were trained on.
"""

from functools import partial
from pathlib import Path

from datasets import DatasetDict, concatenate_datasets
from irm import SHARED, TINY
from runs import finished, flags, print_table, spread

from hf_divbias import Run
from hf_divbias.builders.build import build_dataset

BACKBONES = {
    "tiny": TINY | {"per_device_train_batch_size": 128, "max_steps": 320},
    "e5-small": {"model_name_or_path": "intfloat/e5-small-v2", "learning_rate": 1e-4},
    "bert-base": {"model_name_or_path": "google-bert/bert-base-uncased", "learning_rate": 5e-5},
}
LARGER = {"per_device_train_batch_size": 64, "max_steps": 640, "warmup_steps": 50}
LAYERS = {"held-out": {}, "in-sample": {"penalty_held_out": 0}}
SCORED = ("test_unbiased", "test_aligned", "test_misaligned", "test_hans")


def splits(root: Path, seed: int) -> DatasetDict:
    """Return the training rows, and up to 2,000 rows of each test subset and of HANS."""
    built = build_dataset("overlap-mnli", {"max_test_rows": 2000}, root, seed).splits
    hans = concatenate_datasets([built[name] for name in built if "hans" in name])
    built["test_hans"] = hans.shuffle(seed=0).take(2000)
    return DatasetDict({name: built[name] for name in ("train", *SCORED)})


def main() -> None:
    """Run what is missing, and print the macro-F1 on each split."""
    parser = flags(__doc__)
    parser.add_argument("--backbones", nargs="+", choices=BACKBONES, default=["tiny"])
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    given, rows = parser.parse_args(), []
    for backbone in given.backbones:
        for layer in given.layers:
            settings = SHARED | {"max_length": 64, "per_device_eval_batch_size": 128} | LAYERS[layer]
            settings |= (LARGER if backbone != "tiny" else {}) | BACKBONES[backbone]
            folders = {n: given.output_dir / f"{backbone}-{layer}-{n}" for n in given.seeds}
            runs = [finished(folders[n], partial(splits, given.data_root, n), seed=n, **settings) for n in folders]
            tests = [Run.open(run).results.splits for run in runs]
            for model, pick in (("control", lambda one: one.control), ("IRM", lambda one: one)):
                scores = {name: spread(pick(own[name]).macro_f1 for own in tests) for name in SCORED}
                rows.append({"Backbone": backbone, "Layer": layer, "Model": model, **scores})
    print_table(rows)


if __name__ == "__main__":
    main()
