"""The part `own` of shifts.py: repair a classifier that was fine-tuned on the training rows, with 32 labels."""

from pathlib import Path

import numpy as np
import pandas as pd
import transformers
from datasets import DatasetDict, concatenate_datasets
from plain_training import fine_tune, score
from runs import print_table
from shift_draws import QUIET, Labeller, cell, kept_draws, offered_rows, trained
from shift_tasks import load_task

from hf_divbias import Run
from hf_divbias.models.checkpoints import load_classifier, load_processor
from hf_divbias.models.saved import load_trained

TEXT, IMAGE, SIDE = "sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k", 128
# Each task's base model, and its steps of training: at least two epochs, and more for many classes.
MODELS = {"hatecheck": (TEXT, 250), "stormfront": (TEXT, 250), "mattress": (TEXT, 300), "games": (TEXT, 500)}
MODELS |= {"sketch": (IMAGE, 200)}
SAME_SOURCE = {"stormfront": "hatecheck"}
LABELS, ROUND = 32, 8
STOCK_STEPS, STOCK_COPIES, STOCK_TRAINING_ROWS = 20, 6, 128


def own_model(task: str, splits: DatasetDict, folder: Path) -> str:
    """Fine-tune the user's model, unless that is done already."""
    if not (folder / "config.json").exists():
        name, steps = MODELS[task]
        transformers.set_seed(0)
        model, processor = load_classifier(name, splits["train"].features["label"].names)[0], load_processor(name)
        if name == IMAGE:
            model.config.pretrained_cfg |= dict.fromkeys(["input_size", "test_input_size"], (3, SIDE, SIDE))
            processor = type(processor)(pretrained_cfg=model.config.pretrained_cfg)
        fine_tune(model, processor, splits["train"], steps, seed=0)
        processor.save_pretrained(folder)
        model.save_pretrained(folder)
    return str(folder)


def draw(task: str, root: Path, folder: Path, seed: int) -> dict[str, float]:
    """Return the scores of each route."""
    splits = load_task(task, root)
    own, target = own_model(task, splits, folder.parent / SAME_SOURCE.get(task, task) / "own_model"), splits["target"]
    settings = {"model_name_or_path": own, "resume_from_checkpoint": True, **QUIET}
    run = Run.train(dataset=splits, output_dir=folder / "own_run", **settings).select(forget_labels=True)
    order = offered_rows(len(target), seed)
    offered = pd.read_parquet(run.path / "target.parquet").iloc[order]
    for _ in range(LABELS // ROUND):
        asked = run.ask(ROUND, target=offered)
        answers = target.features["label"].int2str(target.select(order[asked.index])["label"][:])
        last_layer = run.select(asked.assign(label=answers), fine_tune=False).results.splits["test"]
    results = run.select().results
    test, source, choice = results.splits["test"], results.splits["test_source"], results.choice
    found = {
        "Its own": test.control.balanced_accuracy,
        "Last layer": last_layer.balanced_accuracy,
        "Repaired": test.balanced_accuracy,
        "Source lost": source.control.balanced_accuracy - source.balanced_accuracy,
        "Fine-tuned": float(choice.fine_tuned),
        "Covered": float(choice.estimate.low <= test.balanced_accuracy <= choice.estimate.high),
        "seconds": choice.teaching.seconds,
    }
    model, processor = load_trained(own)
    old = splits["train"].select(np.random.default_rng(seed).permutation(len(splits["train"]))[:STOCK_TRAINING_ROWS])
    rows = concatenate_datasets([target.select(np.tile(order[:LABELS], STOCK_COPIES)), old])
    fine_tune(model, processor, rows, STOCK_STEPS, seed)
    state, labels = trained(task, root, folder)
    person = Labeller(state.selector, state.rows.splits["target"].values, labels, offered_rows(len(labels), seed))
    for _ in range(LABELS // ROUND):
        person.ask(ROUND)
    return found | {
        "Stock": score(model, processor, splits["test"]),
        "Pretrained": person.score(state.rows.splits["test"]),
    }


def measure(task: str, root: Path, folder: Path, draws: int) -> pd.DataFrame:
    """Return a row for each draw."""
    return kept_draws(folder / "own.json", draws, lambda seed: draw(task, root, folder, seed)).assign(task=task)


def report(draws: pd.DataFrame) -> None:
    """Print the table."""
    groups = dict(list(draws.groupby("task", sort=False))) | {"Mean": draws}
    scores, others = ("Last layer", "Stock", "Pretrained", "Repaired"), ("Source lost", "Fine-tuned", "Covered")
    print_table(
        [
            {"Task": task}
            | {name: cell(own[name], name in scores and task != "Mean") for name in ("Its own", *scores, *others)}
            | {"Seconds": f"{own.seconds[own.seconds > 0].mean():.0f}"}
            for task, own in groups.items()
        ]
    )
