"""Class names alone and 32 labels, against SetFit or a logistic regression with as many random labels.

    python benchmarks/months.py --parts names --data_root DATA --output_dir OUT   # needs `pip install setfit`

A task has fixed target and test rows. Each draw offers another random four fifths of the target rows for labelling.
The names are the data sets' own, with no description. Scores are balanced accuracies on the test rows.
The lead is over SetFit for text, and over the regression, which has the same features, for images.
"""

import tempfile
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
import transformers
from datasets import ClassLabel, Dataset, DatasetDict, load_dataset
from runs import opened, print_table
from shift_draws import Labeller, cell, kept_draws, offered_rows
from shift_rivals import SETFIT_STEPS
from shift_tasks import load_task
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers.modeling_outputs import BaseModelOutput

from hf_divbias import Run
from hf_divbias.data.rows import row_keys
from hf_divbias.metrics.functions import balanced_accuracy
from hf_divbias.run.backbones import DEFAULT_BACKBONES
from hf_divbias.run.state import RunState

LABELS, ROUND, SETFIT_DRAWS = 32, 8, 3
TEXT_ROWS, IMAGE_ROWS, INTENTS = 500, 160, 10


def _cut(target: Dataset, test: Dataset, most: int) -> DatasetDict:
    splits = {"target": target, "test": test}
    return DatasetDict(
        {name: rows.shuffle(0, keep_in_memory=True).take(min(most, len(rows))) for name, rows in splits.items()}
    )


def _shifted(name: str, most: int, root: Path) -> DatasetDict:
    splits = load_task(name, root)
    return _cut(splits["target"], splits["test"], most)


def _banking(part: int, root: Path) -> DatasetDict:
    """Take one of seven disjoint random sets of ten intents."""
    splits = load_dataset(str(root / "banking77"))
    every = splits["train"].features["label"]
    kept = ClassLabel(
        names=sorted(map(str, np.random.default_rng(0).permutation(every.names)[INTENTS * part :][:INTENTS]))
    )

    def own(rows: Dataset) -> Dataset:
        pairs = zip(rows["text"][:], every.int2str(rows["label"][:]), strict=True)
        rows = Dataset.from_list([{"text": text, "label": name} for text, name in pairs if name in kept.names])
        return rows.cast_column("label", kept)

    return _cut(own(splits["train"]), own(splits["test"]), TEXT_ROWS)


def _tweets(root: Path) -> DatasetDict:
    splits = load_dataset(str(root / "tweets_languages"))
    english = (
        rows.select(np.flatnonzero(np.array(rows["language"][:]) == "english"))
        for rows in map(splits.get, ("train", "test"))
    )
    return _cut(*(rows.select_columns(["text", "label"]) for rows in english), TEXT_ROWS)


TASKS: dict[str, Callable[[Path], DatasetDict]] = {
    "banking": partial(_banking, 0),
    "mattress": partial(_shifted, "mattress", TEXT_ROWS),
    "games": partial(_shifted, "games", TEXT_ROWS),
    "tweets": _tweets,
    "bar": partial(_shifted, "bar", IMAGE_ROWS),
    "office": partial(_shifted, "office", IMAGE_ROWS),
}


def _without_padding(encoder: transformers.PreTrainedModel) -> None:
    """Run each batch as one sequence with a block-diagonal mask. The results are the same, in a third of the time."""
    forward = encoder.forward

    def packed(input_ids: torch.Tensor, attention_mask: torch.Tensor, **_: object) -> BaseModelOutput:
        texts, positions = attention_mask.nonzero(as_tuple=True)
        ids, mask = input_ids[texts, positions][None], (texts[:, None] == texts)[None, None]
        states = forward(ids, mask, torch.zeros_like(ids), positions[None]).last_hidden_state[0]
        padded = states.new_zeros(*input_ids.shape, states.shape[1])
        return BaseModelOutput(last_hidden_state=padded.index_put((texts, positions), states))

    encoder.forward = packed


