"""Stock `Trainer` fine-tuning and SetFit on three of the shifts, beside `Run`, with the same backbone and labels.

    python benchmarks/shift_rivals.py --data_root DATA --output_dir OUT   # needs `pip install setfit`

All get up to 500 training rows and the same 32 random labels. Seconds are CPU time until the model is ready, with an
empty cache, and leave out the scoring of the test rows. Finished draws are kept in the output folder.
"""

import logging
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import transformers
from datasets import Dataset, DatasetDict, concatenate_datasets
from plain_training import fine_tune, score
from runs import data_flags, print_table
from shift_draws import cell, kept_draws, offered_rows
from shift_tasks import load_task

from hf_divbias import Run
from hf_divbias.metrics.functions import balanced_accuracy
from hf_divbias.models.checkpoints import load_classifier, load_processor
from hf_divbias.run.backbones import DEFAULT_BACKBONES

TASKS = ("hatecheck", "mattress", "games")
LABELS, TRAINING_ROWS, TEST_ROWS, COPIES = 32, 500, 500, 6
STEPS_PER_CLASS, LEAST_STEPS, MOST_STEPS, SETFIT_STEPS = 8, 80, 250, 40

Scorer = Callable[[Dataset], float]


def stock(splits: DatasetDict, labelled: Dataset, folder: str, seed: int) -> Scorer:
    """Fine-tune on the training rows and six copies of the labels. Many classes get more steps."""
    name, classes = DEFAULT_BACKBONES["text"], labelled.features["label"].names
    model, processor = load_classifier(name, classes)[0], load_processor(name)
    steps = int(np.clip(STEPS_PER_CLASS * len(classes), LEAST_STEPS, MOST_STEPS))
    fine_tune(model, processor, concatenate_datasets([splits["train"], *[labelled] * COPIES]), steps, seed)
    return partial(score, model, processor)


def setfit(splits: DatasetDict, labelled: Dataset, folder: str, seed: int) -> Scorer:
    """Tune the body on pairs of the labelled rows and as many training rows. Fit a balanced head on all rows."""
    from setfit import SetFitModel, Trainer, TrainingArguments

    few = concatenate_datasets([splits["train"].take(LABELS), labelled])
    every = concatenate_datasets([splits["train"], *[labelled] * COPIES])
    model = SetFitModel.from_pretrained(DEFAULT_BACKBONES["text"], head_params={"class_weight": "balanced"})
    quiet = {"save_strategy": "no", "show_progress_bar": False, "report_to": "none"}
    trainer = Trainer(model, TrainingArguments(folder, max_steps=SETFIT_STEPS, seed=seed, **quiet), few)
    trainer.train_embeddings(few["text"][:], few["label"][:])
    trainer.train_classifier(every["text"][:], every["label"][:])
    return lambda rows: balanced_accuracy(np.asarray(model.predict(rows["text"][:])), np.array(rows["label"][:]))


def ours(splits: DatasetDict, labelled: Dataset, folder: str, seed: int) -> Scorer:
    """Train and select, with no setting."""
    os.environ["HF_DIVBIAS_CACHE"] = f"{folder}/cache"
    rows = {"train": splits["train"], "target": splits["target"], "selection": labelled}
    run = Run.train(**rows, output_dir=f"{folder}/run", disable_tqdm=True)
    return lambda test: run.evaluate(test).balanced_accuracy


METHODS = {"hf_divbias": ours, "Fine-tuning": stock, "SetFit": setfit}


def draw(method: str, splits: DatasetDict, seed: int) -> dict[str, float]:
    """Return the score and the seconds."""
    labelled = splits["target"].select(offered_rows(len(splits["target"]), seed)[:LABELS])
    with tempfile.TemporaryDirectory() as folder:
        transformers.set_seed(seed)
        began, scorer = time.process_time(), METHODS[method](splits, labelled, folder, seed)
        return {"seconds": time.process_time() - began, "score": scorer(splits["test"])}


def main() -> None:
    """Run what is missing, and print the table."""
    parser, table = data_flags(__doc__), []
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--draws", type=int, default=3)
    given = parser.parse_args()
    logging.getLogger("hf_divbias").setLevel(logging.ERROR)
    given.output_dir.mkdir(parents=True, exist_ok=True)
    for task in given.tasks:
        splits, row = load_task(task, given.data_root), {"Task": task}
        for name, most in (("train", TRAINING_ROWS), ("test", TEST_ROWS)):
            splits[name] = splits[name].take(min(most, len(splits[name])))
        for method in given.methods:
            found = kept_draws(given.output_dir / f"{task}-{method}.json", given.draws, partial(draw, method, splits))
            row[method] = f"{cell(found.score)} in {found.seconds.mean():.0f} s"
        table.append(row)
    print_table(table)


if __name__ == "__main__":
    main()
