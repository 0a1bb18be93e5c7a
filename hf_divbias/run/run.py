"""`Run`, the object that users hold."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from html import escape
from os import PathLike
from pathlib import Path
from typing import Self

from pandas import DataFrame

from hf_divbias.coercion import coerce, require_range
from hf_divbias.data.files import Data
from hf_divbias.data.selection_files import several
from hf_divbias.errors import UserError
from hf_divbias.hub.upload import Destination
from hf_divbias.labelling.answers import target_entry
from hf_divbias.labelling.classes import classes_in_use
from hf_divbias.labelling.cues import CueQuestions
from hf_divbias.labelling.export import label_table
from hf_divbias.labelling.page import LabelPage
from hf_divbias.labelling.questions import check_output, question_sheet
from hf_divbias.labelling.session import Labelling
from hf_divbias.metrics.scores import SplitScores
from hf_divbias.prediction.classifier import Classifier
from hf_divbias.prediction.comparison import compare
from hf_divbias.prediction.evaluation import evaluate
from hf_divbias.prediction.table import Rule, predictions
from hf_divbias.progress import Progress, library_bars
from hf_divbias.reporting.verdict import verdict
from hf_divbias.run import pointing, rounds
from hf_divbias.run.history import history, restore
from hf_divbias.run.state import RunState
from hf_divbias.run.targets import make_current, read_target
from hf_divbias.run.training import train_run
from hf_divbias.settings.declarations import Machine, Reading
from hf_divbias.settings.resolve import FILE_SPLITS, merge, read_recipe
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.ledger import Event
from hf_divbias.storage.migration import open_folder
from hf_divbias.storage.push import push
from hf_divbias.storage.results import Results
from hf_divbias.threads import use_threads

logger = logging.getLogger(__name__)

MOST_QUESTIONS = 1000


class Run:
    """A trained model with its folder, which learns from further labels. Make one with `train` or `open`.

    Wherever a method takes rows, they may be a DataFrame, a `datasets.Dataset` or a path. Its further keywords,
    `reading`, are the flags for reading rows, such as `encoding`. A mistake that you can mend raises a `ValueError`.

    Example:
        Tell dark pictures from bright ones, on raw pixels:

        >>> import pandas as pd
        >>> from PIL import Image
        >>> def pictures(shades):
        ...     images = [Image.new("L", (4, 4), shade) for shade in shades]
        ...     return pd.DataFrame({"image": images, "label": ["day" if shade > 127 else "night" for shade in shades]})
        >>> old, new = pictures([*range(0, 60, 2), *range(196, 256, 2)]), pictures([*range(61, 81), *range(175, 195)])
        >>> small = {"model_name_or_path": "none", "num_heads": 2, "max_steps": 50, "disable_tqdm": True}
        >>> run = Run.train(train=old, target=new.drop(columns="label"), output_dir="run", **small)
        >>> questions = run.ask(rows=8)
        >>> run.select(questions.assign(label=new.label[questions.index])).results.choice.rows
        8
        >>> list(Run.open("run").predict(pictures([30, 220])).prediction)
        ['night', 'day']
        >>> run.evaluate(pictures([1, 255])).accuracy
        1.0
    """

    def __init__(self, folder: RunFolder, machine: Machine | None = None) -> None:
        self._folder, self.path, self._machine, self._stamp = folder, folder.path, machine or Machine(), b""
        self._state: RunState | None = None

    @classmethod
    def train(cls, recipe: str | Path | None = None, **settings: object) -> Self:
        """Fit a model, adapt it to any target and selection rows, score it, and export it to `output_dir/model`.

        Args:
            recipe: A YAML file of settings, which the keywords override.
            settings: The rows as `train`, `validation`, `target`, `selection` and `test`, or all of them as
                `dataset`; `output_dir`; and any other flag of `hf-divbias train`. `selection` may be a list.
        """
        rows = {split: data for split in FILE_SPLITS if (data := settings.pop(split, None)) is not None}
        if isinstance(splits := settings.get("dataset"), Mapping):
            rows, settings["dataset"] = {**splits, **rows}, None
        settings |= {f"{split}_file": rows.pop(split) for split in list(rows) if isinstance(rows[split], str | Path)}
        if all(isinstance(one, str | Path) for one in several(rows.get("selection"))):
            settings["selection_file"] = rows.pop("selection")
        folder = train_run(merge(_recipe(Path(recipe)) if recipe else {}, settings), rows)
        return cls(folder, Machine(use_cpu=folder.stored_settings()["use_cpu"]))

    @classmethod
    def open(cls, path: str | Path, use_cpu: bool = False, num_threads: int | None = None) -> Self:
        """Open a finished run, of this or any earlier release.

        Args:
            path: Its `output_dir`.
            use_cpu: Whether to leave any GPU alone.
            num_threads: The most CPU threads to use. Default: all cores.
        """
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
        """Return the target rows that are most worth labelling, given all labels so far.

        Args:
            rows: How many to ask for.
            target: Unlabelled rows to pick from, which become the current target. Default: the current one.
            output_file: A table to write them to as well.
            overwrite: Whether to replace that file. It is refused if it may hold answers that the run lacks.
            reading: The flags for reading `target`.

        Returns:
            The rows, the most useful first, with an empty column `label`. Their index is their position in the target.
        """
        require_range("rows", rows, 1, MOST_QUESTIONS)
        output, how, folder = _path(output_file), Reading.of(reading), self._folder
        with self._working(changes=False) as state:
            if output:
                check_output(output, state.layout.modality, overwrite)
            if output and output.exists():
                rounds.answer_reader(state, Reading(encoding=how.encoding)).refuse_to_overwrite(output)
            source = read_target(state, target, how)
            rounds.unanswered(state, source)  # Rows with nothing to ask leave the run as it is.
            make_current(state, source)
            if len(indices := rounds.query(state, source, rows)) < rows:
                name = source.index.name
                logger.warning(f"{name} has only {len(indices)} different rows without an answer, so all are asked.")
            if not state.is_fitted_to(folder.ledger.read()):
                logger.warning("The model does not have the latest answers yet. select takes them in.")
        if folder.writable:
            common = {"event": Event.QUESTION, "source": str(output or "<questions>")}
            folder.append([target_entry(folder, source, at, number=n, **common) for n, at in enumerate(indices, 1)])
        return question_sheet(source, indices, self._classes(), output, folder.images)

    def select(
        self,
        *answers: Data,
        head: str | None = None,
        forget_labels: bool = False,
        metric: str | None = None,
        rule: str | None = None,
        fine_tune: bool = True,
        new_classes: Sequence[str] | str = (),
        target: Data | None = None,
        version: int | None = None,
        **reading: object,
    ) -> Self:
        """Add labels to the earlier ones, fit the model to all of them, export it, and renew the report.

        Args:
            answers: Labelled rows, such as filled questions. A new label for a row replaces the stored one.
            head: The id of a head to export instead, such as `control`.
            forget_labels: Whether to drop all earlier labels first.
            metric: What to adapt for from now on: `balanced_accuracy`, `accuracy`, `macro_f1` or `worst_group`.
            rule: Overrides the run's `selection_rule`, this once.
            fine_tune: Whether your own classifier is fine-tuned where that clearly beats a new last layer.
            new_classes: Classes to add, which the labels may then have. The others keep their ids.
            target: The unlabelled rows that the labels are about, if `ask` has not been given them.
            version: The number of an earlier model to bring back instead, from `history`. The labels are kept.
            reading: The flags for reading `answers`.
        """
        added, how = [new_classes] if isinstance(new_classes, str) else list(new_classes or ()), Reading.of(reading)
        if version is not None:
            if answers or head or forget_labels or metric or rule or added or target is not None:
                raise UserError("A version comes back just as it was. Give --version alone.")
            with self._working() as state:
                restore(state, coerce("version", version, int))
            self._state = None
            return self
        names = {"selection_rule": rule, "metric": metric}
        changes = {name: value.replace("-", "_") for name, value in names.items() if value}
        with self._working() as state:
            rows = None if target is None else read_target(state, target, how)
            fine_tune = coerce("fine_tune", fine_tune, bool)
            rounds.select(state, answers, head, forget_labels, changes, how, fine_tune, None, added, rows)
        return self

    def history(self) -> DataFrame:
        """Return a row for each `version` of the model, with its target, its labels and its estimate.

        `labels` counts all that it was fitted on, and `target_labels` those of its own target. The `estimate` of the
        `metric`, with a 90% interval from `low` to `high`, and the `gain` over the control are about that target.
        """
        return history(self._folder)

    def label(
        self,
        rows: int = 32,
        round_size: int = 8,
        target: Data | None = None,
        port: int | None = None,
        fine_tune: bool = True,
        **reading: object,
    ) -> LabelPage:
        """Start the page for labelling, which a notebook shows in place. The result has its `url`, and `close`.

        Args:
            rows: The page pauses after each so many labels.
            round_size: The model is refitted and exported, in the background, after each so many labels.
            target: Unlabelled rows to pick from, which become the current target. Default: the current one.
            port: Default: the first free one from 7860.
            fine_tune: Whether Finish fine-tunes your own classifier where that clearly beats a new last layer.
            reading: The flags for reading `target`.
        """
        for name, value in (("rows", rows), ("round_size", round_size)):
            require_range(name, coerce(name, value, int), 1, MOST_QUESTIONS)
        how, fine_tune = Reading.of(reading), coerce("fine_tune", fine_tune, bool)
        return LabelPage(lambda: self._labelling(int(rows), int(round_size), target, how, fine_tune), port)

    def labels(self, output_file: str | Path | None = None, overwrite: bool = False) -> DataFrame:
        """Return the labels that count, oldest first, with their inputs, any group, target, source and time.

        Args:
            output_file: A table to write them to as well. `train` and `select` read it, as they do the result.
            overwrite: Whether to replace that file.
        """
        return label_table(self._folder, _path(output_file), overwrite)

    def predict(
        self,
        rows: Data,
        output_file: str | Path | None = None,
        overwrite: bool = False,
        threshold: float | None = None,
        positive_class: str | None = None,
        abstain_below: float | None = None,
        **reading: object,
    ) -> DataFrame:
        """Return the rows with the exported model's `prediction`, its `confidence`, and each class's probability.

        Args:
            rows: They need no labels.
            output_file: A table to write the result to as well.
            overwrite: Whether to replace that file.
            threshold: With two classes, the probability from which `positive_class` is predicted.
            positive_class: The class that the threshold is for.
            abstain_below: Rows with a lower confidence get no `prediction`, and are marked as `abstained`.
            reading: The flags for reading `rows`.
        """
        classifier = self._classifier(reading)
        rule = Rule.of(classifier, threshold, positive_class, abstain_below)
        return predictions(classifier, rows, _path(output_file), overwrite, rule)

    def evaluate(
        self,
        rows: Data,
        recall: float | None = None,
        precision: float | None = None,
        positive_class: str | None = None,
        against: str | int | PathLike | None = None,
        changed_rows: str | Path | None = None,
        overwrite: bool = False,
        **reading: object,
    ) -> SplitScores:
        """Score the exported model, and the control or an older model beside it.

        Args:
            rows: Labelled rows, at best a random sample from where the model will be used.
            recall: With two classes, find the `threshold` at which `positive_class` has this recall.
            precision: The same for its precision.
            positive_class: The class that the threshold is for.
            against: A run, a model's folder, a Hub id, or the number of a version of this run. The result's `against`
                holds the difference, and whether this model is `worse`. Rows that either was fitted on are left out.
            changed_rows: A table to write the rows to that the two models answer differently.
            overwrite: Whether to replace that file.
            reading: The flags for reading `rows`.
        """
        if against is None:
            if changed_rows:
                raise UserError("changed_rows needs a model to compare with. Name it as `against`.")
            return evaluate(self._classifier(reading), {"rows": rows}, recall, precision, positive_class)["rows"]
        if (recall, precision) != (None, None):
            raise UserError("A threshold cannot be found along with `against`. Call evaluate again for it.")
        return compare(self._classifier(reading), against, {"rows": rows}, _path(changed_rows), overwrite)["rows"]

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
        """Upload the exported model with its card, and return the commit's URL.

        Args:
            repo_id: The repository, as `namespace/name`.
            private: Whether it must be private. A public one that exists already is then refused.
            revision: The branch, which is made if it is missing.
            token: Default: `HF_TOKEN`, or your login.
            split: For X, upload the model that the split `selection_X` chose.
            include_heads: Whether to upload all candidate heads too, under `heads/`.
        """
        return push(self._folder, Destination(repo_id, private, revision, token), split, include_heads)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})\n{verdict(self.results, self.path)}"

    def _repr_html_(self) -> str:
        return f"{verdict(self.results, self.path).html()}<p>Report: {escape(str(self._folder.report))}</p>"

    def _classes(self) -> list[str]:
        """Return those that a label may have: the model's, and added ones that it lacks."""
        return classes_in_use(self.results.classes, self._folder.ledger.read())

    def _classifier(self, reading: Mapping[str, object]) -> Classifier:
        return Classifier(str(self.path), Reading.of(reading), machine=self._machine)

    def _labelling(
        self,
        rows: int,
        round_size: int,
        target: Data | None = None,
        reading: Reading | None = None,
        fine_tune: bool = True,
    ) -> Labelling:
        with self._working() as state:
            make_current(state, source := read_target(state, target, reading or Reading()))
            cues = pointing.open_cues(state)

        def answer_cues(matters: Mapping[int, bool]) -> None:
            with self._working() as state, library_bars(hidden=True):
                pointing.answer_cues(state, matters)

        def next_round(count: int) -> tuple[Results, list[int]]:
            with self._working() as state, library_bars(hidden=True):  # They would land under any cell of a notebook.
                results, indices = rounds.next_round(state, source, count)
                return results.model_copy(deep=True), indices  # The next round changes the state's own.

        def finish(progress: Progress) -> Results:
            with self._working() as state:
                return rounds.finish(state, fine_tune, progress).model_copy(deep=True)

        return Labelling(self._folder, source, next_round, finish, rows, round_size, CueQuestions(cues, answer_cues))

    @contextmanager
    def _working(self, changes: bool = True) -> Iterator[RunState]:
        """Lock the run and yield its heads and rows. They are loaded again after a failure or another's change."""
        lock = self._folder.locked() if changes or self._folder.writable else nullcontext()
        with lock, use_threads(parallel=False, limit=self._machine.num_threads), library_bars():
            if self._state is None or self._stamp != self._folder.results.read_bytes():
                self._state = RunState.load(self._folder, self._machine.use_cpu)
            self._stamp = b""
            yield self._state
            self._stamp = b"" if self._state.unstored_target else self._folder.results.read_bytes()


def _recipe(path: Path) -> dict[str, object]:
    """Read a recipe. One that a run stored is brought up to date with that run."""
    return read_recipe(open_folder(path.parent).recipe if path == RunFolder(path.parent).recipe else path)


def _path(name: str | Path | None) -> Path | None:
    return None if name is None else Path(name).expanduser()
