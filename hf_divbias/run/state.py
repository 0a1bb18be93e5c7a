"""A trained run in memory."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from hf_divbias.auditing.records import Audit
from hf_divbias.data.columns import Categories
from hf_divbias.data.files import FileReader, FileRows
from hf_divbias.data.images import Stored
from hf_divbias.data.layout import Layout
from hf_divbias.data.rows import Preprocessor, Processor, RawRows, as_dataset
from hf_divbias.errors import UserError
from hf_divbias.features.inference import BATCH_SIZE
from hf_divbias.features.store import FeatureStore
from hf_divbias.heads.kind import LabelledRows
from hf_divbias.heads.pool import Pool
from hf_divbias.heads.trained import Plain
from hf_divbias.labelling.answers import inputs_of
from hf_divbias.labelling.classes import classes_in_use
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.models.saved import load_trained
from hf_divbias.reporting.views import ShownEnvironment
from hf_divbias.selection.choose import Selecting, Selector
from hf_divbias.selection.rules import BY_NAME, Choice
from hf_divbias.settings.declarations import Reading
from hf_divbias.settings.loading import read_target_again, reader_for
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.ledger import Answers
from hf_divbias.storage.results import Results
from hf_divbias.storage.rows import Split, StoredRows
from hf_divbias.storage.target import Target, used_rows
from hf_divbias.storage.targets import target_numbers

logger = logging.getLogger(__name__)


@dataclass
class RunState:
    """What `train` ends with, and `ask` and `select` start from."""

    folder: RunFolder
    pool: Pool
    processor: Processor
    rows: StoredRows
    results: Results
    target: Target | None = None  # The run's own, once it has been opened.
    audit: Audit | None = None  # Of the control.
    environments: Sequence[ShownEnvironment] = ()  # If they were inferred.
    unstored_target: bool = False  # Whether a read-only run has taken a new target.

    @classmethod
    def load(cls, folder: RunFolder, use_cpu: bool = False) -> Self:
        """Open a finished run that has a pool of heads."""
        results = folder.read_results()
        cls.require_pool(folder, results)
        for part in (folder.heads, folder.rows):
            if not part.is_dir():
                raise UserError(f"{part} is missing, and holds what is needed to choose a head. Train again.")
        pool, processor = cls.load_pool(folder, results, use_cpu)
        audit = Audit.model_validate_json(folder.audit.read_bytes()) if folder.audit.is_file() else None
        return cls(folder, pool, processor, StoredRows.load(folder.rows), results, audit=audit)

    @staticmethod
    def require_pool(folder: RunFolder, results: Results) -> None:
        """Refuse a run that has no heads to choose from."""
        if not results.pooled:
            raise UserError(
                f"{folder.path} is a run of {results.method}, which makes one model and so leaves no choice."
            )

    @staticmethod
    def load_pool(folder: RunFolder, results: Results, use_cpu: bool) -> tuple[Pool, Processor]:
        """Open the folder's heads."""
        model, processor = load_trained(str(folder.heads), use_cpu)
        return Pool(model, results.candidates), processor

    @property
    def layout(self) -> Layout:
        """The names of the training data's columns."""
        return Layout(self.results.data.columns)

    @property
    def preprocessor(self) -> Preprocessor:
        """What turns rows with those columns into the model's inputs."""
        return Preprocessor(self.processor, self.layout.inputs, self.layout.modality)

    def reader(self, reading: Reading) -> FileReader:
        """Return a reader that knows the run's columns and classes."""
        return reader_for(reading, None, self.layout, self.results.classes)

    @cached_property
    def selector(self) -> Selector:
        """What chooses heads. It keeps the `Adapter` of the target rows between rounds."""
        target = self.rows.splits.get("target")
        groups = target.groups.codes if target and target.groups else None
        return Selector(
            self.pool,
            lambda: replace(self.labelled("train"), classes=len(self.results.trained_classes)),
            lambda: target.values if target else None,
            groups,
            lambda: self.labelled("validation") if "validation" in self.rows.splits else None,
            later_target=self.results.has_later_target,
            stand_ins=bool(self.results.start),
        )

    @cached_property
    def teacher(self) -> "RunState | None":
        """If the control is the user's own classifier, the same run on a pretrained backbone.

        There is none once a cue is ignored, since fine-tuning would bring that back.
        """
        if not (stored := RunFolder(self.folder.teacher)).heads.is_dir() or self.pool.base != CONTROL:
            return None
        model, processor = load_trained(str(stored.heads), self.pool.model.device.type == "cpu")
        pool = Pool(model, {CONTROL: Plain.provenance()})
        return RunState(self.folder, pool, processor, StoredRows.load(stored.rows), self.results)

    def take_target(self, target: Target) -> None:
        """Make these rows the split `target`."""
        indices = used_rows(target.ids)
        groups = _groups([target.index.groups[index] for index in indices])
        self.rows.splits["target"] = Split(self.target_features(target, indices), target.ids[indices], None, groups)
        self.target = target
        vars(self).pop("selector", None)

    def own_target(self) -> Target:
        """Return the run's target. One that came with a data set is read when first needed, and then kept."""
        if "target" not in self.rows.splits:
            raise UserError(
                "The run had no target rows. Give rows from where the model will be used with --target_file."
            )
        self.target = self.target or Target.load(self.folder.target)
        if self.target is None:
            kept = self.folder.target if self.folder.target.exists() else None
            read = read_target_again(self.folder.stored_settings(), self.layout, self.results.classes, kept)
            self.target = self.target_of(read)
            if self.folder.writable:
                self.target.save(self.folder.target)
        return self.target

    def target_of(self, read: FileRows) -> Target:
        """Give ids to rows that `reader` gave."""
        return Target.of(read, self.layout, self.results.classes, self.rows.ignore_case)

    def target_features(self, target: Target, indices: np.ndarray) -> np.ndarray:
        """Return the features of some rows of a target, (rows, features)."""
        return self.features(target.ids[indices], lambda missing: target.inputs(indices[missing]), "target")

    def features(
        self, ids: np.ndarray, inputs: Callable[[np.ndarray], list[list[str | Stored]]], name: str
    ) -> np.ndarray:
        """Return the features of the rows with these ids, (rows, features).

        The backbone runs only on rows whose features the run lacks. `inputs` is given their positions among `ids`.
        """
        values, missing = np.empty((len(ids), self.pool.model.config.num_features), np.float32), np.arange(len(ids))
        for known in self._with_features():
            order, found = known.keys.argsort(kind="stable"), np.isin(ids[missing], known.keys)
            values[missing[found]] = known.values[order[np.searchsorted(known.keys, ids[missing[found]], sorter=order)]]
            missing = missing[~found]
        if len(missing):
            rows = RawRows(as_dataset(inputs(missing), self.layout.inputs), self.preprocessor)
            values[missing] = FeatureStore(self.pool.model, BATCH_SIZE, self.rows.precision, False).features(rows, name)
        return values

    def _with_features(self) -> list[Split]:
        return [self.rows.splits[name] for name in ("target", "selection") if name in self.rows.splits]

    def classes_for(self, answers: Answers) -> list[str]:
        """Return the training rows' classes, and then the new ones that have a label, those of the model first."""
        results, used = self.results, {entry.label for entry in answers.labels.values()}
        kept = [name for name in results.new_classes if name in used]
        return classes_in_use([*results.trained_classes, *kept], answers)

    def take_classes(self, answers: Answers) -> None:
        """Give the heads the classes that the labels have."""
        results, trained = self.results, self.results.trained_classes
        if (classes := self.classes_for(answers)) == results.classes:
            return
        if gone := [name for name in results.classes if name not in classes]:
            logger.warning(f"The model loses the added classes that have no label left: {', '.join(gone)}.")
        results.classes, results.new_classes = classes, classes[len(trained) :]
        for counts in (*results.data.class_counts.values(), *results.data.environment_counts.values()):
            counts[len(trained) :] = [0] * len(results.new_classes)
        self.pool.set_classes(trained, results.new_classes)

    def ages(self, ids: np.ndarray, answers: Answers) -> np.ndarray:
        """Count for each of these labelled rows the targets that came after its own, (rows,).

        A row that the user's own model was fitted on is no fair test of it, and so never counts as a current one. Nor
        does a row that another run picked from other rows than these.
        """
        ages = np.isin(ids, self.rows.inherited_keys).astype(int)
        labels, own = answers.labels, self.rows.splits.get("target")
        picked = np.array([bool(labels[row].asked and labels[row].inputs) for row in ids.tolist()], dtype=bool)
        if own and not self.results.has_later_target and (picked & ~np.isin(ids, own.keys)).any():
            ages |= picked & ~np.isin(ids, self.own_target().ids)
        if self.results.has_later_target:
            current = self.own_target().ids
            numbers = target_numbers(self.folder, answers, current[:0] if self.unstored_target else current)
            since = np.array([answers.target_number - numbers[row] for row in ids.tolist()], dtype=int)
            ages = np.maximum(ages, (since + self.unstored_target) * ~np.isin(ids, current))
        return ages

    def with_ages(self, split: Split, answers: Answers) -> LabelledRows:
        """Return what `labelled_split` gave, as an adapter takes it."""
        assert split.labels is not None and split.groups is not None
        classes, ages = len(self.classes_for(answers)), self.ages(split.keys, answers)
        return LabelledRows(split.values, split.labels, classes, split.groups.codes, ages)

    def labelled_split(self, answers: Answers, classes: Sequence[str] = ()) -> Split:
        """Return the rows that have a label, with their features."""
        stored = {row for known in self._with_features() for row in known.keys.tolist()}
        entries = [entry for row, entry in answers.labels.items() if entry.inputs or row in stored]
        if lost := len(answers.labels) - len(entries):
            logger.warning(
                f"{lost:,} labels are left out: the run has neither the inputs nor the features of their rows."
            )
        ids, classes = (
            np.array([entry.row for entry in entries], dtype=np.int64),
            tuple(classes or self.classes_for(answers)),
        )
        labels = np.array([classes.index(str(entry.label)) for entry in entries], dtype=np.int64)

        def inputs(positions: np.ndarray) -> list[list[str | Stored]]:
            return [inputs_of(self.folder, entries[index].inputs or (), self.layout.modality) for index in positions]

        facts = {"disputed": True} if any(entry.asked for entry in entries) else {}
        crossed = Categories(labels, classes).crossed(_groups([entry.group for entry in entries]))
        return Split(self.features(ids, inputs, "selection"), ids, labels, crossed, None, facts)

    def take_labels(self, answers: Answers, left_out: int = 0, classes: Sequence[str] = ()) -> None:
        """Make the ledger's labels the split `selection`, and list the rows that it rejected.

        The heads get the labels' classes, unless `classes` names those that they have.
        """
        if not classes:
            self.take_classes(answers)
        split, survey = self.labelled_split(answers, classes), self.results.data
        split.facts.update({"left_out": left_out} if left_out else {})
        self.rows.splits["selection"] = split
        if not len(split.keys):
            del self.rows.splits["selection"]
        survey.bad_rows = [line for line in survey.bad_rows if line not in answers.reasons] + answers.rejected

    def is_fitted_to(self, answers: Answers) -> bool:
        """Say whether the split `selection` holds just the ledger's labels."""
        split, classes = self.rows.splits.get("selection"), self.results.classes
        fitted = zip(split.keys.tolist(), self.labelled("selection").labels, strict=True) if split else ()
        return {row: classes[label] for row, label in fitted} == {row: e.label for row, e in answers.labels.items()}

    def labelled(self, name: str) -> LabelledRows:
        """Return a labelled split, as heads are fitted on it."""
        rows = self.rows.splits[name]
        assert rows.labels is not None and rows.groups is not None
        return LabelledRows(rows.values, rows.labels, len(self.results.classes), rows.groups.codes)

    def choose(self, selections: Iterable[str], how: Selecting, answers: Answers | None = None) -> None:
        """Choose a head on each of these splits, and on nothing else. Default `answers`: the ledger's."""
        for name in selections:
            rows = self.labelled(name)
            if name == "selection":
                rows = self.with_ages(self.rows.splits[name], answers or self.folder.ledger.read())
            choice = self.selector.choose(name, rows, how)
            self.adopt(name, replace(choice, disputed=self.rows.splits[name].facts.get("disputed", False)))

    def choose_unaided(self, how: Selecting) -> None:
        """With no label, take a head that the user asked for, or adapt to the target rows where that is safe."""
        if self.pool.base != CONTROL:
            self.adopt("selection", Choice(self.pool.base, BY_NAME))
        elif "target" in self.rows.splits and how.adapts(self.pool) and not self.results.has_own_control:
            train = self.selector.train
            none = LabelledRows(train.features[:0], train.labels[:0], train.classes)
            if (choice := self.selector.choose("selection", none, how)).head != CONTROL:
                self.adopt("selection", choice)

    def adopt(self, selection: str, choice: Choice) -> None:
        """Record a choice, and the heads that it added."""
        self.results.selections[selection], self.results.choices[selection] = choice.head, choice
        self.results.candidates = self.pool.provenance


def _groups(values: Sequence[str | None]) -> Categories | None:
    names = tuple(sorted({value for value in values if value}))
    codes = np.array([names.index(value) if value else -1 for value in values], dtype=np.int64)
    return Categories(codes, names) if names else None
