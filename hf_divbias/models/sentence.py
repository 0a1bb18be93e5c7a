"""Read how a sentence-transformers model makes its embeddings, from the files that it is saved with."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from tokenizers import Tokenizer, normalizers
from torch import Tensor
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from hf_divbias.errors import UserError
from hf_divbias.models.encoder import ACTIVATIONS

TOKENIZER_SETTINGS = ("model_max_length", "model_input_names", "padding_side", "truncation_side")
"""What a tokenizer needs beside its special tokens and its tokenizer.json."""

# Each of our poolings, with the flag and the name that sentence-transformers has for it, in the order of joining.
_POOLINGS = {
    "cls": ("cls_token", "cls"),
    "max": ("max_tokens", "max"),
    "mean": ("mean_tokens", "mean"),
    "sqrt_mean": ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    "weighted_mean": ("weightedmean_tokens", "weightedmean"),
    "last": ("lasttoken", "lasttoken"),
}
_E5_PROMPT = "query: "
_E5_NAME = re.compile(r"\be5-(small|base|large)(?!-instruct)", re.IGNORECASE)
_E5_CARD = 'Use "query: " prefix if you want to use embeddings as features'


@dataclass
class SentenceModules:
    """What follows the transformer.

    Attributes:
        dense_layers: As `EncoderConfig` has them.
        dense_weights: The state of those layers, by the names that `encoder.add_dense_layers` gives.
        pools_prompt: Whether the prompt's tokens count in the pooling.
    """

    pooling: str = "mean"
    dense_layers: list[dict[str, Any]] = field(default_factory=list)
    dense_weights: dict[str, Tensor] = field(default_factory=dict)
    normalised: bool = False
    pools_prompt: bool = True


def is_sentence_transformer(name: str) -> bool:
    """Say whether the model was saved by sentence-transformers."""
    return optional_file(name, "modules.json") is not None


def read_modules(name: str) -> SentenceModules:
    """Return a sentence-transformers model's pooling, dense layers and normalisation."""
    modules = SentenceModules()
    for module in _json(name, "modules.json"):
        kind, folder = module["type"].rpartition(".")[2], PurePosixPath(module["path"])
        if kind == "Pooling":
            settings = _json(name, str(folder / "config.json"), required=True)
            modules.pooling, modules.pools_prompt = _pooling(name, settings), settings.get("include_prompt", True)
        elif kind == "Dense" and not modules.normalised:
            _add_dense(modules, name, folder)
        elif kind == "Normalize":
            modules.normalised = True
        elif kind not in ("Transformer", "Dropout"):
            raise _unsupported(name, f"the module {kind}")
    return modules


def trained_length(name: str) -> int | None:
    """Return the number of tokens at which sentence-transformers cuts this model's texts."""
    return _json(name, "sentence_bert_config.json").get("max_seq_length")


def prompt_of(name: str) -> str:
    """Return the model's prompt for classification, or else its default one. E5 names its own in the card alone."""
    settings = _json(name, "config_sentence_transformers.json")
    prompts = {key.casefold(): prompt for key, prompt in (settings.get("prompts") or {}).items()}
    if prompt := prompts.get("classification") or prompts.get((settings.get("default_prompt_name") or "").casefold()):
        return prompt
    if _E5_PROMPT in prompts.values() or _E5_NAME.search(Path(name).name):
        return _E5_PROMPT
    card = optional_file(name, "README.md")
    return _E5_PROMPT if card and _E5_CARD in card.read_text(encoding="utf-8", errors="replace") else ""


def with_prompt(tokenizer: PreTrainedTokenizerBase, name: str) -> PreTrainedTokenizerBase:
    """Return a tokenizer that adds the model's prompt, and lowers the case if the model does, wherever it is loaded.

    It is of the generic class, since a model's own class builds its rules anew at each load.
    """
    prompt = prompt_of(name)
    steps: list[normalizers.Normalizer] = [normalizers.Prepend(prompt)] if prompt else []
    steps += [normalizers.Lowercase()] if _json(name, "sentence_bert_config.json").get("do_lower_case") else []
    if not steps:
        return tokenizer
    if not tokenizer.is_fast:
        raise UserError(f"{name!r} needs a prompt or lower case, which only a tokenizer with a tokenizer.json can add.")
    rules = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    rules.normalizer = normalizers.Sequence(steps if rules.normalizer is None else [*steps, rules.normalizer])
    settings = {key: getattr(tokenizer, key) for key in TOKENIZER_SETTINGS}
    return PreTrainedTokenizerFast(tokenizer_object=rules, **tokenizer.special_tokens_map, **settings)


def saved_prompt(processor: object) -> str:
    """Return the prompt that `with_prompt` put into a tokenizer, or an empty string."""
    steps = processor.backend_tokenizer.normalizer if isinstance(processor, PreTrainedTokenizerFast) else None
    first = next(iter(steps), None) if isinstance(steps, normalizers.Sequence) else None
    return first.prepend.lstrip("▁") if isinstance(first, normalizers.Prepend) else ""  # "▁" is SentencePiece's space.


def prompt_tokens(tokenizer: PreTrainedTokenizerBase, name: str) -> int:
    """Return how many tokens stand before a text's own, for a tokenizer that `with_prompt` gave."""
    if not prompt_of(name):
        return 0
    once, twice = tokenizer(["a", "a a"], return_special_tokens_mask=True)["special_tokens_mask"]
    closing = once[::-1].index(0)
    return len(once) - closing - (len(twice) - len(once))


def _pooling(name: str, settings: dict[str, Any]) -> str:
    named = settings.get("pooling_mode")
    if named is None:
        chosen = [ours for ours, (flag, _) in _POOLINGS.items() if settings.get(f"pooling_mode_{flag}")]
        return "+".join(chosen) or "mean"
    known = {theirs: ours for ours, (_, theirs) in _POOLINGS.items()}
    modes = [named] if isinstance(named, str) else named
    if not known.keys() >= set(modes):
        raise _unsupported(name, f"the pooling {named}")
    return "+".join(known[mode] for mode in modes)


def _add_dense(modules: SentenceModules, name: str, folder: PurePosixPath) -> None:
    settings = _json(name, str(folder / "config.json"), required=True)
    activation = (settings.get("activation_function") or "Tanh").rpartition(".")[2]
    if activation not in ACTIVATIONS:
        raise _unsupported(name, f"the activation {activation}")
    weights = optional_file(name, str(folder / SAFE_WEIGHTS_NAME)) or cached_file(name, str(folder / WEIGHTS_NAME))
    index = len(modules.dense_layers)
    for key, tensor in load_state_dict(str(weights)).items():
        modules.dense_weights[f"{index}.0.{key.removeprefix('linear.')}"] = tensor
    sizes = {key: settings[key] for key in ("in_features", "out_features")}
    modules.dense_layers.append({**sizes, "bias": settings.get("bias", True), "activation": activation})


def _unsupported(name: str, part: str) -> UserError:
    return UserError(f"{name!r} makes its embeddings with {part}, which is not supported. Set pooling to mean or cls.")


def _json(name: str, file: str, required: bool = False) -> Any:
    path = optional_file(name, file)
    if path is None and required:
        raise UserError(f"{name!r} lacks {file}, which its modules.json names.")
    return json.loads(path.read_bytes()) if path else {}


def optional_file(name: str, file: str) -> Path | None:
    """Return one of a model's files, from its folder or the Hub, if it has it."""
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    found = cached_file(name, file, **quiet)
    return Path(found) if found else None
