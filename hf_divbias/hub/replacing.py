"""What a new model deletes from a repository that already holds a model, and what it keeps from the old card."""

import re
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

import yaml
from huggingface_hub import RepoCard

from hf_divbias.errors import UserError, first_line

HEADS_FOLDER = "heads"

PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("vocab.txt", "vocab.json", "merges.txt", "bpe.codes"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model"),
)
_WEIGHTS = (
    *("model.safetensors", "model[.-]*.safetensors", "pytorch_model*.bin", "pytorch_model*.safetensors"),
    *("adapter_model.*", "pytorch_adapter.bin", "model_head.pkl", "rust_model.ot", "flax_model*.msgpack"),
    *("tf_model*.h5", "model.ckpt*", "bert_model.ckpt*", "saved_model.pb", "*.tflite", "*.gguf", "*.mlmodel"),
    *("*.onnx", "*.onnx[._]data*", "*.ort", "openvino_*.bin", "openvino_*.xml"),
)
# Loaders and servers find these by name, so any that stayed would be served, or mixed into the new model.
_MODEL_FILES = (
    *_WEIGHTS,
    *PROCESSOR_FILES,
    *("config.json", "generation_config.json", "adapter_config.json", "*model.*.index*.json"),
    *("ort_config.json", "openvino_config.json", "quantize_config.json", "quantization_config.json"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json", "config_setfit.json"),
    *("chat_template.json", "tekken.json", "entity_vocab.json", "spm_char.model"),
    *("keras_metadata.pb", "fingerprint.pb", "variables.index", "variables.data-*"),
    *("modeling_*.py", "configuration_*.py", "tokenization_*.py", "image_processing_*.py"),
)
# Folders that hold another form or a part of the model at the root. `1_Pooling` is one of sentence-transformers'.
_MODEL_FOLDERS = (HEADS_FOLDER, "*onnx*", "*openvino*", "*coreml*", "saved_model", "tflite", "gguf", "quantized")
_MODULE_FOLDER = re.compile(r"\d_[A-Z]\w+")
_CORE_ML_BUNDLES = ("*.mlpackage", "*.mlmodelc")
_NAMING_CODE = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")

# Metadata and tags that describe the old weights. All others belong to the repository's owner.
_OLD_MODEL_KEYS = (
    "model-index",
    "model_name",
    "metrics",
    "datasets",
    "library_name",
    "base_model_relation",
    "co2_eq_emissions",
)
_OLD_MODEL_TAGS = re.compile(
    r"onnx|openvino|coreml|tf|tflite|jax|gguf|pytorch|peft|lora|setfit|sentence-transformers|transformers\.js"
    r"|custom_code|generated_from_.*|base_model:.*|loss:.*|dataset_size:.*"
)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Say whether a name fits one of some shell patterns. A hidden file's never does."""
    return not name.startswith(".") and any(fnmatchcase(name, pattern) for pattern in patterns)


def is_model_file(name: str) -> bool:
    """Say whether a path in a repository belongs to the model at its root, in any format."""
    *folders, file = name.split("/")
    if folders and not (
        matches(folders[0].lower(), (*_MODEL_FOLDERS, *_CORE_ML_BUNDLES)) or _MODULE_FOLDER.fullmatch(folders[0])
    ):
        return False
    return matches(file, _MODEL_FILES) or any(matches(folder, _CORE_ML_BUNDLES) for folder in folders)


def holds_weights(name: str) -> bool:
    """Say whether a path is named like a model's weights, whichever folder it is in."""
    return matches(PurePosixPath(name).name, _WEIGHTS)


def remote_code(files: Collection[str], read: Callable[[str], str]) -> set[str]:
    """Return the Python files that the model's configurations name, and those that these import. None is run.

    Args:
        files: The paths in the repository.
        read: Returns the text of one of them.
    """
    configs = (read(name) for name in _NAMING_CODE if name in files)
    modules = [module for text in configs for module in re.findall(r'"(?:[^"]*--)?(\w+)\.[A-Z]\w*"', text)]
    found: set[str] = set()
    while modules:
        if (name := f"{modules.pop()}.py") in files and name not in found:
            found.add(name)
            modules += re.findall(r"^\s*from \.\s*(?:import )?(\w+)", read(name), re.MULTILINE)
    return found


def with_owners_metadata(card: str, old_card: str, repo_id: str) -> str:
    """Return `card` with the licence, gating, language and similar metadata of `old_card`, unless it sets its own."""
    if not old_card.lstrip().startswith("---"):
        return card
    try:
        old = RepoCard(old_card).data.to_dict()
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise UserError(
            f"The metadata at the top of the README.md of {repo_id} cannot be read, so its licence would be lost. "
            f"Correct it on the Hub, and push again: {first_line(error)}"
        ) from error
    new = RepoCard(card)
    if new.data.get("base_model") == repo_id:  # A repaired model that replaces its original cannot be its own base.
        new.data.pop("base_model")
    else:
        old.pop("base_model", None)
    if new.data.get("license") not in (None, old.get("license")):
        old = {key: value for key, value in old.items() if not key.startswith("license")}
    new.data["tags"] = list(dict.fromkeys([*new.data.get("tags", []), *_owners_tags(old.pop("tags", []))])) or None
    for key, value in old.items():
        if key not in _OLD_MODEL_KEYS and new.data.get(key) is None:
            new.data[key] = value
    return str(new)


def _owners_tags(tags: list[str] | str) -> list[str]:
    kept = [tag for tag in ([tags] if isinstance(tags, str) else tags) if not _OLD_MODEL_TAGS.fullmatch(str(tag))]
    return kept[2:] if kept[:1] == ["hf-divbias"] else kept  # Our cards begin with this tag and the method's.
