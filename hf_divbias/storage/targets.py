"""A run's targets, numbered from 1. The latest is the current one, and the others lie in `targets/`."""

import shutil
from dataclasses import dataclass

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.ledger import Answers
from hf_divbias.storage.rows import Split, StoredRows
from hf_divbias.storage.target import Target

UNNAMED = "the first target"


@dataclass(frozen=True)
class PastTarget:
    """A target that is no longer the current one."""

    folder: RunFolder
    number: int

    def write(self, name: str, ids: np.ndarray, used: Split, source: RunFolder) -> None:
        """Store the ids of all its rows, the features of the `used` ones, and the table that `source` has."""
        self.folder.targets.mkdir(exist_ok=True)
        arrays = {"ids": ids, "keys": used.keys, "features": np.ascontiguousarray(used.values, np.float32)}
        (self.folder.targets / f"{self.number}.safetensors").write_bytes(save(arrays, {"name": name}))
        if source.target.exists():
            shutil.copyfile(source.target, self.folder.targets / f"{self.number}.parquet")

    def read(self, *arrays: str) -> tuple[str, list[np.ndarray]]:
        """Return its name, and any of `ids`, `keys` and `features`."""
        with safe_open(self.folder.targets / f"{self.number}.safetensors", "np") as stored:
            return stored.metadata()["name"], [stored.get_tensor(name) for name in arrays]


def target_numbers(folder: RunFolder, answers: Answers, current: np.ndarray) -> dict[int, int]:
    """Return the number of the target that each labelled row belongs to, by the row's id.

    That is the latest target that holds the row, or else the one that was current when the row was first labelled.
    `current` holds the ids of the current one's rows.
    """
    rows = np.array(list(answers.labels), dtype=np.int64)
    numbers = np.array([answers.labelled_under[row] for row in rows.tolist()], dtype=int)
    for number in range(1, answers.target_number):
        numbers[np.isin(rows, PastTarget(folder, number).read("ids")[1][0])] = number
    numbers[np.isin(rows, current)] = answers.target_number
    return dict(zip(rows.tolist(), numbers.tolist(), strict=True))


def target_names(folder: RunFolder, answers: Answers) -> dict[int, str | None]:
    """Like `target_numbers`, with names. Targets that share a name have their number after it."""
    if (current := Target.load(folder.target)) is None:
        return {row: entry.target for row, entry in answers.labels.items()}
    names = [*(PastTarget(folder, number).read()[0] for number in range(1, answers.target_number)), current.index.name]
    names = [f"{name} ({number})" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]
    return {row: names[number - 1] for row, number in target_numbers(folder, answers, current.ids).items()}


def adapted_to(folder: RunFolder) -> tuple[str, Split] | None:
    """Return the name of the target that `model/` was last adapted to, and its rows' features under `heads/`.

    A run without training rows has nothing but its first target to go by.
    """
    results = folder.read_results()
    if (target := results.target) is None or not (number := target.adapted_to or (1 if results.start else None)):
        return None
    if number == target.number:
        name, rows = target.name or UNNAMED, StoredRows.load(folder.rows).splits["target"]
    else:
        name, arrays = PastTarget(folder, number).read("features", "keys")
        rows = Split(arrays[0], arrays[1])
    return name + f" (target {number})" * results.has_later_target, rows
