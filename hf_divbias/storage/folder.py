"""The folder that a run writes, and the rules for starting and resuming in it."""

import json
import os
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml
from filelock import Timeout

from hf_divbias import builders, processes
from hf_divbias.data.roles import suffix
from hf_divbias.disk import lock, staged, write_text
from hf_divbias.errors import UserError
from hf_divbias.hub.upload import HEADS_FOLDER
from hf_divbias.settings.resolve import FILE_SPLITS, Settings, Values, read_recipe
from hf_divbias.storage.ledger import Entry, Ledger
from hf_divbias.storage.results import Results
from hf_divbias.training import fine_tuning
from hf_divbias.training.saving import numbered_checkpoints

# Settings that bear on where a run works and reports, not on the model that it ends with.
INCIDENTAL = (
    *("output_dir", "data_root", "resume_from_checkpoint", "num_threads", "use_cpu", "push_", "hub_"),
    *("logging_", "log_", "save_", "dataloader_", "ddp_", "report_to", "run_name", "disable_tqdm", "audit", "control"),
)
_NEVER_STORED = ("hub_token", "resume_from_checkpoint")
_PATIENCE = 20  # Seconds to wait for another command, such as a page that refits.


class RunFolder:
    """A run's files, which docs/runs.md describes. `results.json` is written last, and marks the run as finished.

    Args:
        copy: Where to read the files instead, if the run is read-only and had to be converted.
    """

    def __init__(self, path: str | Path, copy: TemporaryDirectory | None = None) -> None:
        self.path, self._copy = Path(path).expanduser(), copy
        self.home = home = Path(copy.name) if copy else self.path
        self.recipe, self.results = home / "run.yaml", home / "results.json"
        self.heads, self.rows, self.report = home / HEADS_FOLDER, home / "rows", self.path / "report.html"
        self.ledger, self.target = Ledger(home / "ledger.jsonl"), home / "target.parquet"
        self.images = self.path / "images"  # Asked or labelled ones that came in no file.
        self.control = self.path / ".control"  # Its checkpoints, until the run is finished.
        self.teacher = home / "teacher"  # Of the user's own classifier: heads/, rows/ and the inputs to fine-tune on.
        self.targets, self.versions = home / "targets", home / "versions"
        self.fitted_ids = home / "fitted_ids.safetensors"  # Of a run that keeps no rows.
        self.audit = self.rows / "audit.json"
        self._fingerprints, self._pending = home / "fingerprints.json", self.path / ".update"

    @property
    def writable(self) -> bool:
        """Whether this process may change the run."""
        return os.access(self.path, os.W_OK)

    def relative(self, path: Path) -> str:
        """Return a path as the run stores it. One within the run still holds after the run is moved."""
        root = self.path.absolute()
        return path.relative_to(root).as_posix() if path.is_relative_to(self.images.absolute()) else str(path)

    def read_results(self) -> Results:
        """Return the results of a finished run."""
        self.recover()
        if not self.results.is_file():
            raise UserError(f"{self.path} is not a finished run: it has no results.json. Give the output_dir of a run.")
        return Results.read(self.results)

    def model(self, selection: str | None = None) -> Path:
        """Return the folder of the model to use, or of the one that a split `selection_X` chose."""
        return self.path / f"model{suffix(selection or '')}"

    def models(self) -> list[Path]:
        """Return the folders of all exported models."""
        return sorted(
            config.parent for name in ("model", "model_*") for config in self.home.glob(f"{name}/config.json")
        )

    def stored_settings(self) -> Values:
        """Return the settings that the run was started with, if it was."""
        return read_recipe(self.recipe) if self.recipe.exists() else {}

    def write_settings(self, values: Values) -> None:
        """Write `run.yaml`."""
        write_text(self.recipe, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    def holds_work(self) -> bool:
        """Say whether anything lies here that a new run would overwrite."""
        ours = [self.results, self.heads, self.rows, self.report, self.model(), self.path / fine_tuning.FOLDER]
        ours += [self.ledger.path, self.versions, *self.path.glob("model_*/config.json")]
        return any(path.exists() for path in ours) or bool(numbered_checkpoints(self.path))

    def check(self, settings: Settings) -> None:
        """Refuse to overwrite stored work, or to go on with it under other settings."""
        self.recover()
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"output_dir is {self.path}, which is a file. Name a folder.")
        if not self.holds_work():
            return
        if not settings.args.resume_from_checkpoint or not self.recipe.exists():
            unfinished = self.recipe.exists() and not self.results.exists()
            advice = f", or go on with it:\n  {self.resume_command()}" if unfinished else "."
            raise UserError(f"{self.path} already holds a run. Choose another --output_dir{advice}")
        stored, now = self.stored_settings(), _storable(settings.values)
        changes = [
            f"{name} was {stored[name]!r} and is now {now[name]!r}"
            for name in stored.keys() & now.keys()
            if stored[name] != now[name] and not name.startswith(INCIDENTAL)
        ]
        if changes:
            raise UserError(
                f"The run in {self.path} cannot go on with other settings: {'; '.join(sorted(changes))}. "
                "Leave those out, or choose another --output_dir."
            )

    def check_data(self, fingerprints: Mapping[str, str]) -> None:
        """Refuse to go on with stored work on other rows or labels than it began with, given each split's hash."""
        if not self.holds_work() or not self._fingerprints.exists():
            return
        stored = json.loads(self._fingerprints.read_bytes())
        if changed := sorted({name for name, _ in stored.items() ^ fingerprints.items()}):
            raise UserError(
                f"The run in {self.path} cannot go on with other data: the rows or labels of {', '.join(changed)} are "
                "not those that it began with. Give the same rows, or choose another --output_dir. To add labels to a "
                "finished run, use select."
            )

    @contextmanager
    def claimed(self, settings: Settings, fingerprints: Mapping[str, str]) -> Iterator[None]:
        """Keep other runs out of the folder, and write the settings and the data's hashes into it."""

        def claim() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            held.enter_context(self.locked(patience=0))
            self.check(settings)
            self.check_data(fingerprints)
            self.write_settings(_storable(settings.values))
            write_text(self._fingerprints, json.dumps(fingerprints, indent=1) + "\n")

        with ExitStack() as held:
            processes.on_main(claim)
            yield

    @contextmanager
    def locked(self, patience: float = _PATIENCE) -> Iterator[None]:
        """Keep other commands from changing the run. Wait so many seconds for one that is at it."""
        if not self.writable:
            raise UserError(f"{self.path} is read-only, so the run cannot be changed. Work on a copy of the folder.")
        try:
            held = lock(self.recipe).acquire(timeout=patience)
        except Timeout:
            raise UserError(f"Another run is writing to {self.path}. Wait for it, or choose another folder.") from None
        with held:
            self._move_in()  # The last holder may have been killed in an update.
            yield

    def append(self, entries: Iterable[Entry]) -> None:
        """Add to the ledger, after the entries of any update that was decided. The caller does not hold the lock."""
        self.recover()
        self.ledger.append(entries)

    @contextmanager
    def update(self) -> Iterator["RunFolder"]:
        """Yield a hidden folder to write new parts and ledger entries in. The run gets all of them or none.

        One rename decides which. If the process dies while the parts are moved in, the next to open the run moves the
        rest. The caller holds the lock.
        """
        with staged(self._pending) as draft:
            draft.mkdir()
            yield RunFolder(draft)
        self._move_in()

    def recover(self) -> None:
        """Finish an update that was decided, or wait for the process that is at it."""
        if self._pending.exists():
            with lock(self.recipe):
                self._move_in()

    def _move_in(self) -> None:
        new = RunFolder(self._pending)
        if new.results.exists():
            self.results.unlink(missing_ok=True)  # So that nobody reads it beside a newer model.
        for part in sorted(new.path.glob("[!.]*"), key=lambda part: (part == new.results, part)):
            if part == new.ledger.path:
                self.ledger.take_in(new.ledger)
                part.unlink()
            elif part in (new.rows, new.targets, new.versions):  # Their other files stay.
                (self.home / part.name).mkdir(exist_ok=True)
                for file in part.iterdir():
                    file.replace(self.home / part.name / file.name)
            else:
                if part.is_dir() and (self.path / part.name).exists():
                    (self.path / part.name).rename(new.path / f".{part.name}.replaced")
                part.replace(self.path / part.name)
        shutil.rmtree(new.path, ignore_errors=True)

    def resume_command(self) -> str:
        """Return the command that goes on with this run."""
        return shlex.join(["hf-divbias", "train", "--output_dir", str(self.path), "--resume_from_checkpoint"])


def _storable(values: Values) -> Values:
    """Leave the token out, and make paths hold from any working directory."""
    stored = {name: value for name, value in values.items() if name not in _NEVER_STORED}
    for name in ("dataset", "model_name_or_path", "teacher", "data_root", "image_folder", "output_dir"):
        value = stored[name]
        if value and value not in (*builders.NAMES, "none") and (name == "output_dir" or Path(value).exists()):
            stored[name] = str(Path(value).resolve())
    files = [f"{split}_file" for split in FILE_SPLITS]
    return stored | {name: _resolved(stored[name]) for name in files if stored[name]}


def _resolved(paths: str | list[str]) -> object:
    return list(map(_resolved, paths)) if isinstance(paths, list) else str(Path(paths).expanduser().resolve())
