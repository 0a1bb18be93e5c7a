"""Find what a run that is resumed has stored of its model, so that it goes on as it began."""

import json
from pathlib import Path

from transformers.tokenization_utils_base import TOKENIZER_CONFIG_FILE
from transformers.utils import CONFIG_NAME

from hf_divbias.settings.resolve import Settings
from hf_divbias.storage.folder import RunFolder
from hf_divbias.training import fine_tuning
from hf_divbias.training.saving import is_whole, numbered_checkpoints


def stored_model(settings: Settings) -> Path | None:
    """Return a checkpoint or saved model of the run. There is none for a second model, such as a teacher."""
    values = settings.values
    if settings.run.model_name_or_path != values["model_name_or_path"]:
        return None
    folder, asked = RunFolder(values["output_dir"]), values["resume_from_checkpoint"]
    checkpoints = [*numbered_checkpoints(folder.path), *numbered_checkpoints(folder.path / fine_tuning.FOLDER)]
    if isinstance(asked, str):
        checkpoints.insert(0, Path(asked))
    places = [*filter(is_whole, checkpoints), folder.heads, folder.model()]
    return next((path for path in places if (path / CONFIG_NAME).is_file()), None)


def stored_side(model: Path) -> str | None:
    """Return the `truncation_side` that was saved with a model, if one was."""
    path = model / TOKENIZER_CONFIG_FILE
    return json.loads(path.read_bytes()).get("truncation_side") if path.is_file() else None
