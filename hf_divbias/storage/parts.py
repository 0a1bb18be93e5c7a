"""Files that are stored in parts, each under its hash, so that what several of them share is stored once."""

import hashlib
import json
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from hf_divbias.errors import UserError

_BLOCK = 2**22


@dataclass(frozen=True)
class Part:
    """Some bytes of a file. `tensor` names the weights that they hold, if they hold any."""

    path: Path
    start: int
    end: int
    tensor: str = ""

    def blocks(self) -> Iterator[bytes]:
        """Yield the bytes."""
        with self.path.open("rb") as file:
            file.seek(self.start)
            for first in range(self.start, self.end, _BLOCK):
                yield file.read(min(_BLOCK, self.end - first))

    def digest(self) -> str:
        """Return the name that it is stored under."""
        return _digest(self.blocks())


def split_file(path: Path) -> list[Part]:
    """Return the header and each tensor of a safetensors file. Any other file is one part."""
    size, names = path.stat().st_size, {}
    if path.suffix == ".safetensors":
        with path.open("rb") as file:
            header = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
            header.pop("__metadata__", None)
            names = {file.tell() + entry["data_offsets"][0]: name for name, entry in header.items()}
    return [Part(path, start, end, names.get(start, "")) for start, end in pairwise(sorted({0, *names, size}))]


def stored_parts(folder: Path) -> dict[str, Part]:
    """Return those that `store` has written into a folder, by their digests."""
    return {path.stem: Part(path, 0, path.stat().st_size) for path in folder.glob("*.part")}


def store(folder: Path, parts: Mapping[str, Part]) -> None:
    """Copy parts into a folder, given their digests."""
    for digest, part in parts.items():
        with (folder / f"{digest}.part").open("wb") as file:
            file.writelines(part.blocks())


def join(path: Path, digests: Iterable[str], known: Mapping[str, Part]) -> None:
    """Write the file that consists of these parts, and check each."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for digest in digests:
            if digest not in known or known[digest].digest() != digest:
                raise UserError(
                    f"A part of this version's {path.name} is missing or damaged. Put the run's folders versions/ and "
                    "heads/ back from a backup."
                )
            file.writelines(known[digest].blocks())


def _digest(blocks: Iterable[bytes]) -> str:
    hashed = hashlib.sha256()
    for block in blocks:
        hashed.update(block)
    return hashed.hexdigest()[:32]
