"""Load a transformers or timm model as a source of features."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_divbias.errors import UserError, require_choice
from hf_divbias.models.bank import Head
from hf_divbias.models.checkpoints import (
    TWO_TOWERS,
    WITH_OWN_POOLER,
    Processor,
    classifier_backbone,
    config_of,
    example_inputs,
    is_classifier,
    load_processor,
    loading,
    modality_of,
    pools_itself,
    timm_arguments,
)
from hf_divbias.models.encoder import EncoderConfig, add_dense_layers, bare_class, features_of, without_classifier
from hf_divbias.models.sentence import is_sentence_transformer, prompt_tokens, read_modules
from hf_divbias.models.stock import can_pool, needs_pooling_layer, with_pooling_layer

POOLINGS = ("auto", "classifier", "mean", "cls")


def load_backbone(
    name: str, labels: Sequence[str], pooling: str
) -> tuple[PreTrainedModel, dict[str, Any], Head | None]:
    """Return a model that gives features, the entries of its `EncoderConfig`, and any head trained for these labels.

    `auto` pools as the model was trained, if it `pools_itself`. Of any other it takes what the stock classifier reads,
    so that a linear head can go back into the stock class.
    """
    require_choice("pooling", pooling, POOLINGS)
    modality, processor = modality_of(name), load_processor(name)
    example = example_inputs(processor, modality)
    settings: dict[str, Any] = {}
    own_head = None
    if pooling == "classifier" or (pooling == "auto" and not pools_itself(name)):
        if found := classifier_backbone(name, labels):
            backbone, settings, own_head = found
        elif pooling == "classifier":
            raise UserError(f"The logits of {name!r} do not come from one linear layer. Set pooling to mean.")
    elif pooling == "auto" and is_sentence_transformer(name):
        backbone, settings = _sentence_backbone(name, processor)
    if not settings:
        backbone = _bare_backbone(name)
        settings = {"pooling": _bare_pooling(name, backbone.config, pooling)}
    if settings.keys() <= {"pooling", "normalisation"} and can_pool(backbone.config, settings["pooling"]):
        backbone, settings = _pooled_like_stock_class(backbone, settings)
    without_classifier(backbone, settings.get("classifier_path"))
    with torch.no_grad():
        width = features_of(backbone, EncoderConfig(**settings), example).shape[1]
    settings |= {"modality": modality, "num_features": width, "backbone_config": backbone.config, "base_model": name}
    return backbone, settings, own_head


def _bare_backbone(name: str) -> PreTrainedModel:
    """Return the model without a task's head. Of one for images and text, return the tower for images."""
    config = config_of(name)
    with loading(name):
        model = bare_class(config).from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, **timm_arguments(name)
        )
    return model.vision_model if config.model_type in TWO_TOWERS else model


def _bare_pooling(name: str, config: PreTrainedConfig, pooling: str) -> str:
    if pooling == "cls" and config.model_type.startswith("siglip"):
        raise UserError(f"{name!r} has no class token. Set pooling to auto, for the pooling that it was trained with.")
    if pooling != "auto":
        return pooling
    if config.model_type in WITH_OWN_POOLER and getattr(config, "vision_use_head", True):
        return "pooler"
    return "last" if is_classifier(config) and config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else "mean"


def _sentence_backbone(name: str, tokenizer: Processor) -> tuple[PreTrainedModel, dict[str, Any]]:
    backbone = _bare_backbone(name)
    with loading(name):
        modules = read_modules(name)
    settings: dict[str, Any] = {"pooling": modules.pooling}
    if modules.dense_layers:
        add_dense_layers(backbone, modules.dense_layers).load_state_dict(modules.dense_weights)
        settings["dense_layers"] = modules.dense_layers
    if not modules.pools_prompt and (count := prompt_tokens(tokenizer, name)):
        settings["unpooled_tokens"] = count
    if modules.normalised:
        settings["normalisation"] = "l2"
    return backbone, settings


def _pooled_like_stock_class(
    backbone: PreTrainedModel, settings: dict[str, Any]
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """Return the features that the export will compute. Its pooling layer ends in a layer norm, which also centres."""
    if needs_pooling_layer(backbone.config, settings["pooling"]):
        return with_pooling_layer(backbone), {"pooling": "cls"}
    normalised = settings["pooling"] == "mean" or "normalisation" in settings
    return backbone, settings | {"normalisation": "centred" if normalised else None}
