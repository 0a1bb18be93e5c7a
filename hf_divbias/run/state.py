"""A trained run in memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from datasets import Dataset

from hf_divbias.auditing.records import Audit
from hf_divbias.data.files import FileReader, FileRows
from hf_divbias.data.layout import Layout
from hf_divbias.data.rows import Preprocessor, Processor, RawRows
from hf_divbias.errors import UserError
from hf_divbias.features.inference import BATCH_SIZE
from hf_divbias.features.store import FeatureStore
from hf_divbias.heads.kind import LabelledRows
from hf_divbias.heads.pool import Pool
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.models.saved import load_trained
from hf_divbias.reporting.views import ShownEnvironment
from hf_divbias.selection.choose import Selecting, Selector
from hf_divbias.selection.rules import BY_NAME, Choice
from hf_divbias.settings.reading import Reading
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.results import Results
from hf_divbias.storage.rows import StoredRows


@dataclass
class RunState:
    """What `train` ends with, and `ask` and `select` start from."""

    folder: RunFolder
    pool: Pool
    processor: Processor
    rows: StoredRows
    results: Results
    own_target: tuple[FileRows, np.ndarray] | None = None  # With its row keys, once `ask` has read it.
    audit: Audit | None = None  # Of the control.
    environments: Sequence[ShownEnvironment] = ()  # If they were inferred.

    @classmethod
    def load(cls, folder: RunFolder, use_cpu: bool = False) -> Self:
        """Open a finished run that has a pool of heads."""
        results = folder.read_results()
        if not results.pooled:
            raise UserError(
                f"{folder.path} is a run of {results.method}, which makes one model and so leaves no choice."
            )
        for part in (folder.heads, folder.rows):
            if not part.is_dir():
                raise UserError(f"{part} is missing, and holds what is needed to choose a head. Train again.")
        model, processor = load_trained(str(folder.heads), use_cpu)
        audit = Audit.model_validate_json(folder.audit.read_bytes()) if folder.audit.is_file() else None
        pool = Pool(model, results.candidates)
        return cls(folder, pool, processor, StoredRows.load(folder.rows), results, audit=audit)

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
        return reading.reader(None, self.layout, self.results.classes)

    @cached_property
    def selector(self) -> Selector:
        """What chooses heads. It keeps the `Adapter` of the target rows between rounds."""
        target = self.rows.splits.get("target")
        groups = target.groups.codes if target and target.groups else None
        return Selector(self.pool, lambda: self.labelled("train"), lambda: target.values if target else None, groups)

    def features_of(self, rows: Dataset, keys: np.ndarray, name: str) -> np.ndarray:
        """Return the rows' features, (rows, features). The backbone runs unless they all stand in the run's target."""
        if (target := self.rows.splits.get("target")) and np.isin(keys, target.keys).all():
            order = target.keys.argsort(kind="stable")
            return target.values[order[np.searchsorted(target.keys, keys, sorter=order)]]
        store = FeatureStore(self.pool.model, BATCH_SIZE, self.folder.stored_settings()["feature_precision"], False)
        return store.features(RawRows(rows, self.preprocessor), name)

    def labelled(self, name: str) -> LabelledRows:
        """Return a labelled split, as heads are fitted on it."""
        rows = self.rows.splits[name]
        assert rows.labels is not None and rows.groups is not None
        return LabelledRows(rows.values, rows.labels, len(self.results.classes), rows.groups.codes)

    def choose(self, selections: Iterable[str], how: Selecting) -> None:
        """Choose a head on each of these splits, and on nothing else."""
        for name in selections:
            choice = self.selector.choose(name, self.labelled(name), how)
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
