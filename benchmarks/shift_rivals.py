"""Stock `Trainer` fine-tuning and SetFit on four of the shifts, beside `Run`, with the same backbone and labels.

    python benchmarks/shift_rivals.py --data_root DATA --output_dir runs/shifts   # needs `pip install setfit`

All get the training rows and the 32 random labels of the first draw of shifts.py. Seconds are CPU time until the model
is ready, with an empty cache, and leave out the scoring of the test rows.
"""

import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from datasets import Dataset, DatasetDict, concatenate_datasets
from runs import data_flags, print_table
from shift_tasks import load_task
from sklearn.metrics import balanced_accuracy_score

from hf_divbias import Run
from hf_divbias.data.rows import Preprocessor
from hf_divbias.models.checkpoints import load_classifier, load_processor
from hf_divbias.run.assembly import DEFAULT_BACKBONES

TASKS = {"hatecheck": "text", "stormfront": "text", "cad_snli": "pair", "bar": "image"}
COLUMNS = {"text": ("text",), "pair": ("text", "text_pair"), "image": ("image",)}
LABELS, SETFIT_STEPS = 32, 50

Predictor = Callable[[Dataset], np.ndarray]


def fine_tune(splits: DatasetDict, labelled: Dataset, kind: str, folder: str) -> Predictor:
    """Train with `Trainer`'s defaults, but for batches of 16."""
    name, classes = DEFAULT_BACKBONES[kind], labelled.features["label"].names
    prepare = Preprocessor(load_processor(name), COLUMNS[kind], "image" if kind == "image" else "text")
    trainer = transformers.Trainer(
        load_classifier(name, classes)[0],
        transformers.TrainingArguments(
            folder, per_device_train_batch_size=16, save_strategy="no", remove_unused_columns=False, disable_tqdm=True
        ),
        lambda rows: prepare(rows) | {"labels": torch.tensor([row["label"] for row in rows])},
        concatenate_datasets([splits["train"], labelled]),
    )
    trainer.train()
    return lambda rows: trainer.predict(rows).predictions.argmax(1)


def setfit(splits: DatasetDict, labelled: Dataset, kind: str, folder: str) -> Predictor:
    """Tune the body on pairs of the labelled rows and as many training rows. Fit a balanced head on all rows.

    SetFit reads one text and needs a sentence model, so a pair is joined and read by the default for single texts.
    """
    from setfit import SetFitModel, Trainer, TrainingArguments

    def texts(rows: Dataset) -> list[str]:
        return [" ".join(parts) for parts in zip(*(rows[column][:] for column in COLUMNS[kind]), strict=True)]

    few, every = (concatenate_datasets([rows, labelled]) for rows in (splits["train"].take(LABELS), splits["train"]))
    model = SetFitModel.from_pretrained(DEFAULT_BACKBONES["text"], head_params={"class_weight": "balanced"})
    arguments = TrainingArguments(folder, max_steps=SETFIT_STEPS, save_strategy="no", show_progress_bar=False)
    trainer = Trainer(model, arguments, Dataset.from_dict({"text": texts(few), "label": few["label"][:]}))
    trainer.train_embeddings(texts(few), few["label"][:])
    trainer.train_classifier(texts(every), every["label"][:])
    return lambda rows: np.asarray(model.predict(texts(rows)))


def ours(splits: DatasetDict, labelled: Dataset, kind: str, folder: str) -> Predictor:
    """Train and select, with no setting."""
    os.environ["HF_DIVBIAS_CACHE"] = f"{folder}/cache"
    run = Run.train(train=splits["train"], target=splits["target"], output_dir=f"{folder}/run", disable_tqdm=True)
    run.select(labelled)
    return lambda rows: np.array(labelled.features["label"].str2int(list(run.predict(rows).prediction)))


def main() -> None:
    """Run what is missing, and print the table."""
    methods, parser = {"Ours": ours, "Fine-tuning": fine_tune, "SetFit": setfit}, data_flags(__doc__)
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=methods, default=list(methods))
    given, table = parser.parse_args(), []
    for task in given.tasks:
        splits, row = load_task(task, given.data_root), {"Task": task}
        labelled = splits["target"].select(np.random.default_rng(1).permutation(len(splits["target"]))[:LABELS])
        for name in given.methods:
            path = Path(given.output_dir, f"{task}-{name}.json")
            if not path.exists() and (name, TASKS[task]) != ("SetFit", "image"):
                with tempfile.TemporaryDirectory() as folder:
                    transformers.set_seed(1)
                    began, predict = time.process_time(), methods[name](splits, labelled, TASKS[task], folder)
                    seconds = time.process_time() - began
                    score = balanced_accuracy_score(splits["test"]["label"][:], predict(splits["test"]))
                path.write_text(json.dumps([score, seconds]))
            score, seconds = json.loads(path.read_text()) if path.exists() else (None, None)
            row[name] = f"{100 * score:.1f} in {seconds:.0f} s" if score else ""
        table.append(row)
    print_table(table)


if __name__ == "__main__":
    main()
