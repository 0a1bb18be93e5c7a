"""Open a Hub id or a folder as `datasets` does."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict, load_dataset, load_from_disk

from hf_divbias.errors import UserError, first_line


def open_dataset(name: str, config: str | None = None, **arguments: Any) -> DatasetDict:
    """Open whatever `load_dataset` or `load_from_disk` can. A lone saved `Dataset` is the `train` split."""
    with opening(name):
        opened = load_from_disk(name) if is_saved(name) else load_dataset(name, config, **arguments)
    return DatasetDict(train=opened) if isinstance(opened, Dataset) else opened


def is_saved(name: str) -> bool:
    """Say whether `save_to_disk` wrote this folder."""
    return any(Path(name, marker).is_file() for marker in ("dataset_dict.json", "state.json"))


@contextmanager
def opening(name: str) -> Iterator[None]:
    """Report whatever goes wrong within as a failure to open this data set."""
    try:
        yield
    except Exception as error:  # The library, Arrow and the HTTP client share no narrower base.
        raise UserError(f"Cannot open the data set {name!r}: {first_line(error.__cause__ or error)}") from error
