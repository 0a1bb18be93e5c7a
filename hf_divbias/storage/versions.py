"""Every model that a run has exported, numbered from 1.

`versions/N.json` lists the parts of a version's files. The backbone's weights are those in `heads/`, and take no space.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import load, save

from hf_divbias.adaptation.estimate import Estimate, Gain
from hf_divbias.data.roles import Role
from hf_divbias.disk import Record
from hf_divbias.errors import UserError
from hf_divbias.hub.upload import CARD
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.parts import Part, join, split_file, store, stored_parts
from hf_divbias.storage.results import Results
from hf_divbias.storage.rows import INDEX, StoredRows

Files = dict[str, list[str]]  # The digests of each file's parts, by its path in the run.

_MODEL = "model/"


class Version(Record):
    """One exported model.

    Attributes:
        target, target_number: The target that was current, which the `estimate` and the `gain` are about.
        labelled: The ids of the labelled rows that it was fitted on, beside the training rows.
        earlier: How many of those belong to earlier targets.
    """

    number: int
    time: str
    head: str
    classes: list[str]
    metric: str
    target: str | None
    target_number: int | None
    labelled: list[int]
    earlier: int
    estimate: Estimate | None
    gain: Gain | None
    files: Files


def versions_of(folder: RunFolder) -> dict[int, Version]:
    """Return them by number, oldest first."""
    found = (Version.model_validate_json(path.read_bytes()) for path in folder.versions.glob("*.json"))
    return {one.number: one for one in sorted(found, key=lambda one: one.number)}


def find_version(folder: RunFolder, number: int) -> Version:
    """Return one, or say which there are."""
    if number not in (versions := versions_of(folder)):
        known = f"It has {', '.join(map(str, versions))}." if versions else "Its method makes one model."
        raise UserError(f"{folder.path} has no version {number}. {known}")
    return versions[number]


def write_version(folder: RunFolder, version: Version, destination: Path, prefix: str = "") -> None:
    """Write those of a version's files whose paths begin with `prefix`, as they were."""
    known = _backbone(folder) | stored_parts(folder.versions)
    for name, digests in version.files.items():
        if name.startswith(prefix):
            join(destination / name, digests, known)


@contextmanager
def version_model(folder: RunFolder, number: int) -> Iterator[Path]:
    """Yield a temporary folder with the exported model of this version."""
    with TemporaryDirectory() as scratch:
        write_version(folder, find_version(folder, number), Path(scratch), _MODEL)
        yield Path(scratch, _MODEL)


def knows_fitted_ids(folder: RunFolder) -> bool:
    """Say whether `fitted_ids` can be asked. Earlier releases kept none for IRM and the baselines."""
    return folder.fitted_ids.is_file() or (folder.rows / INDEX).is_file()


def write_fitted_ids(folder: RunFolder, rows: StoredRows, fitted_on: str | None) -> None:
    """Keep the ids for a run that has one model, whose last layer may be `fitted_on` a further split."""
    further = [rows.splits[fitted_on].keys] if fitted_on and fitted_on in rows.splits else []
    folder.fitted_ids.write_bytes(save({"ids": np.concatenate([rows.training_keys, rows.inherited_keys, *further])}))


def fitted_ids(folder: RunFolder, number: int | None = None) -> np.ndarray:
    """Return the ids of the labelled rows that a version was fitted on. Default: the one in `model/`.

    If the run started from another run's model, that one's rows are among them.
    """
    if folder.fitted_ids.is_file():
        return load(folder.fitted_ids.read_bytes())["ids"]
    rows, number = StoredRows.load(folder.rows), number or folder.read_results().model_version
    labelled = _selected_on(rows) if number is None else find_version(folder, number).labelled
    return np.concatenate([rows.training_keys, rows.inherited_keys, np.array(labelled, dtype=np.int64)])


@dataclass
class Recorder:
    """Adds a version to an update of a run. `new` holds the files that replace those of `folder`."""

    folder: RunFolder
    new: RunFolder

    def number(self) -> int:
        """Return that of the version in use if the model has not changed, and else the next."""
        return self._unchanged.number if self._unchanged else max(self._versions, default=0) + 1

    def write(self, results: Results, rows: StoredRows) -> None:
        """Store the version, once all else is written. One that has not changed keeps its model's files and time."""
        choice, target, same = results.choice, results.target, self._unchanged
        files = self._files | self._split([self.new.results], self.new.home)
        files |= {name: parts for name, parts in same.files.items() if name.startswith(_MODEL)} if same else {}
        version = Version(
            number=self.number(),
            time=same.time if same else datetime.now(UTC).isoformat(timespec="seconds"),
            head="fine-tuned" if choice and choice.fine_tuned else results.head,
            classes=results.classes,
            metric=results.metric,
            target=target.name if target else None,
            target_number=target.number if target else None,
            labelled=_selected_on(rows),
            earlier=choice.earlier if choice else 0,
            estimate=choice.estimate if choice else None,
            gain=choice.gain if choice else None,
            files=files,
        )
        self.new.versions.mkdir()
        (self.new.versions / f"{version.number}.json").write_text(version.model_dump_json() + "\n", encoding="utf-8")
        every = (self._versions | {version.number: version}).values()
        lacking = {digest for one in every for parts in one.files.values() for digest in parts}
        lacking -= stored_parts(self.folder.versions).keys() | self._shared
        known = self._parts if lacking <= self._parts.keys() else _backbone(self.folder) | self._parts
        store(self.new.versions, {digest: known[digest] for digest in lacking & known.keys()})

    def __post_init__(self) -> None:
        self._versions = versions_of(self.folder)
        self._parts: dict[str, Part] = {}
        self._shared: set[str] = set()
        self._files: Files = {}
        folders = {path.name: path for run in (self.folder, self.new) for path in (*run.models(), run.heads)}
        for path in (path if path.is_dir() else self.folder.home / name for name, path in folders.items()):
            self._files |= self._split(sorted(file for file in path.rglob("*") if file.is_file()), path.parent)

    def _split(self, paths: Iterable[Path], root: Path) -> Files:
        files: Files = {}
        for path in paths:
            digests = files[path.relative_to(root).as_posix()] = []
            for part in split_file(path):
                digests.append(digest := part.digest())
                self._parts[digest] = part
                if path.parent.name == self.folder.heads.name and _is_backbone(part):
                    self._shared.add(digest)
        return files

    @cached_property
    def _unchanged(self) -> Version | None:
        """The version in use, if the new model differs from it in nothing but its card."""
        if not self.folder.results.exists() or not self._versions:
            return None
        current = self._versions.get(Results.read(self.folder.results).model_version or 0)
        return current if current and _model(current.files) == _model(self._files) else None


def _model(files: Files) -> Files:
    return {name: parts for name, parts in files.items() if name.startswith("model") and not name.endswith(CARD)}


def _selected_on(rows: StoredRows) -> list[int]:
    return [key for name in Role.SELECTION.among(rows.splits) for key in rows.splits[name].keys.tolist()]


def _is_backbone(part: Part) -> bool:
    return part.tensor.startswith("backbone.")


def _backbone(folder: RunFolder) -> dict[str, Part]:
    parts = (part for path in folder.heads.glob("*.safetensors") for part in split_file(path))
    return {part.digest(): part for part in parts if _is_backbone(part)}
