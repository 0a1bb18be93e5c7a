"""Where cached work lives, and writing that leaves either the whole result or none of it."""

import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub.constants import HF_HOME
from pydantic import BaseModel
from safetensors import SafetensorError

from hf_divbias.errors import UserError, WriteError, first_line


class Record(BaseModel, extra="allow"):
    """A part of a stored JSON file. Field names are stored keys. Keys that it does not know are kept."""

    def stored(self) -> dict[str, Any]:
        """Return the keys that were set, as JSON values."""
        return self.model_dump(exclude_unset=True)


def cache_folder(kind: str) -> Path:
    """Return the folder for one kind of cached work, under `HF_DIVBIAS_CACHE` or else the Hugging Face home."""
    folder = Path(os.environ.get("HF_DIVBIAS_CACHE") or Path(HF_HOME, "hf_divbias")).expanduser() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cache_key(*parts: object) -> str:
    """Return a file name that stands for `parts`, which are JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def require_shared(path: Path) -> Path:
    """Return a cache entry that process 0 has made, provided that this process can see it."""
    if not path.exists():
        raise UserError(f"This machine cannot see {path}. Set HF_DIVBIAS_CACHE to a folder that all machines share.")
    return path


def lock(path: Path) -> FileLock:
    """Return the lock that lets one process at a time make `path`. It is released if its holder is killed."""
    return FileLock(path.with_name(f".{path.name}.lock"))


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write a file or folder at, which takes the place of `path` once the block succeeds.

    Where several processes may make the same path, hold its `lock` around this.
    """
    draft, old = (path.with_name(f".{path.name}.{state}") for state in ("draft", "old"))
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove(draft)
    try:
        yield draft
        follow_umask(draft)
        if path.is_dir():
            _remove(old)
            path.rename(old)
        draft.replace(path)
        _remove(old)
    except SafetensorError as error:
        raise WriteError(f"{path}: {first_line(error)}") from error
    finally:
        _remove(draft)


def follow_umask(path: Path) -> None:
    """Give a file, or a folder's weights, the mode of any new file. safetensors writes them for their owner alone."""
    for file in path.rglob("*.safetensors") if path.is_dir() else [path]:
        if stat.S_IMODE(file.stat().st_mode) == 0o600:
            os.umask(mask := os.umask(0o077))  # It can be read only by setting it.
            with suppress(PermissionError):  # A file system without modes.
                file.chmod(0o666 & ~mask)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file whole or not at all."""
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
