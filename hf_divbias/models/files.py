"""Tell from a model's files what it holds, without loading the model."""

import json
from typing import Any, TypeAlias

from transformers import AutoImageProcessor, AutoTokenizer, BaseImageProcessor, PreTrainedTokenizerBase
from transformers.modeling_utils import load_state_dict
from transformers.utils import (
    IMAGE_PROCESSOR_NAME,
    PROCESSOR_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)

from hf_divbias.errors import UserError
from hf_divbias.models.sentence import is_sentence_transformer, optional_file

Processor: TypeAlias = PreTrainedTokenizerBase | BaseImageProcessor
HOW_TO_MERGE = (
    "To make an ordinary model of it, call merge_and_unload() on the PEFT model, and save the result and its tokenizer "
    "or image processor with save_pretrained."
)

_PROCESSOR_FILES = {
    "text": ("tokenizer.json", "tokenizer_config.json"),
    "image": (IMAGE_PROCESSOR_NAME, PROCESSOR_NAME),
}


def weight_names(name: str) -> list[str]:
    """Return the names of the weights that a checkpoint stores."""
    for whole, index in ((SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME), (WEIGHTS_NAME, WEIGHTS_INDEX_NAME)):
        if path := optional_file(name, whole):
            return list(load_state_dict(str(path), map_location="meta"))
        if path := optional_file(name, index):
            return list(json.loads(path.read_bytes())["weight_map"])
    return []


def is_setfit(name: str) -> bool:
    """Say whether the model was saved by SetFit."""
    files = ("config_setfit.json", "model_head.pkl")
    return is_sentence_transformer(name) and any(optional_file(name, file) for file in files)


def has_processor(name: str, modality: str) -> bool:
    """Say whether the model has one of the files that `save_pretrained` writes for a tokenizer or image processor."""
    return any(optional_file(name, file) for file in _PROCESSOR_FILES[modality])


def read_processor(name: str, modality: str, **options: Any) -> Processor:
    """Return the tokenizer or image processor as it was saved.

    Where the vocabulary's file is missing, transformers makes a tokenizer that knows no word. That is refused here.
    """
    reader = AutoTokenizer if modality == "text" else AutoImageProcessor
    try:
        processor = reader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, TypeError, ImportError) as error:
        if has_processor(name, modality):
            raise
        raise _no_processor(name, modality, _PROCESSOR_FILES[modality][:1]) from error
    if vocabularies := getattr(processor, "vocab_files_names", None):  # Tokenizers of bytes have none.
        files = tuple(dict.fromkeys(["tokenizer.json", *vocabularies.values()]))
        if not any(optional_file(name, file) for file in files):
            raise _no_processor(name, modality, files)
    return processor


def _no_processor(name: str, modality: str, files: tuple[str, ...]) -> UserError:
    kind = "tokenizer" if modality == "text" else "image processor"
    return UserError(
        f"{name!r} has no {kind}: it lacks {' and '.join(files)}. Save the {kind} that the model was trained with into "
        "the same folder, with its save_pretrained."
    )
