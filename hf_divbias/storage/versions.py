"""Every model that a run has exported."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from hf_divbias.errors import UserError
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.rows import Split, StoredRows


@contextmanager
def version_model(folder: RunFolder, number: int) -> Iterator[Path]:
    """Yield a temporary folder with the exported model of this version."""
    if number != 1:
        raise UserError(f"{folder.path} has no version {number}.")
    yield folder.model()


def fitted_ids(folder: RunFolder, number: int | None = None) -> np.ndarray:
    """Return the ids of the labelled rows that a version was fitted on. Default: the one in `model/`."""
    rows = StoredRows.load(folder.rows)
    return np.concatenate([rows.training_keys, *(s.keys for n, s in rows.splits.items() if n.startswith("selection"))])


def adapted_to(folder: RunFolder) -> tuple[str, Split] | None:
    """Return the name of the target that `model/` was last adapted to, and its rows' features under `heads/`."""
    split = StoredRows.load(folder.rows).splits.get("target")
    return split and ("the run's target", split)
