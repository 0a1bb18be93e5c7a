"""The part `settings` of shifts.py: does the repair harm when the target is not like the benchmark's?

Each setting changes the rows of a task's run, and fits the heads that depend on them again. The test rows keep only
the classes that the target has.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from runs import bare_pool, print_table
from shift_draws import Labeller, kept_draws, offered_rows, trained

from hf_divbias.data.rows import row_key
from hf_divbias.heads.control import fit_control
from hf_divbias.heads.kind import FitData, LabelledRows
from hf_divbias.heads.target import Target
from hf_divbias.run.state import RunState
from hf_divbias.selection.choose import Selector
from hf_divbias.storage.rows import Split

RARE, ROUNDS, COUNTS = 0.05, (8, 8, 8, 8, 96), (0, 32, 128)
REPEATED = ("hatecheck", "mattress", "games", "german")  # Their texts are short enough to encode many copies of.
OTHERS, COPIES = 60, 540
LEAST_TEST_ROWS = 8  # Of a lone class.


def thinned(rows: Split, label: int, rng: np.random.Generator) -> Split:
    """Drop rows of one class until it is 5% of all, or half of an even share if that is less."""
    own, share = rows.labels == label, min(RARE, 0.5 / len(np.unique(rows.labels)))
    most = max(2, round(share / (1 - share) * (~own).sum()))
    return rows.take(np.sort(np.concatenate([np.flatnonzero(~own), rng.permutation(np.flatnonzero(own))[:most]])))


def only(rows: Split, classes: np.ndarray) -> Split:
    """Keep the rows of some classes."""
    return rows.take(np.flatnonzero(np.isin(rows.labels, classes)))


def repeated(state: RunState, target: Split, rng: np.random.Generator) -> Split:
    """Return a target that is 90% one text, each time with another number after it."""
    first, *others = rng.permutation(len(target.keys))[: 1 + OTHERS]
    [[text]] = state.own_target().inputs(state.own_target().positions(target.keys[[first]]))
    copies = [[f"{text} #{number}"] for number in rng.choice(100_000, COPIES, replace=False)]
    ids = np.array([row_key(row) for row in copies])
    values = np.vstack([target.values[others], state.features(ids, lambda some: [copies[n] for n in some], "copies")])
    return Split(values, np.r_[target.keys[others], ids], target.labels[[*others, *[first] * COPIES]])


def settings(task: str, state: RunState, labels: np.ndarray, seed: int) -> Iterator[tuple[str, Split, Split, Split]]:
    """Yield each setting's name with its training, target and test rows."""
    rng, (train, target, test) = np.random.default_rng(seed), map(state.rows.splits.get, ("train", "target", "test"))
    target, count = Split(target.values, target.keys, labels), len(state.results.classes)
    classes = rng.permutation(np.intersect1d(labels, test.labels))
    common = classes[np.bincount(test.labels)[classes] >= LEAST_TEST_ROWS]
    order = rng.permutation(len(train.keys))
    first = np.union1d(order[: 2 * len(order) // 3], np.unique(train.labels, return_index=True)[1])
    yield "No shift", train.take(first), train.take(np.setdiff1d(order, first)), state.rows.splits["test_source"]
    yield "Rare in training", thinned(train, common[0], rng), target, test
    yield "Rare in the target", train, thinned(target, common[0], rng), test
    if count >= 5:
        third = classes[: max(2, round(len(classes) / 3))]
        yield "A third of the classes", train, only(target, third), only(test, third)
    yield "One class", train, only(target, common[:1]), only(test, common[:1])
    if task in REPEATED:
        yield "Mostly repeats", train, repeated(state, target, rng), test


def draw(task: str, state: RunState, labels: np.ndarray, seed: int) -> dict[str, float]:
    """Return the gain over the control in each setting, at each number of labels."""
    found = {}
    for name, train, target, test in settings(task, state, labels, seed):
        pool, rows = (
            bare_pool(state, lambda own: False),
            LabelledRows(train.values, train.labels, len(state.results.classes)),
        )
        if train is not state.rows.splits["train"]:
            pool.model.bank.set_head(0, fit_control(rows.features, rows.labels, rows.classes)[0].layers())
        pool.add("target", Target().fit(pool, FitData(rows, target.values)))
        selector = Selector(pool, lambda rows=rows: rows, lambda target=target: target.values)
        person, scores = Labeller(selector, target.values, target.labels, offered_rows(len(target.keys), seed)), {}
        for size, count in zip((0, *ROUNDS), np.cumsum((0, *ROUNDS)), strict=True):
            person.ask(size)
            scores |= {count: person.score(test) - person.score(test, "control")} if count in COUNTS else {}
        found |= {f"{name}, {count}": gain for count, gain in scores.items()}
    return found


def measure(task: str, root: Path, folder: Path, draws: int) -> pd.DataFrame:
    """Return a row for each draw."""
    frame = kept_draws(folder / "settings.json", draws, lambda seed: draw(task, *trained(task, root, folder), seed))
    return frame.assign(task=task)


def report(draws: pd.DataFrame) -> None:
    """Print the mean gains at 0, 32 and 128 labels."""
    means = draws.groupby("task", sort=False).mean()
    names = dict.fromkeys(column.rpartition(",")[0] for column in means)

    def gains(row: pd.Series, name: str) -> str:
        return ", ".join(f"{100 * gain:+.1f}" for gain in row.filter(like=f"{name},").dropna())

    print_table([{"Task": task} | {name: gains(row, name) for name in names} for task, row in means.iterrows()])
    print(f"{(means < -0.01).sum().sum()} of {means.count().sum()} means are over 1 point under the control.\n")
