"""A trained run in memory."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
from datasets import Dataset

from hf_divbias.data.files import FileReader
from hf_divbias.data.layout import Layout
from hf_divbias.data.rows import Preprocessor, RawRows, row_keys
from hf_divbias.errors import UserError
from hf_divbias.features.store import FeatureStore
from hf_divbias.features.stored import Split, StoredRows
from hf_divbias.heads.kind import LabelledRows
from hf_divbias.heads.pool import Pool
from hf_divbias.models.saved import load_trained
from hf_divbias.reporting.results import Results
from hf_divbias.run.folder import RunFolder
from hf_divbias.run.reading import Reading
from hf_divbias.selection.choose import Selecting, choose
from hf_divbias.selection.rules import Choice

BATCH_SIZE = 32


@dataclass
class RunState:
    """What `train` ends with, and `ask` and `select` start from."""

    folder: RunFolder
    pool: Pool
    processor: Any
    rows: StoredRows
    results: Results

    @classmethod
    def load(cls, folder: RunFolder) -> Self:
        """Open a finished run that has a pool of heads."""
        results = folder.read_results()
        if not results.pooled:
            raise UserError(
                f"{folder.path} is a run of {results.method}, which makes one model and so leaves no choice."
            )
        for part in (folder.heads, folder.rows):
            if not part.is_dir():
                raise UserError(f"{part} is missing, and holds what is needed to choose a head. Train again.")
        model, processor = load_trained(str(folder.heads))
        return cls(folder, Pool(model, results.candidates), processor, StoredRows.load(folder.rows), results)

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

    def features_of(self, rows: Dataset, name: str) -> Split:
        """Return the rows' features and keys. The backbone runs unless the run, or the cache, holds just these rows."""
        keys, stored = row_keys(rows, self.layout.inputs), self.rows.splits.get(name)
        if stored is not None and np.array_equal(stored.keys, keys):
            return Split(stored.values, keys)
        store = FeatureStore(self.pool.model, BATCH_SIZE, self.folder.stored_settings()["feature_precision"], False)
        return Split(store.features(RawRows(rows, self.preprocessor), name), keys)

    def labelled(self, name: str) -> LabelledRows:
        """Return a labelled split, as heads are fitted on it."""
        rows = self.rows.splits[name]
        assert rows.labels is not None and rows.groups is not None
        return LabelledRows(rows.values, rows.labels, len(self.results.classes), rows.groups.codes)

    def choose(self, selections: Iterable[str], how: Selecting) -> None:
        """Choose a head on each of these splits, and on nothing else."""
        train = cache(lambda: self.labelled("train"))
        for name in selections:
            choice = choose(self.pool, name, self.labelled(name), train, how)
            self.adopt(name, replace(choice, disputed=self.rows.splits[name].facts.get("disputed", False)))

    def adopt(self, selection: str, choice: Choice) -> None:
        """Record a choice, and the heads that it added."""
        self.results.selections[selection], self.results.choices[selection] = choice.head, choice
        self.results.candidates = self.pool.provenance
