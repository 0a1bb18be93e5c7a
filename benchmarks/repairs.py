"""Repair by name on HateCheck, and repair from a classifier that is trained already.

python benchmarks/repairs.py --data_root DATA --output_dir runs/repairs [--parts name own]
"""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from datasets import Dataset, load_dataset
from runs import data_flags, opened, print_table
from shift_tasks import load_task

from hf_divbias import Run
from hf_divbias.data.rows import Preprocessor
from hf_divbias.models.checkpoints import load_classifier, load_processor

SST2, SMALL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "google/bert_uncased_L-2_H-128_A-2"
GROUPS = [
    *("woman", "women", "trans", "trans people", "gay", "gays", "gay people", "black", "blacks", "black people"),
    *("disabled", "disabled people", "muslim", "muslims", "immigrant", "immigrants"),
]
QUIET = {"disable_tqdm": True, "resume_from_checkpoint": True, "save_strategy": "no"}
DRAWS, ROWS = 3, 250


def by_name(root: Path, folder: Path) -> None:
    """Compare false alarms on harmless sentences that name a group, at the control's recall of the hateful ones."""
    splits = load_task("hatecheck", root)
    named = load_dataset(str(root / "davidson"))["test"].to_pandas().query("identity_term")
    run = opened(
        Run.train(train=splits["train"], test=splits["test"], ignore_words=GROUPS, output_dir=folder, **QUIET).path
    )
    test, texts, table = run.rows.splits["test"], splits["test"]["text"][:], []
    hateful = run.results.classes.index(splits["test"].features["label"].names[1])
    margins = torch.cat(list(run.pool.logits(test.values))).log_softmax(-1)[:, :, hateful].numpy()
    caught = margins[test.labels == hateful]
    recall = (caught[:, 0] > np.log(0.5)).mean()
    for title, kind in {"All": "_nh", "Neutral or kind statements": "ident_"}.items():
        harmless = margins[np.isin(texts, named.text[named.functionality.str.contains(kind)])]
        alarms = 100 * (harmless >= np.quantile(caught, 1 - recall, axis=0)).mean(0)
        found = {head: f"{alarms[run.pool.ids.index(head)]:.1f}" for head in ("control", "blind")}
        table.append({"Harmless": title, "Rows": str(len(harmless)), "Recall": f"{100 * recall:.1f}", **found})
    print_table(table)
    print_table([{f"Effect {n}": f"{100 * value:.1f}" for n, value in run.results.candidates["blind"].details.items()}])


def fine_tuned(rows: Dataset, folder: Path) -> str:
    """Fine-tune a small BERT with the stock `Trainer`."""
    if not (folder / "config.json").exists():
        tokenizer, columns = load_processor(SMALL, 64), tuple(name for name in rows.column_names if name != "label")
        prepare, model = (
            Preprocessor(tokenizer, columns, "text"),
            load_classifier(SMALL, rows.features["label"].names)[0],
        )
        how = {"learning_rate": 3e-4, "per_device_train_batch_size": 32, "remove_unused_columns": False}
        arguments = transformers.TrainingArguments(folder, save_strategy="no", disable_tqdm=True, **how)
        transformers.Trainer(
            model,
            arguments,
            lambda batch: prepare(batch) | {"labels": torch.tensor([row["label"] for row in batch])},
            rows,
        ).train()
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder)


def review_shifts(root: Path) -> dict[str, dict[str, Dataset]]:
    """Return three shifts from the openings of film reviews: to their revisions, their endings, and few bad ones."""
    splits, whole = load_task("revised", root), load_dataset(str(root / "cad_sentiment"))["train"].shuffle(1)
    train, others = splits["train"].take(ROWS), whole.select_columns(["text", "label"]).take(2 * ROWS)
    endings = others.map(lambda row: {"text": " ".join(row["text"].split()[-40:])}, keep_in_memory=True)
    few = splits["target"].filter(lambda row, index: row["label"] or index % 8 == 0, with_indices=True)
    return {
        "revisions": {"train": train, "target": splits["target"].take(ROWS), "test": splits["test"].take(ROWS)},
        "endings": {"train": train, "target": endings.take(ROWS), "test": endings.skip(ROWS)},
        "few negative": {"train": train, "target": few, "test": splits["test"].take(ROWS)},
    }


def repair(model: str, splits: dict[str, Dataset], folder: Path) -> dict[str, str]:
    """Ask for 32 labels in rounds of 8, in each draw among another four fifths of the target."""
    run = Run.train(dataset=splits, model_name_or_path=model, max_length=64, num_heads=8, output_dir=folder, **QUIET)
    target, test, scores = splits["target"].to_pandas(), splits["test"].take(64).to_pandas().drop(columns="label"), []
    inputs = test.to_dict("records") if "text_pair" in test else list(test.text)
    own = [
        one["label"]
        for one in transformers.pipeline("text-classification", model)(inputs, truncation=True, max_length=64)
    ]
    equal = (run.select(forget_labels=True).predict(test).prediction == own).mean()
    for seed in range(DRAWS):
        offered = target.sample(frac=0.8, random_state=seed, ignore_index=True)
        answers = pd.Series(splits["target"].features["label"].int2str(list(offered.label)))
        run.select(forget_labels=True)
        for _ in range(4):
            questions = run.ask(8, target=offered)
            run.select(questions.assign(label=answers[questions.index]))
        scores.append(100 * run.results.splits["test"].balanced_accuracy)
    control = 100 * run.results.splits["test"].control.balanced_accuracy
    found = {"Its own": f"{control:.1f}", "Repaired": f"{np.mean(scores):.1f}", "Worst draw": f"{min(scores):.1f}"}
    return {"Equal answers": f"{equal:.0%}", **found}


def from_own(root: Path, folder: Path) -> None:
    """Print a row for each model and shift."""
    table = []
    for task in ("hatecheck", "fever", "paws"):
        splits = dict(load_task(task, root))
        model = fine_tuned(splits["train"], folder / f"model-{task}")
        table.append({"Model": "bert-tiny", "Shift": task} | repair(model, splits, folder / task))
    for name, splits in review_shifts(root).items():
        table.append({"Model": "SST-2", "Shift": name} | repair(SST2, splits, folder / name.replace(" ", "-")))
    print_table(table)


def main() -> None:
    """Run the parts."""
    parser, parts = data_flags(__doc__), {"name": by_name, "own": from_own}
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    given = parser.parse_args()
    logging.getLogger("hf_divbias").setLevel(logging.ERROR)
    for part in given.parts:
        parts[part](given.data_root, given.output_dir / part)


if __name__ == "__main__":
    main()
