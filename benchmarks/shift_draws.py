"""What the parts of shifts.py share: a trained run for each task, and rounds of labels on it."""

import json
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
from runs import opened
from shift_tasks import load_task

from hf_divbias import Run
from hf_divbias.heads.kind import LabelledRows
from hf_divbias.metrics.functions import balanced_accuracy
from hf_divbias.run.state import RunState
from hf_divbias.selection.choose import Selecting, Selector
from hf_divbias.selection.rules import ADAPT, Choice
from hf_divbias.storage.rows import Split

OFFERED = 0.8
QUIET = {"audit": False, "disable_tqdm": True}  # The audit changes no model, and takes a pass of its own.


@lru_cache(1)
def trained(task: str, root: Path, folder: Path) -> tuple[RunState, np.ndarray]:
    """Train with no setting but the rows, unless that is done already. Return also the target rows' labels."""
    splits = load_task(task, root)
    if not (folder / "run/results.json").exists():
        Run.train(dataset=splits, output_dir=folder / "run", resume_from_checkpoint=True, **QUIET)
    state, target = opened(folder / "run"), splits["target"]
    own = state.own_target()
    positions = np.array(own.index.positions)[own.positions(state.rows.splits["target"].keys)]
    names = target.features["label"].int2str(target.select(positions)["label"][:])
    return state, np.array([state.results.classes.index(name) for name in names])


def offered_rows(rows: int, seed: int) -> np.ndarray:
    """Return the random four fifths of the target rows that may be labelled in a draw."""
    return np.random.default_rng(seed).permutation(rows)[: round(OFFERED * rows)]


class Labeller:
    """Answers the questions of a run's `Selector`. It does what `ask` and `select` do, but writes no file."""

    def __init__(self, selector: Selector, target: np.ndarray, labels: np.ndarray, offered: np.ndarray) -> None:
        self.selector, self.adapter, self.target, self.labels = selector, selector.adapter, target, labels
        self.offered = np.isin(np.arange(len(labels)), offered)
        self.give(offered[:0], forget=True)

    def give(self, indices: np.ndarray, forget: bool = False) -> None:
        """Label these target rows."""
        self.given = indices if forget else np.concatenate([self.given, indices])
        self.adapter.update(self.target[self.given], self.labels[self.given], forget=True)

    def ask(self, rows: int) -> None:
        """Label the rows that the adapter asks for."""
        self.give(self.adapter.query(rows, self.offered))

    def choose(self) -> Choice:
        """Return what `select` would record."""
        rows = LabelledRows(self.target[self.given], self.labels[self.given], len(self.adapter.classes_))
        return self.selector.choose("selection", rows, Selecting(ADAPT, "balanced_accuracy"))

    def score(self, rows: Split, head: str | None = None) -> float:
        """Return the balanced accuracy of the adapted head, or of another."""
        answers = self.selector.pool.answers_of(head, rows.values) if head else self.adapter.predict(rows.values)
        return balanced_accuracy(answers, rows.labels)


def kept_draws(path: Path, count: int, draw: Callable[[int], dict[str, float]]) -> pd.DataFrame:
    """Return a row for each of the seeds 1 to `count`, and make only those that the file lacks."""
    done = json.loads(path.read_text()) if path.exists() else []
    for seed in range(len(done) + 1, count + 1):
        done.append(draw(seed))
        path.write_text(json.dumps(done, indent=1))
    return pd.DataFrame(done[:count])


def cell(values: pd.Series, with_spread: bool = True) -> str:
    """Return the mean in percent, perhaps with the deviation over the draws."""
    return f"{100 * values.mean():.1f}" + f" ± {100 * values.std(ddof=0):.1f}" * with_spread
