"""Ways to fine-tune under `--backbone_training first`, on development rows: no test split is scored.

python benchmarks/fine_tuning.py --data_root DATA --output_dir runs/fine-tuning --seeds 100

Images are 96 pixels wide, which makes a run five times cheaper. All ways get the same rows and updates.
"""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
from datasets import DatasetDict, concatenate_datasets
from huggingface_hub import snapshot_download
from runs import finished, flags, print_table, spread
from shift_tasks import load_task

from hf_divbias import Run
from hf_divbias.builders.build import build_dataset

WAYS = {
    "plain": {"backbone_head_first": False, "backbone_averaging": 0, "backbone_head_learning_rate": 1e-3},
    "head first": {"backbone_head_first": True, "backbone_averaging": 0},
    "and averaged": {"backbone_head_first": True, "backbone_averaging": 0.5},
}
SHARED = {"backbone_training": "first", "backbone_learning_rate": 1e-4, "backbone_batch_size": 16, "warmup_steps": 0.1}
SHARED |= {
    "num_heads": 1,
    "max_steps": 1,
    "target_heads": False,
    "word_head": False,
    "audit": False,
}  # The control alone.
IMAGES = {"augment": True, "freeze_batch_norm": True, "backbone_max_steps": 75}
TEXTS = {"model_name_or_path": "google/bert_uncased_L-2_H-128_A-2", "max_length": 128, "backbone_max_steps": 200}
_SIDE = 96


def small_resnet(folder: Path) -> str:
    """Return a copy of ResNet-18 whose processor makes small images."""
    if not folder.exists():
        shutil.copytree(snapshot_download("timm/resnet18.tv_in1k", allow_patterns=["*.json", "*.safetensors"]), folder)
        config = json.loads((folder / "config.json").read_bytes())
        config["pretrained_cfg"]["input_size"] = [3, _SIDE, _SIDE]
        (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def development(task: str, root: Path, seed: int) -> DatasetDict:
    """Return a task's training rows, and labelled rows from its shift under the name `validation_shifted`."""
    if task != "styles":
        splits = load_task(task, root, seed)
        return DatasetDict(train=splits["train"], validation_shifted=splits["target"])
    left_out = [
        build_dataset("pacs", {"test_domain": style, "selection_per_class": 30}, root, seed).splits
        for style in ("cartoon", "sketch")
    ]
    train = left_out[0]["train"]
    kept = np.random.default_rng(seed).permutation(np.flatnonzero(np.array(train["environment"][:]) != "sketch"))
    shifted = concatenate_datasets([splits["selection_shifted"] for splits in left_out])
    return DatasetDict(train=train.select(kept[:1000]), validation_shifted=shifted).remove_columns("environment")


def main() -> None:
    """Run what is missing, and print the balanced accuracies."""
    parser = flags(__doc__)
    parser.add_argument("--tasks", nargs="+", default=["styles", "revised", "hatecheck"])
    given, rows = parser.parse_args(), []
    for task in given.tasks:
        text, row = task in ("revised", "hatecheck"), {"task": task}
        own = TEXTS if text else IMAGES | {"model_name_or_path": small_resnet(given.output_dir / "resnet")}
        for name, way in WAYS.items():
            scores = []
            for seed in given.seeds:
                splits = partial(development, task, given.data_root, seed)
                folder = finished(given.output_dir / f"{task}-{name}-{seed}", splits, seed=seed, **SHARED | own | way)
                scores.append(Run.open(folder).results.splits["validation_shifted"].balanced_accuracy)
            row[name] = spread(scores)
        rows.append(row)
    print_table(rows)


if __name__ == "__main__":
    main()
