"""The folder that a run writes, and the rules for starting and resuming in it."""

import shlex
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import yaml
from filelock import Timeout

from hf_divbias import builders, processes
from hf_divbias.disk import lock, staged, write_text
from hf_divbias.errors import UserError
from hf_divbias.hub.upload import HEADS_FOLDER
from hf_divbias.settings.resolve import FILE_SPLITS, Settings, Values, read_recipe
from hf_divbias.storage.results import Results
from hf_divbias.training import fine_tuning
from hf_divbias.training.saving import numbered_checkpoints

# Settings that bear on where a run works and reports, not on the model that it ends with.
INCIDENTAL = (
    *("output_dir", "data_root", "resume_from_checkpoint", "num_threads", "use_cpu", "push_", "hub_"),
    *("logging_", "log_", "save_", "dataloader_", "ddp_", "report_to", "run_name", "disable_tqdm", "audit", "control"),
)
_NEVER_STORED = ("hub_token", "resume_from_checkpoint")
# How a run was fine-tuned whose run.yaml lacks these settings. It goes on in the same way.
_BEFORE_AVERAGING: Values = {"backbone_head_first": False, "backbone_averaging": 0.0}


class RunFolder:
    """A run's files, which docs/runs.md describes. `results.json` is written last, and marks the run as finished."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.recipe, self.results = self.path / "run.yaml", self.path / "results.json"
        self.heads, self.rows, self.report = self.path / HEADS_FOLDER, self.path / "rows", self.path / "report.html"
        self.answers = self.path / "answers.jsonl"
        self.target, self._pending = self.path / "target.parquet", self.path / ".update"
        self.control = self.path / ".control"  # Its checkpoints, until the run is finished.
        self.audit = self.rows / "audit.json"

    def read_results(self) -> Results:
        """Return the results of a finished run."""
        self.recover()
        if not self.results.is_file():
            raise UserError(f"{self.path} is not a finished run: it has no results.json. Give the output_dir of a run.")
        return Results.read(self.results)

    def model(self, selection: str | None = None) -> Path:
        """Return the folder of the model to use, or of the one that a split `selection_X` chose."""
        return self.path / ("model" + (selection or "").removeprefix("selection"))

    def stored_settings(self) -> Values:
        """Return the settings that the run was started with, if it was."""
        stored = read_recipe(self.recipe) if self.recipe.exists() else {}
        return (_BEFORE_AVERAGING if stored.get("backbone_training") == "first" else {}) | stored

    def check(self, settings: Settings) -> None:
        """Refuse to overwrite stored work, or to go on with it under other settings."""
        self.recover()
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"output_dir is {self.path}, which is a file. Name a folder.")
        ours = [self.results, self.heads, self.rows, self.report, self.model(), self.path / fine_tuning.FOLDER]
        ours += self.path.glob("model_*/config.json")
        if not any(path.exists() for path in ours) and not numbered_checkpoints(self.path):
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

    @contextmanager
    def claimed(self, settings: Settings) -> Iterator[None]:
        """Keep other runs out of the folder, and write the settings into it."""

        def claim() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            held.enter_context(self.locked())
            self.check(settings)
            write_text(self.recipe, yaml.safe_dump(_storable(settings.values), sort_keys=False, allow_unicode=True))

        with ExitStack() as held:
            processes.on_main(claim)
            yield

    def locked(self) -> AbstractContextManager[object]:
        """Keep other commands from writing to the folder."""
        self.recover()
        try:
            return lock(self.recipe).acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another run is writing to {self.path}. Wait for it, or choose another folder.") from None

    @contextmanager
    def update(self) -> Iterator["RunFolder"]:
        """Yield a hidden folder to write new parts in, `results.json` among them. The run gets all of them or none.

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
            for part in sorted({*new.path.iterdir()} - {new.results}):
                if part == new.rows:  # Its other files stay, and may be mapped, which on Windows forbids moving them.
                    self.rows.mkdir(exist_ok=True)
                    for file in part.iterdir():
                        file.replace(self.rows / file.name)
                elif not part.name.startswith("."):
                    if part.is_dir() and (self.path / part.name).exists():
                        (self.path / part.name).rename(new.path / f".{part.name}.replaced")
                    part.replace(self.path / part.name)
            new.results.replace(self.results)
        shutil.rmtree(new.path, ignore_errors=True)

    def resume_command(self) -> str:
        """Return the command that goes on with this run."""
        return shlex.join(["hf-divbias", "train", "--output_dir", str(self.path), "--resume_from_checkpoint"])


def _storable(values: Values) -> Values:
    """Leave the token out, and make paths hold from any working directory."""
    stored = {name: value for name, value in values.items() if name not in _NEVER_STORED}
    for name in ("dataset", "model_name_or_path", "data_root", "image_folder", "output_dir"):
        value = stored[name]
        if value and value not in (*builders.NAMES, "none") and (name == "output_dir" or Path(value).exists()):
            stored[name] = str(Path(value).resolve())
    files = [f"{split}_file" for split in FILE_SPLITS]
    stored |= {name: str(Path(stored[name]).expanduser().resolve()) for name in files if stored[name]}
    return stored
