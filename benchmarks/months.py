"""A model over several months: carried labels, new classes, the nightly check, starting from names, and large files.

    python benchmarks/months.py --data_root DATA --output_dir OUT [--parts months classes none nightly names predict]

Finished draws are kept in the output folder. `--development` runs the first three parts on the tasks that settings
were chosen on.
"""

import logging
from functools import partial
from importlib import import_module
from pathlib import Path

import month_tasks
import numpy as np
import pandas as pd
from month_tasks import Task
from runs import data_flags, print_table
from scipy.special import softmax
from shift_draws import cell, kept_draws

from hf_divbias.heads.control import fit_control
from hf_divbias.heads.kind import FitData, LabelledRows
from hf_divbias.heads.pool import Pool, get_kind
from hf_divbias.heads.trained import Plain
from hf_divbias.metrics.functions import balanced_accuracy
from hf_divbias.models.multi_head import CONTROL, MultiHeadModel
from hf_divbias.selection.choose import Selector

ROUND, LABELS = 8, 32
TASKS = {"months": month_tasks.MONTHS, "classes": month_tasks.NEW_CLASS, "none": month_tasks.NONE}
MODULES = ("nightly", "names", "predict")


class Month:
    """The control, the target heads and the adapter of a run on one target. It writes no file."""

    def __init__(self, train: LabelledRows, target: LabelledRows, test: LabelledRows) -> None:
        names, shape = list(map(str, range(train.classes))), (1, 1, train.features.shape[1])
        model = MultiHeadModel.from_backbone(None, labels=names, num_heads=0, pixel_shape=shape)
        self.control = fit_control(train.features, train.labels, train.classes)[0]
        model.bank.set_head(0, self.control.layers())
        pool = Pool(model, {CONTROL: Plain.provenance()})
        pool.add("target", get_kind("target").fit(pool, FitData(train, target.features)))
        self.train, self.target, self.test = train, target, test
        self.selector = Selector(pool, lambda: train, lambda: target.features)
        self.adapter = self.selector.adapter

    def give(self, rows: LabelledRows) -> "Month":
        """Fit to these labels alone. A class that the training rows lack is added with its first label."""
        classes = max(self.train.classes, rows.labels.max(initial=0) + 1)
        self.selector.update(self.adapter, LabelledRows(rows.features, rows.labels, classes, None, rows.ages))
        return self

    def label(self, earlier: LabelledRows | None, count: int) -> LabelledRows:
        """Answer questions in rounds, and return all labels, the earlier ones a month older."""
        rows, target = earlier or self.target, self.target
        kept = slice(None if earlier else 0)
        features, labels = rows.features[kept], rows.labels[kept]
        ages = earlier.ages + 1 if earlier else labels
        for _ in range(count // ROUND):
            asked = self.give(LabelledRows(features, labels, rows.classes, None, ages)).adapter.query(ROUND)
            features, labels = np.vstack([features, target.features[asked]]), np.append(labels, target.labels[asked])
            ages = np.append(ages, 0 * asked)
        self.give(given := LabelledRows(features, labels, rows.classes, None, ages))
        return given

    def answers(self) -> np.ndarray:
        """Return the adapted head's on the test rows."""
        return self.adapter.predict(self.test.features)

    def appended(self, rows: LabelledRows) -> np.ndarray:
        """Return the answers of a regression on the training rows with the labels appended."""
        features, labels = np.vstack([self.train.features, rows.features]), np.append(self.train.labels, rows.labels)
        return fit_control(features, labels, labels.max() + 1)[0](self.test.features).argmax(1)

    def score(self, answers: np.ndarray | None = None, among: np.ndarray | slice = slice(None)) -> float:
        """Return the balanced accuracy of these answers, or of the adapted head's."""
        return balanced_accuracy((self.answers() if answers is None else answers)[among], self.test.labels[among])

    def holds(self) -> float:
        """Say whether the estimate's interval holds the score. With no estimate, it does not."""
        found = self.adapter.estimate()
        return float(found is not None and found.low <= self.score() <= found.high)


def three_months(task: Task, root: Path, seed: int) -> dict[str, float]:
    """Score each month beside fresh runs."""
    months, given, found = task(root, np.random.default_rng(seed)), None, {}
    for number, rows in enumerate(zip(months.targets, months.tests, strict=True), 1):
        month = Month(months.train, *rows)
        given = month.label(given, LABELS)
        scores = {"control": month.score(month.control(month.test.features).argmax(1))}
        scores |= {"appended": month.score(month.appended(given)), "ours": month.score(), "holds": month.holds()}
        if number > 1:
            scores["all"] = month.give(LabelledRows(given.features, given.labels, given.classes)).score()
            scores["latest"] = month.give(given.current).score()
        found |= {f"{name} {number}": value for name, value in scores.items()}
    return found


def with_new_class(count: int, task: Task, root: Path, seed: int) -> dict[str, float]:
    """Score one month that has a class which the training rows lack. The threshold is the best on the test rows."""
    months = task(root, np.random.default_rng(seed))
    month, new = Month(months.train, months.targets[0], months.tests[0]), months.train.classes
    given, old = month.label(None, count), month.test.labels < new
    probabilities = softmax(month.control(month.test.features), 1)
    control, confidence = probabilities.argmax(1), probabilities.max(1)
    thresholded = [np.where(confidence < least, new, control) for least in confidence]
    found = {
        "asked": float((given.labels[:16] == new).any()),
        "recall": month.score(among=~old),
        "others": month.score(among=old),
        "others before": month.score(control, old),
        "control": month.score(control),
        "threshold": max(map(month.score, thresholded)),
        "appended": month.score(month.appended(given)),
        "ours": month.score(),
        "holds": month.holds(),
        "threshold's accuracy": max(np.mean(answers == month.test.labels) for answers in thresholded),
    }
    month.adapter.set_params(metric="accuracy")
    return found | {"accuracy": float(np.mean(month.give(given).answers() == month.test.labels))}


def _share(values: pd.Series) -> str:
    return f"{values.sum():.0f} of {len(values)}"


def _months_rows(name: str, found: pd.DataFrame) -> list[dict[str, str]]:
    titles = {"control": "Control", "appended": "Labels appended", "latest": "Fresh, this month's", "all": "Fresh, all"}
    return [
        {"Scenario": name, "Month": str(number)}
        | {title: cell(found[key]) if (key := f"{own} {number}") in found else "" for own, title in titles.items()}
        | {"hf_divbias": cell(found[f"ours {number}"]), "Interval holds": _share(found[f"holds {number}"])}
        for number in (1, 2, 3)
    ]


def _class_row(name: str, found: pd.DataFrame) -> dict[str, str]:
    titles = {
        "recall": "Its recall",
        "others before": "Others, before",
        "others": "Others, after",
        "control": "Control",
        "threshold": "Oracle threshold",
        "appended": "Labels appended",
        "ours": "hf_divbias",
        "threshold's accuracy": "Accuracy: oracle threshold",
        "accuracy": "Accuracy: `--metric accuracy`",
    }
    scores = {title: cell(found[own]) for own, title in titles.items()}
    return {"Task": name, "In the first 16": _share(found.asked), **scores, "Interval holds": _share(found.holds)}


def main() -> None:
    """Run what is missing, and print the tables."""
    parser, parts = data_flags(__doc__), [*TASKS, *MODULES]
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--draws", type=int, default=5, help="The part classes takes twice as many.")
    parser.add_argument("--development", action="store_true")
    given = parser.parse_args()
    logging.getLogger("hf_divbias").setLevel(logging.ERROR)
    given.output_dir.mkdir(parents=True, exist_ok=True)
    draws = {"months": three_months, "classes": partial(with_new_class, LABELS), "none": partial(with_new_class, 64)}
    for part in given.parts:
        if part in MODULES:
            import_module(f"months_{part}").report(given.data_root, given.output_dir, given.draws)
            continue
        table, count = [], given.draws * (1 + (part == "classes"))
        for name, task in (month_tasks.DEVELOPMENT if given.development else TASKS)[part].items():
            path = given.output_dir / f"{part}-{name.replace(' ', '-')}.json"
            found = kept_draws(path, count, partial(draws[part], task, given.data_root))
            table += _months_rows(name, found) if part == "months" else [_class_row(name, found)]
        print_table(table)


if __name__ == "__main__":
    main()