def setfit(splits: DatasetDict, seed: int) -> dict[str, float]:
    """Train SetFit on random labels, with the steps and the class-balanced head of shift_rivals.py."""
    from setfit import SetFitModel, Trainer, TrainingArguments

    transformers.set_seed(seed)
    labelled, test = splits["target"].select(offered_rows(len(splits["target"]), seed)[:LABELS]), splits["test"]
    model = SetFitModel.from_pretrained(DEFAULT_BACKBONES["text"], head_params={"class_weight": "balanced"})
    _without_padding(encoder := model.model_body[0].auto_model)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "show_progress_bar": False, "report_to": "none"}
        trainer = Trainer(model, TrainingArguments(folder, max_steps=SETFIT_STEPS, seed=seed, **quiet), labelled)
        trainer.train_embeddings(labelled["text"][:], labelled["label"][:])
        del encoder.forward
        trainer.train_classifier(labelled["text"][:], labelled["label"][:])
    return {"score": balanced_accuracy(np.asarray(model.predict(test["text"][:])), np.array(test["label"][:]))}


@lru_cache(1)
def started(task: str, root: Path, folder: Path) -> tuple[RunState, np.ndarray]:
    """Train with no setting but the names and the rows, unless that is done. Return also the target rows' labels."""
    splits = TASKS[task](root)
    target, names = splits["target"], splits["target"].features["label"].names
    if not (folder / "results.json").exists():
        rows = {"target": target.remove_columns("label"), "test": splits["test"]}
        Run.train(class_names=names, **rows, output_dir=folder, resume_from_checkpoint=True, disable_tqdm=True)
    state = opened(folder)
    labels = dict(zip(row_keys(target, state.layout.inputs), target["label"][:], strict=True))
    return state, np.array([labels[key] for key in state.rows.splits["target"].keys])


def ours(task: str, root: Path, folder: Path, seed: int) -> dict[str, float]:
    """Score the start with no label, with random labels, and with asked ones; and a regression on the random ones."""
    state, labels = started(task, root, folder)
    target, test = state.rows.splits["target"].values, state.rows.splits["test"]
    offered = offered_rows(len(labels), seed)
    labeller, random = Labeller(state.selector, target, labels, offered), offered[:LABELS]
    found = {"control": labeller.score(test, "control"), "none": labeller.score(test)}
    labeller.give(random)
    found["random"] = labeller.score(test)
    labeller.give(random[:0], forget=True)
    for _ in range(LABELS // ROUND):
        labeller.ask(ROUND)
    found["asked"], estimate = labeller.score(test), labeller.adapter.estimate()
    found["covered"] = float(estimate is not None and estimate.low <= found["asked"] <= estimate.high)
    found["estimate"] = estimate.value if estimate else np.nan
    regression = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    answers = regression.fit(target[random], labels[random]).predict(test.values)
    return found | {"regression": balanced_accuracy(answers, test.labels)}


def report(data_root: Path, output_dir: Path, draws: int) -> None:
    """Run what is missing, and print the table. SetFit, which is slow, gets three draws at most."""
    folder, table = output_dir / "names", []
    folder.mkdir(parents=True, exist_ok=True)
    for task, load in TASKS.items():
        own = kept_draws(folder / f"{task}.json", draws, partial(ours, task, data_root, folder / task))
        splits, rival = load(data_root), own.regression
        if is_text := "text" in splits["test"].column_names:
            rival = kept_draws(folder / f"{task}-setfit.json", min(draws, SETFIT_DRAWS), partial(setfit, splits)).score
        table.append(
            {
                "Task": task,
                "Classes": str(splits["test"].features["label"].num_classes),
                "Names alone": cell(own.none, with_spread=False),
                "Names, asked labels": cell(own.asked),
                "Names, random labels": cell(own.random),
                "SetFit": cell(rival) if is_text else "",
                "Regression": cell(own.regression),
                "Lead": f"{100 * (own.asked.mean() - rival.mean()):+.1f}",
                "Estimate": f"{cell(own.estimate, with_spread=False)}, holds in {own.covered.sum():.0f} of {len(own)}",
            }
        )
    print_table(table)
