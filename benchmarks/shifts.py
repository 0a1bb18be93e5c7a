"""The defaults on natural distribution shifts, beside plain baselines with as many labels.

    python benchmarks/shifts.py --data_root DATA --output_dir OUT [--parts tasks settings own] [--tasks bar] [--draws 5]

`tasks` are the shifts as they are, `settings` are harder targets made from them, and `own` starts from a fine-tuned
classifier. Scores are balanced accuracies on `test`. Finished draws are kept in the output folder.
"""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import shift_own
import shift_settings
from runs import data_flags, print_table
from shift_draws import Labeller, cell, kept_draws, offered_rows, trained
from shift_tasks import FIRST_TEN, SET_ASIDE, TASKS
from sklearn.linear_model import LogisticRegression

from hf_divbias.features.affine import Scaling
from hf_divbias.metrics.functions import balanced_accuracy
from hf_divbias.run.state import RunState

ROUNDS = (8, 8, 8, 8, 32, 64, 128)
COUNTS = (32, 128)
# The regression's settings: the weight of a labelled target row against a training row's, and the L2 strength.
REGRESSIONS = [(weight, strength) for weight in (5, 25, 100) for strength in (0.3, 3)]


def regression(state: RunState, indices: np.ndarray, labels: np.ndarray, weight: float, strength: float) -> float:
    """Fit scikit-learn's class-balanced logistic regression to the training rows and these target rows."""
    train, target, test = map(state.rows.splits.get, ("train", "target", "test"))
    scaling, truth = Scaling.of(train.values), np.concatenate([train.labels, labels[indices]])
    weights = np.repeat([1.0, weight], [len(train.labels), len(indices)])
    weights *= weights.sum() / len(np.unique(truth)) / np.bincount(truth, weights)[truth]
    rows = scaling(np.vstack([train.values, target.values[indices]]))
    model = LogisticRegression(C=1 / strength, max_iter=60, tol=1e-3).fit(rows, truth, weights)
    return balanced_accuracy(model.predict(scaling(test.values)), test.labels)


def draw(state: RunState, labels: np.ndarray, seed: int) -> dict[str, float]:
    """Return every figure of one draw."""
    order, test, source = offered_rows(len(labels), seed), *map(state.rows.splits.get, ("test", "test_source"))
    person = Labeller(state.selector, state.rows.splits["target"].values, labels, order)
    found = {"control": person.score(test, "control"), "no label": person.score(test)}
    batch, count = person.adapter.query(32, person.offered), 0
    for size in ROUNDS:
        person.ask(size)
        if (count := count + size) < COUNTS[0]:
            continue
        choice, score = person.choose(), person.score(test)
        estimate, gain, before = choice.estimate, choice.gain, person.score(source, "control")
        unkept = person.adapter._on_target  # The head before it is moved back towards the source.
        figures = {
            "asked": score,
            "labels": choice.rows,
            "stop": not choice.label_more,
            "false alarm": choice.label_problem is not None,
            "better": gain.low > 0,
            "covered": estimate.low <= score <= estimate.high,
            "gain covered": gain.low - 1e-9 <= score - found["control"] <= gain.high + 1e-9,
            "width": estimate.high - estimate.low,
            "gain width": gain.high - gain.low,
            "source lost": before - person.score(source),
            "source said": choice.source.control - choice.source.model if choice.source else 0,
            "unkept": balanced_accuracy(unkept(test.values).argmax(1), test.labels),
            "unkept lost": before - balanced_accuracy(unkept(source.values).argmax(1), source.labels),
        }
        found |= {f"{name} {count}": float(value) for name, value in figures.items()}
    for name, indices in {"batch 32": batch, "random 32": order[:32], "random 128": order[:128]}.items():
        person.give(indices, forget=True)
        found[name] = person.score(test)
    for count in COUNTS:
        found |= {f"regression {count} {own}": regression(state, order[:count], labels, *own) for own in REGRESSIONS}
    return found


def measure(task: str, root: Path, folder: Path, draws: int) -> pd.DataFrame:
    """Return a row for each draw."""
    frame = kept_draws(folder / "draws.json", draws, lambda seed: draw(*trained(task, root, folder), seed))
    for count in COUNTS:  # Each task gets its best setting in hindsight, which favours the baseline.
        frame[f"regression {count}"] = frame[frame.filter(like=f"regression {count} ").mean().idxmax()]
    return frame.assign(task=task)


def report(draws: pd.DataFrame) -> None:
    """Print the tables of accuracy, of the source, and of the estimate."""
    means = {"First ten": FIRST_TEN, "Set aside": SET_ASIDE, "All": tuple(TASKS)}
    groups = dict(list(draws.groupby("task", sort=False)))
    groups |= {name: draws[draws.task.isin(tasks)] for name, tasks in means.items()}
    for names in (
        ["control", "no label", "regression 32", "random 32", "batch 32", "asked 32"],
        ["regression 128", "random 128", "asked 128"],
        [f"{name} {n}" for n in COUNTS for name in ("unkept", "unkept lost", "source lost", "source said")],
        [f"{name} {n}" for n in COUNTS for name in ("covered", "width", "gain covered", "gain width")],
    ):
        spread = [name for name in names if name.startswith(("asked", "random", "batch", "regression"))]
        print_table(
            [
                {"Task": task} | {name: cell(own[name], name in spread and task in TASKS) for name in names}
                for task, own in groups.items()
            ]
        )
    gains, said, alarms = (
        pd.concat([draws[f"{name} {n}"] - (name == "asked") * draws.control for n in COUNTS]).to_numpy()
        for name in ("asked", "better", "false alarm")
    )
    for title, own in (("gain 5 points", gains >= 0.05), ("lose", gains < 0)):
        print(f"'Better' is said in {said[own].sum():.0f} of the {own.sum()} draws that {title}.")
    print(f"The labels are said to look wrong in {alarms.sum():.0f} of {len(alarms)} draws.")
    stops = [(draws[(draws[f"stop {n}"] > 0) & (draws[f"labels {2 * n}"] == 2 * n)], n) for n in (32, 64, 128)]
    added = pd.concat([own[f"asked {2 * n}"] - own[f"asked {n}"] for own, n in stops])
    print(f"After 'more will add little', doubling adds under 2 points in {(added < 0.02).sum()} of {len(added)}.\n")


def main() -> None:
    """Run what is missing, and print the tables."""
    parser, parts = data_flags(__doc__), ["tasks", "settings", "own"]
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--draws", type=int, default=5)
    given = parser.parse_args()
    logging.getLogger("hf_divbias").setLevel(logging.ERROR)
    for part, tasks, run, show in (
        ("tasks", TASKS, measure, report),
        ("settings", TASKS, shift_settings.measure, shift_settings.report),
        ("own", shift_own.MODELS, shift_own.measure, shift_own.report),
    ):
        if part in given.parts and (chosen := [task for task in given.tasks if task in tasks]):
            frames = [run(task, given.data_root, given.output_dir / task, given.draws) for task in chosen]
            show(pd.concat(frames, ignore_index=True))


if __name__ == "__main__":
    main()
