"""Read a user's file for a model that is trained already."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from datasets import Dataset

from hf_divbias.data.columns import Categories, read_categories
from hf_divbias.data.files import FileReader
from hf_divbias.data.rows import RawRows, row_keys
from hf_divbias.features.store import FeatureStore
from hf_divbias.features.stored import Split
from hf_divbias.run.run import Run

BATCH_SIZE = 32


@dataclass(frozen=True)
class Reading:
    """The flags that say how files are read.

    Attributes:
        columns: Those that the user named, by role.
    """

    columns: Mapping[str, str | None] = field(default_factory=dict)
    encoding: str = "utf-8"
    skip_bad_rows: bool = False

    def reader_for(self, run: Run) -> FileReader:
        """Return a reader that knows the run's columns and classes."""
        return FileReader(self.columns, None, self.encoding, self.skip_bad_rows, run.layout, run.results["classes"])


def labels_and_groups(rows: Dataset, reader: FileReader) -> tuple[np.ndarray, Categories]:
    """Return the class indices of rows that `reader` gave, and their groups: label × group column."""
    assert reader.layout is not None
    columns = reader.layout.columns
    labels = rows.with_format("arrow")[columns["label"]].to_numpy()
    groups = read_categories(rows, columns["group"]) if columns.get("group") in rows.column_names else None
    return labels, Categories(labels, tuple(reader.classes or ())).crossed(groups)


def features_of(run: Run, rows: Dataset, name: str) -> Split:
    """Return the rows' features and keys. The backbone runs unless the run, or the cache, holds just these rows."""
    keys, stored = row_keys(rows, run.layout.inputs), run.stored.splits.get(name)
    if stored is not None and np.array_equal(stored.keys, keys):
        return Split(stored.values, keys)
    store = FeatureStore(run.model, BATCH_SIZE, run.folder.stored_settings().get("feature_precision", "auto"), False)
    return Split(store.features(RawRows(rows, run.preprocessor), name), keys)
