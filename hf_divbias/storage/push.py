"""Upload a finished run's model."""

import logging
import shlex
from dataclasses import replace
from pathlib import Path

from hf_divbias.errors import UserError
from hf_divbias.hub.upload import CARD, HEADS_FOLDER, UNPUBLISHED, Destination, HubError, check_access, upload
from hf_divbias.storage.folder import RunFolder

logger = logging.getLogger(__name__)


def push(folder: RunFolder, destination: Destination, split: str | None = None, include_heads: bool = False) -> str:
    """Upload `model/`, or `model_X/` for the split X, and return the commit's URL.

    A run that was trained with `hub_private_repo` is uploaded privately, unless `destination` says otherwise.
    """
    run = folder.path
    if destination.private is None and folder.stored_settings().get("hub_private_repo"):
        logger.info("The run has hub_private_repo set. To publish it, call Run.push_to_hub with private=False.")
        destination = replace(destination, private=True)
    folders = {"": _model_folder(run, split)}
    if include_heads:
        folders[HEADS_FOLDER] = run / HEADS_FOLDER
        if not folders[HEADS_FOLDER].is_dir():
            raise UserError(f"{run} has no heads/ to upload: only the methods adapt and diverse make them.")
    try:
        destination = check_access(destination)
        card = (folders[""] / CARD).read_text(encoding="utf-8").replace(UNPUBLISHED, destination.repo_id)
        return upload(destination, folders, "Upload model", card=card).commit_url
    except HubError as error:
        command = _command(run, destination, split, include_heads)
        raise HubError(f"{error}\nThe run in {run} is intact. To try again:\n  {command}") from None


def _model_folder(run: Path, split: str | None) -> Path:
    if split is None:
        return run / "model"
    folders = {path.name.removeprefix("model_"): path for path in run.glob("model_*")}
    name = split if split in folders else split.removeprefix("test_").removeprefix("selection_")
    if name not in folders:
        known = f"It has models for: {', '.join(sorted(folders))}." if folders else "Leave --split out."
        raise UserError(f"{run} has no model for the split {split!r}. {known}")
    return folders[name]


def _command(run: Path, destination: Destination, split: str | None, include_heads: bool) -> str:
    words = ["hf-divbias", "push", str(run), "--hub_model_id", destination.repo_id]
    words += ["--split", split] if split else []
    words += ["--hub_revision", destination.revision] if destination.revision else []
    words += ["--hub_private_repo"] if destination.private else []
    return shlex.join([*words, *["--push_heads"] * include_heads])
