"""`Run`, the object that users hold."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from html import escape
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pandas import DataFrame

from hf_divbias.coercion import require_range
from hf_divbias.data.files import Data
from hf_divbias.errors import UserError
from hf_divbias.hub.upload import Destination
from hf_divbias.labelling.answers import target_entry
from hf_divbias.labelling.questions import check_output, question_sheet
from hf_divbias.labelling.session import Labelling
from hf_divbias.metrics.scores import SplitScores
from hf_divbias.prediction.classifier import Classifier
from hf_divbias.reporting.verdict import verdict
from hf_divbias.run import rounds
from hf_divbias.run.state import RunState
from hf_divbias.run.training import train_run
from hf_divbias.settings.declarations import Machine, Reading
from hf_divbias.settings.resolve import FILE_SPLITS, merge, read_recipe
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.ledger import Event
from hf_divbias.storage.migration import open_folder
from hf_divbias.storage.push import push
from hf_divbias.storage.results import Results

if TYPE_CHECKING:
    from hf_divbias.labelling.page import LabelPage

logger = logging.getLogger(__name__)

MOST_QUESTIONS = 1000


class Run:
    """One run's folder, and the verbs on it. Make one with `train` or `open`.

    Rows may be a DataFrame, a `datasets.Dataset` or a path. `reading` takes the flags for reading rows, such as
    `encoding`. A mistake that you can mend raises a `ValueError` that says how.
    """

    def __init__(self, folder: RunFolder, machine: Machine | None = None) -> None:
        self._folder, self.path, self._machine, self._stamp = folder, folder.path, machine or Machine(), b""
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
        folder = train_run(merge(_recipe(Path(recipe)) if recipe else {}, settings), rows)
        return cls(folder, Machine(use_cpu=folder.stored_settings()["use_cpu"]))

    @classmethod
    def open(cls, path: str | Path, use_cpu: bool = False, num_threads: int | None = None) -> Self:
        """Open a finished run, to work on the first accelerator unless `use_cpu` is set."""
        (folder := open_folder(path)).read_results()
        return cls(folder, Machine(use_cpu, num_threads))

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

        They follow from all labels so far. Their index is their position in the target, which is the run's own unless
        one is given.
        """
        require_range("rows", rows, 1, MOST_QUESTIONS)
        output, how, folder = _path(output_file), Reading.of(reading), self._folder
        with self._working(changes=False) as state:
            if output:
                check_output(output, state.layout.modality, overwrite)
            if output and output.exists():
                rounds.answer_reader(state, Reading(encoding=how.encoding)).refuse_to_overwrite(output)
            source = rounds.read_target(state, target, how)
            indices = rounds.query(state, source, rows)
            if not state.is_fitted_to(folder.ledger.read()):
                logger.warning("The model does not have the latest answers yet. select takes them in.")
        if folder.writable:
            common = {"event": Event.QUESTION, "source": str(output or "<questions>")}
            folder.append([target_entry(folder, source, at, number=n, **common) for n, at in enumerate(indices, 1)])
        return question_sheet(source, indices, state.results.classes, output, folder.images)

    def select(
        self,
        *answers: Data,
        head: str | None = None,
        forget_labels: bool = False,
        metric: str | None = None,
        rule: str | None = None,
        **reading: object,
    ) -> Self:
        """Add labelled rows to the earlier ones and choose again, or take `head`. Then export, and renew the report.

        A later answer for a row replaces the older, and `forget_labels` drops all earlier ones. `metric` holds from
        now on. `rule` overrides the run's `selection_rule` for this choice.
        """
        names = {"selection_rule": rule, "metric": metric}
        changes = {name: value.replace("-", "_") for name, value in names.items() if value}
        with self._working() as state:
            rounds.select(state, answers, head, forget_labels, changes, Reading.of(reading))
        return self

    def label(
        self,
        rows: int = 32,
        round_size: int = 8,
        target: Data | None = None,
        port: int | None = None,
        **reading: object,
    ) -> "LabelPage":
        """Start the page for labelling, which a notebook shows in place. The result has its `url`, and `close`.

        The run is refitted and exported after every `round_size` answers. The page pauses after `rows` labels.
        """
        if not find_spec("gradio"):
            raise UserError('The page needs Gradio. In the checkout, run: pip install -e ".[label]"')
        labelling = self._labelling(rows, round_size, target, Reading.of(reading))
        from hf_divbias.labelling.page import LabelPage

        return LabelPage(labelling, port)

    def predict(
        self,
        rows: Data,
        output_file: str | Path | None = None,
        overwrite: bool = False,
        threshold: float | None = None,
        positive_class: str | None = None,
        **reading: object,
    ) -> DataFrame:
        """Return the rows with the exported model's `prediction`, its `confidence`, and each class's probability.

        With two classes and a `threshold`, the answer is `positive_class` wherever its probability reaches that.
        """
        return self._classifier(reading).predict(rows, _path(output_file), overwrite, threshold, positive_class)

    def evaluate(
        self,
        rows: Data,
        recall: float | None = None,
        precision: float | None = None,
        positive_class: str | None = None,
        **reading: object,
    ) -> SplitScores:
        """Score the exported model and the control on labelled rows.

        With two classes, a wanted `recall` or `precision` of `positive_class` gives a `threshold`.
        """
        return self._classifier(reading).evaluate({"rows": rows}, recall, precision, positive_class)["rows"]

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

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})\n{verdict(self.results, self.path)}"

    def _repr_html_(self) -> str:
        found = verdict(self.results, self.path)
        sentences = "".join(f"<p>{escape(sentence)}</p>" for sentence in found.sentences)
        step = "<pre>run.select(run.ask().assign(label=YOUR_LABELS))</pre>" * bool(found.commands)
        return f"<h3>{escape(found.headline)}</h3>{sentences}{step}<p>Report: {escape(str(self._folder.report))}</p>"

    def _classifier(self, reading: Mapping[str, object]) -> Classifier:
        return Classifier(str(self.path), Reading.of(reading), machine=self._machine)

    def _labelling(
        self, rows: int, round_size: int, target: Data | None = None, reading: Reading | None = None
    ) -> Labelling:
        for name, value in (("rows", rows), ("round_size", round_size)):
            require_range(name, value, 1, MOST_QUESTIONS)
        with self._working() as state:
            source = rounds.read_target(state, target, reading or Reading())

        def next_round(count: int) -> tuple[Results, list[int]]:
            with self._working() as state:
                return rounds.next_round(state, source, count)

        return Labelling(self._folder, source, next_round, rows, round_size)

    @contextmanager
    def _working(self, changes: bool = True) -> Iterator[RunState]:
        """Lock the run and yield its heads and rows. They are loaded again after a failure or another's change."""
        with self._folder.locked() if changes or self._folder.writable else nullcontext():
            if self._state is None or self._stamp != self._folder.results.read_bytes():
                self._state = RunState.load(self._folder, self._machine.use_cpu)
            self._stamp = b""
            yield self._state
            self._stamp = self._folder.results.read_bytes()


def _recipe(path: Path) -> dict[str, object]:
    """Read a recipe. One that a run stored is brought up to date with that run."""
    return read_recipe(open_folder(path.parent).recipe if path == RunFolder(path.parent).recipe else path)


def _path(name: str | Path | None) -> Path | None:
    return None if name is None else Path(name).expanduser()
