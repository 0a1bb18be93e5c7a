"""Turn a PEFT adapter, such as LoRA, into an ordinary checkpoint by merging it into its base model."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, is_peft_available

from hf_divbias.errors import UserError, first_line
from hf_divbias.models.checkpoints import config_of, loading, modality_of
from hf_divbias.models.encoder import STOCK_CLASSES
from hf_divbias.models.files import HOW_TO_MERGE, has_processor, read_processor, weight_names
from hf_divbias.models.labels import class_weights
from hf_divbias.models.sentence import optional_file


def as_checkpoint(name: str) -> str:
    """Return `name`, or for an adapter a temporary folder that holds the merged model until the program ends."""
    with loading(name):
        adapter = optional_file(name, ADAPTER_CONFIG_NAME)
        if adapter is None:
            return name
        if not is_peft_available():
            raise UserError(f"{name!r} is a PEFT adapter. Run `pip install peft` to have it loaded. {HOW_TO_MERGE}")
        return _merge(name, (adapter.resolve(), adapter.stat().st_mtime_ns))


@cache
def _merge(name: str, version: object) -> str:
    """Merge once for each `version` of the adapter's files."""
    import peft  # It is optional, and slow to import.

    adapter, has_config = peft.PeftConfig.from_pretrained(name), optional_file(name, CONFIG_NAME) is not None
    if adapter.is_prompt_learning:
        raise UserError(f"{name!r} is a PEFT adapter that learns a prompt, which cannot be merged into a classifier.")
    base = name if has_config and weight_names(name) else str(adapter.base_model_name_or_path)
    try:
        modality, config = modality_of(base), config_of(name if has_config else base)
    except UserError as error:
        raise UserError(f"{name!r} is a PEFT adapter whose base model cannot be used. {error}") from error
    saved = {key.removeprefix("base_model.model."): value for key, value in peft.load_peft_weights(name, "cpu").items()}
    with torch.device("meta"):
        head = class_weights(STOCK_CLASSES[modality].from_config(config)) & {*saved}
    if head:  # An adapter does not record its number of classes.
        config.num_labels = len(saved[min(head)])
    options = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True}
    model, report = STOCK_CLASSES[modality].from_pretrained(base, config=config, trust_remote_code=False, **options)
    if untrained := set(report["missing_keys"]) - {*saved}:
        raise UserError(f"{name!r} is a PEFT adapter, and neither it nor {base!r} has the weight {min(untrained)}.")
    _fit_vocabulary(model, saved)
    folder = Path(tempfile.mkdtemp(prefix="hf_divbias_merged_"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    read_processor(name if has_processor(name, modality) else base, modality).save_pretrained(folder)
    try:
        merged = peft.PeftModel.from_pretrained(model, name, torch_device="cpu").merge_and_unload()
    except (RuntimeError, KeyError, AttributeError) as error:
        raise UserError(
            f"{name!r} is a PEFT adapter that cannot be merged into {base!r}: {first_line(error)}"
        ) from error
    merged.save_pretrained(folder)
    return str(folder)


def _fit_vocabulary(model: PreTrainedModel, saved: dict[str, torch.Tensor]) -> None:
    """Resize the token embeddings if the adapter holds its own, as it does after a pad token was added."""
    if model.main_input_name == "input_ids":
        key = next(key for key, value in model.named_parameters() if value is model.get_input_embeddings().weight)
        if key in saved:
            model.resize_token_embeddings(len(saved[key]), mean_resizing=False)
