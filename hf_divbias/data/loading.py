"""Open a Hub id or a folder as named splits."""

from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict, load_dataset, load_from_disk

from hf_divbias.errors import UserError, first_line


def open_dataset(name: str, config: str | None = None, **arguments: Any) -> DatasetDict:
    """Open whatever `load_dataset` or `load_from_disk` can. A lone saved `Dataset` is the `train` split."""
    saved = any(Path(name, marker).is_file() for marker in ("dataset_dict.json", "state.json"))
    try:
        opened = load_from_disk(name) if saved else load_dataset(name, config, **arguments)
    except Exception as error:  # The library, Arrow and the HTTP client share no narrower base.
        raise UserError(f"Cannot open the data set {name!r}: {first_line(error.__cause__ or error)}") from error
    return DatasetDict(train=opened) if isinstance(opened, Dataset) else opened
