"""Tell whole checkpoints from those that a killed run left."""

import json
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME

from hf_divbias.errors import UserError


def is_whole(checkpoint: Path) -> bool:
    """Say whether the trainer's state, which is written after everything else and by one process, is complete."""
    try:
        return "global_step" in json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False


def numbered_checkpoints(folder: Path) -> list[Path]:
    """Return the checkpoint folders of a run, whole or not, from the oldest to the newest."""
    steps = {path: path.name.removeprefix("checkpoint-") for path in folder.glob("checkpoint-*")}
    return sorted((path for path in steps if steps[path].isdigit()), key=lambda path: int(steps[path]))


def find_checkpoint(asked: str | Path | bool | None, folder: Path) -> str | None:
    """Return the checkpoint to go on from. `True` asks for the newest whole one, or a fresh start if there is none."""
    if not asked:
        return None
    if asked is True:
        return next((str(path) for path in reversed(numbered_checkpoints(folder)) if is_whole(path)), None)
    if not is_whole(Path(asked)):
        raise UserError(
            f"{asked} is not a whole checkpoint. Give resume_from_checkpoint no path to take the newest one that is."
        )
    return str(asked)
