"""What is known of a model that another run exported."""

from pathlib import Path

import numpy as np

from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.migration import open_folder
from hf_divbias.storage.versions import fitted_ids, knows_fitted_ids


def inherited_ids(model: str | None) -> np.ndarray:
    """Return the ids of the labelled rows that a model was fitted on, if it lies in a run that knows them."""
    path = Path(model or "").expanduser().resolve()
    run = RunFolder(path.parent)
    if model and path in run.models() and run.results.is_file() and knows_fitted_ids(run):
        return fitted_ids(open_folder(run.path))
    return np.zeros(0, np.int64)
