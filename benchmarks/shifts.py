"""The defaults on ten natural distribution shifts, through `Run`, beside plain baselines with as many labels.

    python benchmarks/shifts.py --data_root DATA --output_dir runs/shifts [--tasks bar fever] [--draws 5]

Each draw offers a random four fifths of the target rows for labelling. Scores are balanced accuracies on `test`.
Finished draws are kept in the output folder.
"""

import json
import logging
import time
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import DatasetDict
from runs import data_flags, opened, print_table
from shift_tasks import SET_ASIDE, TASKS, load_task
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

from hf_divbias import Run
from hf_divbias.features.affine import Scaling
from hf_divbias.run.state import RunState

ROUNDS = (8, 8, 8, 8, 96)
OFFERED = 0.8
# The regression's settings: the weight of a labelled target row against a training row's, and the L2 strength.
REGRESSIONS = [(weight, strength) for weight in (5, 25, 100) for strength in (0.3, 3)]


def trained(task: str, root: Path, folder: Path) -> tuple[Run, DatasetDict]:
    """Train with no setting but the rows, unless that is done already."""
    splits = load_task(task, root)
    if not (folder / "start.json").exists():
        quiet = {"audit": False, "disable_tqdm": True}  # The audit changes no model, and takes a pass of its own.
        run = Run.train(dataset=splits, output_dir=folder / "run", resume_from_checkpoint=True, **quiet)
        run.results.write(folder / "start.json")
    return Run.open(folder / "run"), splits


def regression(state: RunState, indices: np.ndarray, labels: np.ndarray, weight: float, strength: float) -> float:
    """Fit scikit-learn's class-balanced logistic regression to the training rows and these target rows."""
    train, target, test = map(state.rows.splits.get, ("train", "target", "test"))
    scaling, truth = Scaling.of(train.values), np.concatenate([train.labels, labels[indices]])
    weights = np.repeat([1.0, weight], [len(train.labels), len(indices)])
    weights *= weights.sum() / len(np.unique(truth)) / np.bincount(truth, weights)[truth]
    rows = scaling(np.vstack([train.values, target.values[indices]]))
    model = LogisticRegression(C=1 / strength, max_iter=60, tol=1e-3).fit(rows, truth, weights)
    return balanced_accuracy_score(test.labels, model.predict(scaling(test.values)))


def draw(run: Run, state: RunState, answers: list[str], seed: int) -> dict[str, float]:
    """Return every figure of one draw."""
    order = np.random.default_rng(seed).permutation(len(answers))[: round(OFFERED * len(answers))]
    rows = pd.read_parquet(run.path / "target.parquet").iloc[order]
    found: dict[str, float] = {}

    def select(name: str | None, labelled: pd.DataFrame, indices: np.ndarray, afresh: bool) -> None:
        results = run.select(labelled.assign(label=[answers[n] for n in indices]), forget_labels=afresh).results
        if name:
            test, estimate = results.splits["test"], results.choice.estimate
            found.update({name: test.balanced_accuracy, f"error {name}": test.calibration_error})
            found[f"covered {name}"] = float(estimate.low <= test.balanced_accuracy <= estimate.high)
            found[f"width {name}"] = estimate.high - estimate.low

    run.select(forget_labels=True)
    batch = run.ask(32, target=rows)
    asked, count = batch[: ROUNDS[0]], 0  # The choice is greedy, so a round of 8 is the beginning of a batch.
    for number, size in enumerate(ROUNDS):
        count += size
        select(f"asked {count}" if count >= 32 else None, asked, order[asked.index], afresh=not number)
        asked = run.ask(ROUNDS[number + 1], target=rows) if number + 1 < len(ROUNDS) else asked
    select("batch 32", batch, order[batch.index], afresh=True)
    labels = np.array([state.results.classes.index(answer) for answer in answers])
    for count in (32, 128):
        select(f"random {count}", rows[:count], order[:count], afresh=True)
        for setting in REGRESSIONS:
            found[f"regression {count} {setting}"] = regression(state, order[:count], labels, *setting)
    return found


def measure(task: str, root: Path, folder: Path, draws: int) -> dict[str, float]:
    """Return the means over the draws, and some deviations."""
    run, splits = trained(task, root, folder)
    state, start = opened(run.path), json.loads((folder / "start.json").read_text())
    answers = splits["target"].features["label"].int2str(list(splits["target"]["label"]))
    path = folder / "draws.json"
    done = json.loads(path.read_text()) if path.exists() else []
    for seed in range(len(done), draws):
        done.append(draw(run, state, answers, seed + 1))
        path.write_text(json.dumps(done, indent=1))
    frame, test = pd.DataFrame(done[:draws]), start["splits"]["test"]
    found = {"control": test["control"]["balanced_accuracy"], "no label": test["balanced_accuracy"], **frame.mean()}
    for count in (32, 128):  # Each task gets its best setting in hindsight, which favours the baseline.
        found[f"regression {count}"] = max(found[f"regression {count} {setting}"] for setting in REGRESSIONS)
    labels = np.array([state.results.classes.index(answer) for answer in answers])
    found["all labels"] = max(
        regression(state, np.arange(len(labels)), labels, 25, strength) for strength in (0.3, 3, 30)
    )
    return found | {f"± {name}": frame[name].std(ddof=0) for name in frame} | {"seconds": start["seconds"]["total"]}


def main() -> None:
    """Run what is missing, and print the tables."""
    parser = data_flags(__doc__)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--draws", type=int, default=5)
    given = parser.parse_args()
    logging.getLogger("hf_divbias").setLevel(logging.ERROR)
    found = {}
    for task in given.tasks:
        began = time.process_time()
        found[task] = measure(task, given.data_root, given.output_dir / task, given.draws)
        print(f"{task}: {time.process_time() - began:.0f} s", flush=True)
    table = pd.DataFrame(found).T
    table.loc["mean of those set aside"] = table[table.index.isin(SET_ASIDE)].mean()
    table.loc["mean"] = table.loc[list(found)].mean(skipna=False)
    for names in (
        ["control", "no label", "regression 32", "random 32", "batch 32", "asked 32"],
        ["regression 128", "random 128", "asked 128", "all labels"],
        [
            *(f"{kind} {name}" for kind in ("error", "covered", "width") for name in ("asked 32", "asked 128")),
        ],
    ):
        print_table(
            [
                {"Task": task} | {n: cell(row, n, task in found) for n in names if n in row}
                for task, row in table.iterrows()
            ]
        )


def cell(row: pd.Series, name: str, with_spread: bool) -> str:
    """Return a percentage, with its deviation over the draws if it is a score that has one."""
    shown = with_spread and f"± {name}" in row and not name.startswith(("error", "covered", "width"))
    return f"{100 * row[name]:.1f}" + (f" ± {100 * row[f'± {name}']:.1f}" if shown else "")


if __name__ == "__main__":
    main()
