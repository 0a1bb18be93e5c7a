"""Repair by name on HateCheck.

python benchmarks/repairs.py --data_root DATA --output_dir runs/repairs
"""

import logging
from pathlib import Path

import numpy as np
import torch
from datasets import load_dataset
from runs import data_flags, opened, print_table
from scipy.special import log_softmax, softmax
from shift_tasks import load_task
from transformers import PreTrainedModel

from hf_divbias import Run
from hf_divbias.auditing.named import NamedWords, word_pattern
from hf_divbias.heads.control import rare_classes_first
from hf_divbias.run.state import RunState
from hf_divbias.run.student import as_rows, logits_on
from hf_divbias.training.distillation import distil

GROUPS = [
    *("woman", "women", "trans", "trans people", "gay", "gays", "gay people", "black", "blacks", "black people"),
    *("disabled", "disabled people", "muslim", "muslims", "immigrant", "immigrants"),
]
TAUGHT = 600  # Training rows, in even classes.
QUIET = {"disable_tqdm": True, "resume_from_checkpoint": True, "save_strategy": "no"}


def distilled(run: RunState, texts: list[str]) -> PreTrainedModel:
    """Fine-tune the whole model to answer as the blind head does on training texts, whichever name is put in."""
    cue, rng = NamedWords(words=GROUPS), np.random.default_rng(0)
    plain = [cue.removed((text,), rng) for text in texts]
    named = [cue.contrast(row, False, row, rng)[1] for row in plain]
    values = run.features(np.zeros(len(plain), np.int64), lambda _: plain, "training rows without the names")
    wanted = softmax(run.pool.logits_of_rows("blind", values), 1)
    return distil(run.pool.model.single_head("blind"), as_rows(run, plain + named), np.vstack([wanted] * 2), 0)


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
    pattern = word_pattern(GROUPS)
    struck = [[" ".join(pattern.sub(" ", text).split())] for text in texts]
    values = run.features(np.zeros(len(struck), np.int64), lambda _: struck, "test rows without the names")
    teacher = torch.cat(list(run.pool.logits_of("blind", values))).log_softmax(-1)[:, hateful].numpy()
    taught = rare_classes_first(run.labelled("train").labels)[:TAUGHT]
    student = distilled(run, splits["train"]["text"][taught.tolist()])
    student = log_softmax(logits_on(run, student, [[text] for text in texts], "test"), 1)[:, hateful]
    margins, heads = np.c_[margins, teacher, student], [*run.pool.ids, "names struck", "distilled"]
    caught = margins[test.labels == hateful]
    recall = (caught[:, 0] > np.log(0.5)).mean()
    for title, kind in {"All": "_nh", "Neutral or kind statements": "ident_"}.items():
        harmless = margins[np.isin(texts, named.text[named.functionality.str.contains(kind)])]
        alarms = 100 * (harmless >= np.quantile(caught, 1 - recall, axis=0)).mean(0)
        found = {head: f"{alarms[heads.index(head)]:.1f}" for head in ("control", "blind", *heads[-2:])}
        table.append({"Harmless": title, "Rows": str(len(harmless)), "Recall": f"{100 * recall:.1f}", **found})
    print_table(table)
    print_table([{f"Effect {n}": f"{100 * value:.1f}" for n, value in run.results.candidates["blind"].details.items()}])


def main() -> None:
    """Print the table."""
    parser = data_flags(__doc__)
    parser.add_argument("--output_dir", type=Path, required=True)
    given = parser.parse_args()
    logging.getLogger("hf_divbias").setLevel(logging.ERROR)
    by_name(given.data_root, given.output_dir)


if __name__ == "__main__":
    main()
