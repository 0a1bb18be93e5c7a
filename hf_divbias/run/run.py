"""The object that users hold."""

from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Self

from pandas import DataFrame

from hf_divbias.coercion import coerce
from hf_divbias.data.files import Data
from hf_divbias.diagnostics.scores import SplitScores
from hf_divbias.errors import UserError
from hf_divbias.hub.upload import Destination
from hf_divbias.reporting.results import Results
from hf_divbias.reporting.verdict import verdict
from hf_divbias.run import outputs, rounds
from hf_divbias.run.classifier import Classifier
from hf_divbias.run.folder import RunFolder
from hf_divbias.run.push import push
from hf_divbias.run.reading import Reading
from hf_divbias.run.settings import FILE_SPLITS, merge, read_recipe
from hf_divbias.run.state import RunState
from hf_divbias.run.training import train_run

MOST_QUESTIONS = 1000


class Run:
    """One run's folder, and the verbs on it. Make one with `train` or `open`.

    Rows may be a DataFrame, a `datasets.Dataset` or a path. `reading` takes the flags for reading rows, such as
    `encoding`. A mistake that you can mend raises a `ValueError` that says how.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self.path, self._stamp = folder, folder.path, b""
        self._state: RunState | None = None

    @classmethod
    def train(cls, recipe: str | Path | None = None, **settings: object) -> Self:
        """Train, select on any selection rows, score and export.

        Args:
            recipe: A YAML file of settings, which the keywords override.
            settings: The rows as `train`, `validation`, `target`, `selection` and `test`, or all of them as
                `dataset`; `output_dir`; and any other flag of `hf-divbias train`.
        """
        rows = {split: data for split in FILE_SPLITS if (data := settings.pop(split, None)) is not None}
        if isinstance(splits := settings.get("dataset"), Mapping):
            rows, settings["dataset"] = {**splits, **rows}, None
        settings |= {f"{split}_file": rows.pop(split) for split in list(rows) if isinstance(rows[split], str | Path)}
        return cls(train_run(merge(read_recipe(recipe) if recipe else {}, settings), rows))

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Open a finished run."""
        (folder := RunFolder(path)).read_results()
        return cls(folder)

    @property
    def results(self) -> Results:
        """What `results.json` holds."""
        return self._folder.read_results()

    def ask(
        self,
        rows: int = 32,
        target: Data | None = None,
        output_file: str | Path | None = None,
        overwrite: bool = False,
        **reading: object,
    ) -> DataFrame:
        """Return the target rows that are most worth labelling, with an empty column `label`.

        Their index is their position in the target, which is the run's own unless one is given.
        """
        if not 1 <= rows <= MOST_QUESTIONS:
            raise UserError(f"--rows is {rows}, but must be from 1 to {MOST_QUESTIONS:,}.")
        state, output = self._current(), _path(output_file)
        if output:
            outputs.check_questions(output, state.layout, overwrite)
        read = rounds.read_target(state, target, reading)
        return outputs.questions(
            read, rounds.query(state, read, rows), state.layout, state.results.classes, output, self.path
        )

    def select(
        self,
        *answers: Data,
        head: str | None = None,
        rule: str | None = None,
        label_heads: bool | None = None,
        average_heads: bool | None = None,
        **reading: object,
    ) -> Self:
        """Choose a head with labelled rows, or take `head`. Then export it, and renew the results and the report.

        The other keywords override the run's settings for this choice.
        """
        switches = {"label_heads": label_heads, "average_heads": average_heads}
        changes = {"selection_rule": rule.replace("-", "_")} if rule else {}
        changes |= {name: coerce(name, value, bool) for name, value in switches.items() if value is not None}
        with self._folder.locked():
            state, self._stamp = self._current(), b""  # A failure leaves the state half changed.
            rounds.select(state, answers, head, changes, Reading.of(reading))
            self._stamp = self._folder.results.read_bytes()
        return self

    def predict(
        self, rows: Data, output_file: str | Path | None = None, overwrite: bool = False, **reading: object
    ) -> DataFrame:
        """Return the rows with the exported model's `prediction` and its `confidence`."""
        return Classifier(str(self.path), Reading.of(reading)).predict(rows, _path(output_file), overwrite)

    def evaluate(self, rows: Data, **reading: object) -> SplitScores:
        """Score the exported model on labelled rows."""
        return Classifier(str(self.path), Reading.of(reading)).evaluate({"rows": rows})["rows"]

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        revision: str | None = None,
        token: str | None = None,
        split: str | None = None,
        include_heads: bool = False,
    ) -> str:
        """Upload `model/`, or the choice of `selection_X` for the split X, and return the commit's URL."""
        return push(self._folder, Destination(repo_id, private, revision, token), split, include_heads)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})\n{verdict(self.results, self.path)}"

    def _repr_html_(self) -> str:
        found = verdict(self.results, self.path)
        sentences = "".join(f"<p>{escape(sentence)}</p>" for sentence in found.sentences)
        step = "<pre>run.select(run.ask().assign(label=YOUR_LABELS))</pre>" * bool(found.commands)
        return f"<h3>{escape(found.headline)}</h3>{sentences}{step}<p>Report: {escape(str(self._folder.report))}</p>"

    def _current(self) -> RunState:
        """Return the heads and rows, which are loaded again only if another process has changed the run."""
        if self._state is None or self._stamp != self._folder.results.read_bytes():
            self._state, self._stamp = RunState.load(self._folder), self._folder.results.read_bytes()
        return self._state


def _path(name: str | Path | None) -> Path | None:
    return None if name is None else Path(name).expanduser()
