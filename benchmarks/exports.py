"""Whether the default exports are ordinary models: in float16, under another transformers, and after fine-tuning.

    pip install --no-deps --target OTHER 'transformers==4.57.*' 'huggingface_hub<1' 'tokenizers==0.22.*'
    python benchmarks/exports.py --data_root DATA --output_dir runs/exports [--other_transformers OTHER] [--seeds 1 2]

Each case trains with the defaults on a few hundred rows. Its export is then fine-tuned on the same rows for 50 steps of
the stock `Trainer` at its default settings, and scored on held-out rows of the same distribution.
"""

import inspect
import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from datasets import Dataset, DatasetDict
from runs import flags, opened, print_table, spread
from shift_tasks import TASKS

from hf_divbias import Run
from hf_divbias.data.rows import Preprocessor
from hf_divbias.models.saved import load_trained

# The task whose source rows are used, the rows to train on and to score, and the backbone if it is not the default.
CASES = {
    "text": ("hatecheck", 400, 400, None),
    "pairs": ("cad_snli", 300, 200, None),
    "images": ("sketch", 105, 70, None),
    "mpnet": ("hatecheck", 60, 16, "sentence-transformers/all-mpnet-base-v2"),
}
STEPS, COMPARED_ROWS = 50, 16


def balanced_splits(task: str, root: Path, train: int, test: int) -> DatasetDict:
    """Draw rows with even classes, so that a model that predicts one class scores badly."""
    rows = TASKS[task](root).source.shuffle(seed=0)
    rows = rows.select_columns([name for name in ("image", "text", "text_pair", "label") if name in rows.column_names])
    labels = rows.select_columns("label").to_pandas()
    order = np.argsort(labels.groupby("label").cumcount().to_numpy(), kind="stable")
    return DatasetDict(train=rows.select(order[:train]), test=rows.select(order[train : train + test]))


def pipeline_scores(task: str, folder: str, inputs: list, dtype: str = "float32") -> list[list[float]]:
    """Return the probabilities of `pipeline`, (rows, classes in the order of their names)."""
    classify = transformers.pipeline(task, folder, dtype=dtype, device="cpu")
    answers = classify(inputs, top_k=len(classify.model.config.id2label))
    return [[one["score"] for one in sorted(row, key=lambda one: one["label"])] for row in answers]


def scores_under(library: Path, *arguments: object) -> list[list[float]]:
    """Call `pipeline_scores` in a process of its own, since hf_divbias does not import under transformers 4."""
    code = f"import transformers\n{inspect.getsource(pipeline_scores)}\nprint(pipeline_scores(*{arguments!r}))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": library}))


def agreement(folder: Path, rows: Dataset, other: Path | None) -> dict[str, str]:
    """Compare the export with the run's own head, on the features that the run stored for the test rows."""
    state, rows = opened(folder), rows.select(range(COMPARED_ROWS))
    logits = torch.cat(list(state.pool.logits_of(state.results.head, state.rows.splits["test"].values[: len(rows)])))
    wanted = logits.softmax(1).numpy()[:, np.argsort(state.results.classes)]
    with tempfile.TemporaryDirectory() as scratch:
        if "image" in rows.column_names:
            task, inputs = "image-classification", [f"{scratch}/{number}.png" for number in range(len(rows))]
            for image, path in zip(rows["image"], inputs, strict=True):
                image.save(path)
        else:
            task, inputs = "text-classification", list(rows.remove_columns("label"))
        arguments = task, str(folder / "model"), inputs
        found = {dtype: pipeline_scores(*arguments, dtype) for dtype in ("float32", "float16")}
        found |= {"Other transformers": scores_under(other, *arguments)} if other else {}
    return {
        name: f"{np.sum(np.argmax(scores, 1) == wanted.argmax(1))} of {len(rows)}, ± {abs(wanted - scores).max():.5f}"
        for name, scores in found.items()
    }


def fine_tuned_accuracy(folder: Path, splits: DatasetDict, seed: int) -> float:
    """Return the export's accuracy on the test rows after some steps of the stock `Trainer`."""
    model, processor = load_trained(str(folder / "model"))
    inputs = tuple(name for name in splits["train"].column_names if name != "label")
    encode = Preprocessor(processor, inputs, "image" if "image" in inputs else "text").encode
    ids = torch.tensor([model.config.label2id[name] for name in splits["train"].features["label"].names])

    def collate(rows: list[dict]) -> dict[str, torch.Tensor]:
        batch = encode({name: [row[name] for row in rows] for name in inputs})
        return {**batch, "labels": ids[[row["label"] for row in rows]]}

    with tempfile.TemporaryDirectory() as scratch:
        quiet = {"save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False}
        arguments = transformers.TrainingArguments(scratch, max_steps=STEPS, seed=seed, **quiet)
        trainer = transformers.Trainer(model, arguments, collate, splits["train"])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        output = trainer.predict(splits["test"])
    return float(np.mean(output.predictions.argmax(1) == output.label_ids))


def main() -> None:
    """Train what is missing, and print a table for each case."""
    parser = flags(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--other_transformers", type=Path, help="A folder that holds another release.")
    parser.set_defaults(seeds=[1])
    given = parser.parse_args()
    logging.getLogger("hf_divbias").setLevel(logging.ERROR)
    for case in given.cases:
        task, train, test, backbone = CASES[case]
        splits, folder = balanced_splits(task, given.data_root, train, test), given.output_dir / case
        if not (folder / "results.json").exists():
            Run.train(dataset=splits, output_dir=folder, model_name_or_path=backbone, disable_tqdm=True)
        found = {"Case": case} | agreement(folder, splits["test"], given.other_transformers)
        if backbone is None:
            found["Accuracy"] = f"{100 * Run.open(folder).results.splits['test'].accuracy:.1f}"
            found[f"After {STEPS} steps"] = spread(fine_tuned_accuracy(folder, splits, seed) for seed in given.seeds)
        print_table([found])


if __name__ == "__main__":
    main()
