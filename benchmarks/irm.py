"""IRM's defaults on biased SNLI, beside the control of the same run, for two backbones and several batch sizes.

python benchmarks/irm.py --data_root DATA --output_dir runs/irm --seeds 1 2

Only `test_p00` is scored, on 3,000 rows, since scoring all splits would take MiniLM longer than its training.
"""

from functools import partial
from pathlib import Path

from datasets import DatasetDict
from runs import finished, flags, print_table, spread

from hf_divbias import Run
from hf_divbias.builders.build import build_dataset

TINY = {"model_name_or_path": "google/bert_uncased_L-2_H-128_A-2", "learning_rate": 3e-4}
MINILM = {"model_name_or_path": "sentence-transformers/all-MiniLM-L6-v2", "learning_rate": 1e-4}
CASES = {
    "tiny-16": TINY | {"per_device_train_batch_size": 16, "max_steps": 800},
    "tiny-64": TINY | {"per_device_train_batch_size": 64, "max_steps": 800},
    "tiny-256": TINY | {"per_device_train_batch_size": 256, "max_steps": 800},
    "minilm-64": MINILM | {"per_device_train_batch_size": 64, "max_steps": 160, "penalty_rows": 6000},
}
SHARED = {"method": "irm", "max_length": 40, "max_scored_train_rows": 200, "lr_scheduler_type": "constant"}
SHARED |= {"adam_epsilon": 1e-6, "weight_decay": 0.01, "max_grad_norm": 0}


def splits(root: Path, seed: int) -> DatasetDict:
    """Return the training rows and the test rows whose token is always wrong."""
    built = build_dataset("biased-snli", {"max_test_rows": 3000, "hard_tests": False}, root, seed).splits
    return DatasetDict(train=built["train"], test_p00=built["test_p00"])


def main() -> None:
    """Run what is missing, and print the table."""
    parser = flags(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    given, rows = parser.parse_args(), []
    for case in given.cases:
        runs = [
            finished(
                given.output_dir / f"{case}-{n}", partial(splits, given.data_root, n), seed=n, **SHARED | CASES[case]
            )
            for n in given.seeds
        ]
        tests = [Run.open(run).results.splits["test_p00"] for run in runs]
        ratios = [
            own.recall / max(one.control.classes[name].recall, 1e-9)
            for one in tests
            for name, own in one.classes.items()
        ]
        rows.append(
            {
                "case": case,
                "ERM": spread(one.control.accuracy for one in tests),
                "IRM": spread(one.accuracy for one in tests),
                "lowest recall, IRM to ERM": f"{min(ratios):.2f}",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
