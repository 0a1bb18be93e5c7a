"""What a run keeps of its data, so that heads can be chosen, scored and explained again without it."""

import base64
import json
import os
from collections.abc import Collection
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from hf_divbias.data.columns import Categories

INDEX, _ARRAYS = "index.json", "arrays.safetensors"
_SETTINGS = ("precision", "ignore_case")
_CATEGORIES, _EXAMPLE_KEYS = ("groups", "environments"), ("split", "places", "inputs")


@dataclass(frozen=True)
class Split:
    """The rows of one split.

    Attributes:
        values: Features, or a single model's logits, (rows, width).
        keys: Each row's id, which is the same for the same inputs.
        facts: Further entries for this split in results.json.
        control: Beside a single model's values, the logits of its plain control, (rows, classes).
    """

    values: np.ndarray
    keys: np.ndarray
    labels: np.ndarray | None = None
    groups: Categories | None = None
    environments: Categories | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    control: np.ndarray | None = None

    def take(self, indices: np.ndarray) -> "Split":
        """Return some of the rows, in memory."""
        groups, environments = (c and replace(c, codes=c.codes[indices]) for c in (self.groups, self.environments))
        labels = None if self.labels is None else self.labels[indices]
        control = None if self.control is None else self.control[indices]
        return Split(self.values[indices], self.keys[indices], labels, groups, environments, self.facts, control)


@dataclass(frozen=True)
class Examples:
    """A few rows to show, from the split that is most like the data in use.

    Attributes:
        inputs: For each, its one or two texts, or the bytes of one small image file.
    """

    split: str
    indices: list[int]
    inputs: list[list[Any]]

    def cells(self) -> list[list[Any]]:
        """Return the inputs as a data set stores them."""
        return [[one if isinstance(one, str) else {"bytes": one, "path": None} for one in row] for row in self.inputs]


@dataclass(frozen=True)
class WordProbes:
    """Training texts with and without one word.

    Attributes:
        words: For each pair of texts, the word.
        values: (pairs, 2, width): first with the word, then without it.
    """

    words: list[str]
    values: np.ndarray


@dataclass
class StoredRows:
    """The content of a run's `rows/`. The split `selection` holds the ledger's labels as they were last fitted.

    Attributes:
        training_keys: The ids of all training rows, also where the split holds a sample.
        precision: The type that the backbone computed the features in. Later rows get the same.
        ignore_case: Whether texts that differ only in capitals share an id.
        inherited_keys: If the run started from another run's model, the ids of the rows that this was fitted on.
    """

    splits: dict[str, Split]
    examples: Examples
    probes: WordProbes
    training_keys: np.ndarray
    precision: str = "float32"
    ignore_case: bool = False
    inherited_keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def save(self, folder: Path, changed: Collection[str]) -> None:
        """Write the index, and the features of the splits that have `changed`, into a new folder.

        Features that lie in a file already are linked to, and take no more space.
        """
        arrays, splits = {"probes": self.probes.values, "training_keys": self.training_keys}, {}
        arrays["inherited_keys"] = self.inherited_keys
        folder.mkdir()
        for name, split in self.splits.items():
            if name in changed:
                _link_or_write(split.values, folder / f"{name}.f32")
            found = {kind: getattr(split, kind) for kind in _CATEGORIES if getattr(split, kind) is not None}
            own = {"keys": split.keys, "labels": split.labels} | {kind: c.codes for kind, c in found.items()}
            arrays |= {f"{name}/{kind}": values for kind, values in own.items() if values is not None}
            splits[name] = {"shape": split.values.shape, "facts": split.facts} | {k: c.names for k, c in found.items()}
        (folder / _ARRAYS).write_bytes(save({name: np.ascontiguousarray(values) for name, values in arrays.items()}))
        examples = dict(zip(_EXAMPLE_KEYS, astuple(self.examples), strict=True))
        index = {"splits": splits, "examples": examples, "words": self.probes.words}
        index |= {name: getattr(self, name) for name in _SETTINGS}
        text = json.dumps(index, default=lambda content: {"base64": base64.b64encode(content).decode()})
        (folder / INDEX).write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "StoredRows":
        """Open what `save` wrote. The features are mapped from disk, but for those that `select` replaces."""
        index = json.loads((folder / INDEX).read_bytes(), object_hook=_with_bytes)
        arrays, splits = load((folder / _ARRAYS).read_bytes()), {}
        for name, entry in index["splits"].items():
            values = np.memmap(folder / f"{name}.f32", np.float32, "r", shape=tuple(entry["shape"]))
            found = [Categories(arrays[f"{name}/{k}"], tuple(entry[k])) if k in entry else None for k in _CATEGORIES]
            keys, labels = arrays[f"{name}/keys"], arrays.get(f"{name}/labels")
            splits[name] = Split(
                np.array(values) if name == "selection" else np.asarray(values),
                keys,
                labels,
                found[0],
                found[1],
                entry["facts"],
            )
        examples, probes = (
            Examples(*map(index["examples"].get, _EXAMPLE_KEYS)),
            WordProbes(index["words"], arrays["probes"]),
        )
        settings = {name: index[name] for name in _SETTINGS if name in index}
        settings |= {name: arrays[name] for name in ("inherited_keys",) if name in arrays}
        return cls(splits, examples, probes, arrays.get("training_keys", splits["train"].keys), **settings)


def _with_bytes(entry: dict) -> dict | bytes:
    return base64.b64decode(entry["base64"]) if isinstance(entry.get("base64"), str) else entry


def _link_or_write(values: np.ndarray, path: Path) -> None:
    if isinstance(values.base, np.memmap) and values.base.shape == values.shape:
        try:
            return os.link(str(values.base.filename), path)
        except OSError:  # Another file system, or one without links.
            pass
    with path.open("wb") as file:
        for part in np.array_split(values, 1 + values.size // 2**22):
            file.write(part.astype(np.float32).tobytes())
