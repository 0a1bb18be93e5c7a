"""Load a transformers or timm model as a classifier, or as a source of features."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoTokenizer, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
)

from hf_divbias.errors import UserError, first_line, require_choice
from hf_divbias.models.encoder import STOCK_CLASSES, EncoderConfig, add_dense_layers, features_of, without_classifier
from hf_divbias.models.sentence import is_sentence_transformer, prompt_tokens, read_modules, trained_length, with_prompt
from hf_divbias.models.stock import can_pool

POOLINGS = ("auto", "classifier", "mean", "cls")
DEFAULT_MAX_LENGTH = 512


def modality_of(name: str) -> str:
    """Return `text` or `image`, after making sure that the model exists and can classify."""
    with loading(name):
        kind = AutoConfig.from_pretrained(name, trust_remote_code=False).model_type
    if kind in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        return "image"
    if kind in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        return "text"
    raise UserError(f"The model {name!r} is of the type {kind!r}, which classifies neither text nor images.")


def label_settings(labels: Sequence[str]) -> dict[str, Any]:
    """Return the configuration entries that name the classes."""
    if len(labels) < 2 or len(set(labels)) < len(labels):
        raise UserError(f"A classifier needs two or more classes with different names, but got {list(labels)}.")
    names = dict(enumerate(map(str, labels)))
    return {"num_labels": len(names), "id2label": names, "label2id": {name: i for i, name in names.items()}}


def load_processor(name: str, max_length: int | None = None) -> Any:
    """Return the model's tokenizer, with a length limit that is saved along with it, or its image processor."""
    modality = modality_of(name)
    with loading(name):
        if modality == "image":
            return AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        positions = getattr(AutoConfig.from_pretrained(name), "max_position_embeddings", None)
        usual = DEFAULT_MAX_LENGTH
        if is_sentence_transformer(name):
            tokenizer, usual = with_prompt(tokenizer, name), min(usual, trained_length(name) or usual)
    limit = min(tokenizer.model_max_length, positions or max_length or DEFAULT_MAX_LENGTH)
    shortest = tokenizer.num_special_tokens_to_add(pair=True) + 2
    if max_length is not None and not shortest <= max_length <= limit:
        raise UserError(f"max_length is {max_length}, but {name!r} needs it to be from {shortest} to {limit}.")
    tokenizer.model_max_length = max_length or min(limit, usual)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def pixel_processor(shape: Sequence[int]) -> Any:
    """Return a stock processor that only brings images to one size and to values from 0 to 1."""
    size = {"height": shape[1], "width": shape[2]}
    return transformers.ViTImageProcessor(size=size, do_normalize=False, do_convert_rgb=True)


def load_classifier(name: str, labels: Sequence[str]) -> tuple[PreTrainedModel, set[str]]:
    """Return the stock classifier for these classes, and the names of the weights that the checkpoint lacks."""
    modality = modality_of(name)
    with loading(name):
        model, report = STOCK_CLASSES[modality].from_pretrained(
            name,
            **label_settings(labels),
            **timm_arguments(name),
            problem_type="single_label_classification",
            ignore_mismatched_sizes=True,
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=False,
        )
    if modality == "text" and getattr(model.config, "pad_token_id", 0) is None:
        model.config.pad_token_id = load_processor(name).pad_token_id
    return model, set(report["missing_keys"])


def load_backbone(name: str, labels: Sequence[str], pooling: str) -> tuple[PreTrainedModel, dict[str, Any]]:
    """Return a model that gives features, and the entries of an `EncoderConfig` that describe it.

    `auto` takes a sentence-transformers model's own embedding. Of any other it takes what the stock classifier reads,
    so that a linear head can go back into the stock class, or the mean where that class has no such single layer.
    """
    require_choice("pooling", pooling, POOLINGS)
    modality, processor = modality_of(name), load_processor(name)
    example = _example(processor, modality)
    settings: dict[str, Any] = {}
    if pooling == "auto" and is_sentence_transformer(name):
        backbone, settings = _sentence_backbone(name, processor)
    elif pooling in ("auto", "classifier"):
        backbone, missing = load_classifier(name, labels)
        if path := _find_classifier(backbone, example):
            _neutralise(backbone, missing)
            settings = {"pooling": "classifier", "classifier_path": path}
        elif pooling == "classifier":
            raise UserError(f"The logits of {name!r} do not come from one linear layer. Set pooling to mean.")
    if not settings:
        backbone, settings = _bare_backbone(name), {"pooling": "mean" if pooling == "auto" else pooling}
    without_classifier(backbone, settings.get("classifier_path"))
    with torch.no_grad():
        width = features_of(backbone, EncoderConfig(**settings), example).shape[1]
    settings |= {"modality": modality, "num_features": width, "backbone_config": backbone.config, "base_model": name}
    return backbone, settings


def _bare_backbone(name: str) -> PreTrainedModel:
    with loading(name):
        return AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False, **timm_arguments(name))


def _sentence_backbone(name: str, tokenizer: Any) -> tuple[PreTrainedModel, dict[str, Any]]:
    backbone = _bare_backbone(name)
    with loading(name):
        modules = read_modules(name)
    settings: dict[str, Any] = {"pooling": modules.pooling}
    if modules.dense_layers:
        add_dense_layers(backbone, modules.dense_layers).load_state_dict(modules.dense_weights)
        settings["dense_layers"] = modules.dense_layers
    if not modules.pools_prompt and (count := prompt_tokens(tokenizer, name)):
        settings["unpooled_tokens"] = count
    if modules.normalised:  # A stock class can normalise only by a layer norm, which also centres.
        stock = len(settings) == 1 and can_pool(backbone.config, modules.pooling)
        settings["normalisation"] = "centred" if stock else "l2"
    return backbone, settings


def timm_arguments(name: str) -> dict[str, Any]:
    """Leave out the `num_classes` that timm saves among a model's arguments: transformers gives it a second time."""
    saved = getattr(AutoConfig.from_pretrained(name, trust_remote_code=False), "model_args", None)
    return {"model_args": {key: value for key, value in saved.items() if key != "num_classes"}} if saved else {}


def _example(processor: Any, modality: str) -> dict[str, Tensor]:
    inputs = ["a word"] if modality == "text" else [Image.new("RGB", (224, 224), "grey")]
    return dict(processor(inputs, return_tensors="pt"))


def _find_classifier(model: PreTrainedModel, example: dict[str, Tensor]) -> str | None:
    """Return the name of the last linear layer called, provided that its output is the logits."""
    names = {module: name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    calls: list[tuple[nn.Linear, Tensor]] = []
    hooks = [layer.register_forward_hook(lambda module, _, output: calls.append((module, output))) for layer in names]
    with torch.no_grad():
        logits = model(**example).logits
    for hook in hooks:
        hook.remove()
    return names[calls[-1][0]] if calls and torch.equal(calls[-1][1], logits) else None


@torch.no_grad()
def _neutralise(model: PreTrainedModel, missing: set[str]) -> None:
    """Make untrained square layers, such as DistilBERT's and RoBERTa's before the classifier, pass their input on.

    Left random, they would blur frozen features, and differently at each load.
    """
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and f"{name}.weight" in missing and layer.in_features == layer.out_features:
            nn.init.eye_(layer.weight)
            if layer.bias is not None:
                layer.bias.zero_()


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Name the model in errors, and silence the report about a classifier that we replace on purpose."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load the model {name!r}: {first_line(error)}\nGive a Hub id such as timm/resnet18.a1_in1k, or a "
            "folder written by save_pretrained."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
