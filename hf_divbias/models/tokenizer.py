"""Set a tokenizer up so that a text gets the same answer in a padded batch as it does alone, in `pipeline`."""

import copy

import torch
from transformers import AutoModel, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.tokenization_utils_base import VERY_LARGE_INTEGER

from hf_divbias.errors import UserError

# Their convolutions, pooling or approximate attention let padding in, whatever the attention mask says.
_SEE_PADDING = (
    "big_bird",
    "bigbird_pegasus",
    "canine",
    "convbert",
    "fnet",
    "funnel",
    "mobilebert",
    "mra",
    "nystromformer",
    "reformer",
    "yoso",
)


def sees_padding(config: PreTrainedConfig) -> bool:
    """Say whether padding changes the model's answers, on whichever side it is put."""
    summary = getattr(config, "summary_type", None)
    return config.model_type in _SEE_PADDING or summary == "mean" or (summary == "last" and not _pads_left(config))


def padding_settings(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> dict[str, object]:
    """Return the arguments with which to load the tokenizer again, so that it pads as the model needs."""
    wanted: dict[str, object] = {"padding_side": "left" if _pads_left(config) else "right"}
    wanted["pad_token"] = token = _pad_token(tokenizer, config.get_text_config())
    if token not in {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}:
        wanted["split_special_tokens"] = True  # Or an ordinary token, once it pads, would be cut out of longer ones.
    if "attention_mask" not in tokenizer.model_input_names and not sees_padding(config):
        wanted["model_input_names"] = [*tokenizer.model_input_names, "attention_mask"]
    return {name: value for name, value in wanted.items() if value != getattr(tokenizer, name)}


def share_pad_token(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
    """Write the tokenizer's pad token into a config that names no usable one. Decoders refuse batches without it."""
    config = config.get_text_config()
    if getattr(config, "pad_token_id", 0) not in _embedded_ids(tokenizer, config):
        config.pad_token_id = tokenizer.pad_token_id


def most_tokens(config: PreTrainedConfig) -> int:
    """Return the length of the longest input that the model can take. Rotary and relative positions have no limit."""
    config = config.get_text_config()
    count = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    if count <= 0 or getattr(config, "rope_parameters", None) or not getattr(config, "position_biased_input", True):
        return VERY_LARGE_INTEGER
    with torch.device("meta"):
        model = AutoModel.from_config(copy.deepcopy(config))
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)  # RoBERTa and its kin count positions from the one after this.
    return count if padding is None else count - padding - 1


def set_max_length(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, max_length: int) -> None:
    """Make the tokenizer keep `max_length` tokens, which the user asked for, if the model can take so many."""
    shortest, longest = tokenizer.num_special_tokens_to_add(pair=True) + 2, most_tokens(config)
    if not shortest <= max_length <= longest:
        allowed = f"at least {shortest}" if longest == VERY_LARGE_INTEGER else f"from {shortest} to {longest}"
        raise UserError(f"max_length is {max_length}, but this model needs it to be {allowed}.")
    tokenizer.model_max_length = max_length


def _pads_left(config: PreTrainedConfig) -> bool:
    """XLNet reads the last position of a batch. For other models, padding on the left would shift the positions."""
    return config.model_type == "xlnet" and config.summary_type != "first"


def _pad_token(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> str:
    """Choose the token to pad with. An encoder masks it, so any token that has an embedding will do.

    A decoder classifies a text by its last token that is not `config.pad_token_id`, so it needs that one. If the
    config names none, the choice must not be the token that the tokenizer appends to every text.
    """
    is_masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    is_encoder = is_masked and not getattr(config, "is_encoder_decoder", False)
    example = tokenizer("a", return_special_tokens_mask=True)
    appended = example["input_ids"][-1:] if example["special_tokens_mask"][-1:] == [1] else []
    special = sorted(tokenizer.all_special_ids, key=lambda one: one == tokenizer.unk_token_id)
    embedded = _embedded_ids(tokenizer, config)
    spare = [tokenizer.pad_token_id, tokenizer.eos_token_id, *special, embedded[-1]]
    choices = [tokenizer.pad_token_id if is_encoder else None, getattr(config, "pad_token_id", None)]
    choices += [one for one in spare if one not in appended]
    return tokenizer.convert_ids_to_tokens(next(one for one in choices if one is not None and one in embedded))


def _embedded_ids(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> range:
    """Return the ids that both the tokenizer and the model know."""
    return range(min(len(tokenizer), getattr(config, "vocab_size", None) or len(tokenizer)))
