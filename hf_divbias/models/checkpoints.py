"""Read a transformers or timm checkpoint: what it is, its processor, and its stock classifier."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
)
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from hf_divbias.errors import UserError, first_line
from hf_divbias.models.bank import Head
from hf_divbias.models.encoder import ENCODERS_ALONE, STOCK_CLASSES
from hf_divbias.models.files import HOW_TO_MERGE, Processor, is_setfit, read_processor, weight_names
from hf_divbias.models.labels import align_head, copy_single_logit, label_settings, labels_of
from hf_divbias.models.last_layer import find_last_layer
from hf_divbias.models.sentence import is_sentence_transformer, optional_file, trained_length, with_prompt
from hf_divbias.models.tokenizer import most_tokens, padding_settings, sees_padding, set_max_length, share_pad_token

DEFAULT_MAX_LENGTH = 512
TWO_TOWERS = ("clip", "siglip", "siglip2")
WITH_OWN_POOLER = (*TWO_TOWERS, *(f"{kind}_vision_model" for kind in TWO_TOWERS), "dinov3_vit", "dinov3_convnext")

_HEAD_NAMES = ("classifier.", "classification_head.", "logits_proj.", "score.", "sequence_summary.")


def modality_of(name: str) -> str:
    """Return `text` or `image`, after making sure that the model exists and can serve as a backbone."""
    kind = config_of(name).model_type
    if kind in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES or kind in WITH_OWN_POOLER:
        return "image"
    if kind in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        return "text"
    raise UserError(f"The model {name!r} is of the type {kind!r}, which classifies neither text nor images.")


def trained_classes(name: str) -> list[str]:
    """Return a single-label classifier's class names in the order of their ids, or none for any other model."""
    config = config_of(name)
    return labels_of(config) if is_classifier(config) and not unusable_head(name) else []


def unusable_head(name: str) -> str | None:
    """Return, as the start of a sentence, why a model's trained head cannot be used here, if that is so."""
    config = config_of(name)
    if is_setfit(name):
        return "It is a SetFit model, whose head is a pickle (model_head.pkl) and is not read"
    if config.problem_type == "regression":
        return "It was trained for regression, which gives a row no class"
    if config.problem_type == "multi_label_classification" and config.num_labels > 1:
        return "It was trained for multi-label classification, which may give a row several classes or none"
    return None


def pools_itself(name: str) -> bool:
    """Say whether the model was trained with a pooling that its stock classifier, if it has one, does not use."""
    config = config_of(name)
    if is_classifier(config):
        return False
    return config.model_type in (*WITH_OWN_POOLER, *ENCODERS_ALONE) or is_sentence_transformer(name)


def load_processor(name: str, max_length: int | None = None) -> Processor:
    """Return the model's image processor, or its tokenizer with a length limit and padding that are saved with it.

    A classifier reads as many tokens as it does in `pipeline`. Any other model reads `DEFAULT_MAX_LENGTH` at most.
    """
    modality, config = modality_of(name), config_of(name)
    with loading(name):
        processor = read_processor(name, modality)
        if modality == "image":
            vars(processor).pop("image_reading", None)  # It belongs to a trained model, and not to its backbone.
            return processor
        if padding := padding_settings(processor, config):
            processor = read_processor(name, modality, **padding)
        limit = min(processor.model_max_length, most_tokens(config))
        if not is_classifier(config):
            limit = min(limit, DEFAULT_MAX_LENGTH)
            if is_sentence_transformer(name):
                processor, limit = with_prompt(processor, name), min(limit, trained_length(name) or limit)
        processor.model_max_length, processor.sees_padding = limit, sees_padding(config)
        if max_length is not None:
            set_max_length(processor, config, max_length)
    return processor


def pixel_processor(shape: Sequence[int]) -> Processor:
    """Return a stock processor that only brings images to one size and to values from 0 to 1."""
    size = {"height": shape[1], "width": shape[2]}
    return transformers.ViTImageProcessor(size=size, do_normalize=False, do_convert_rgb=True)


def load_classifier(name: str, labels: Sequence[str]) -> tuple[PreTrainedModel, set[str]]:
    """Return the stock classifier for these classes, and the names of the weights that are not the checkpoint's.

    A trained last layer is kept only for classes of the same names, in any order and letter case.
    """
    modality, config = modality_of(name), config_of(name)
    if type(config) not in STOCK_CLASSES[modality]._model_mapping:
        raise UserError(f"transformers has no classifier for {name!r}. Set pooling to auto.")
    settings = {**label_settings(labels), "problem_type": "single_label_classification"}
    if config.model_type == "xlnet":  # `pipeline` cannot split a batch's cache of hidden states into rows.
        settings["use_mems_eval"] = False
    model, missing = load_weights(name, STOCK_CLASSES[modality], **settings)
    if modality == "text":
        share_pad_token(load_processor(name), model.config)
    trained = trained_classes(name)
    if config.num_labels == 1 and len(trained) == len(labels):
        single, missing = load_weights(name, STOCK_CLASSES[modality])
        copy_single_logit(model, single)
    return model, missing | align_head(model, trained, missing)


def load_weights(name: str, loader: Any, **settings: Any) -> tuple[PreTrainedModel, set[str]]:
    """Return the model in float32, and the names of the weights that the checkpoint lacks or has in another shape."""
    options = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True}
    with loading(name):
        model, report = loader.from_pretrained(
            name, trust_remote_code=False, **options, **settings, **timm_arguments(name)
        )
    return model, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def classifier_backbone(name: str, labels: Sequence[str]) -> tuple[PreTrainedModel, dict[str, Any], Head | None] | None:
    """Return the stock classifier, how it pools, and its last layer if that was trained for these labels.

    Return None if its logits do not come from one linear layer, and for a decoder that is no trained classifier: the
    mean of its tokens is a better feature than the last one.
    """
    backbone, missing = load_classifier(name, labels)
    path = find_last_layer(backbone, example_inputs(load_processor(name), modality_of(name)))
    if not path:
        return None
    layer, settings = backbone.get_submodule(path), {"pooling": "classifier", "classifier_path": path}
    if layer.bias is None and not is_classifier(config_of(name)):
        return None
    _neutralise(backbone, missing)
    bias = torch.zeros(len(labels)) if layer.bias is None else layer.bias.detach()
    own_head = None if missing else [(layer.weight.detach(), bias)]
    return backbone, {**settings, "classifier_bias": layer.bias is not None}, own_head


def config_of(name: str) -> PreTrainedConfig:
    """Return the configuration of a Hub model or a folder."""
    with loading(name):
        if not optional_file(name, CONFIG_NAME) and optional_file(name, ADAPTER_CONFIG_NAME):
            raise UserError(f"{name!r} is a PEFT adapter. {HOW_TO_MERGE}")
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def is_classifier(config: PreTrainedConfig) -> bool:
    """Say whether a checkpoint has a head for classification. Its weights tell, if its config names no stock class."""
    if config.model_type == "timm_wrapper" and not config.architectures:
        return config.num_labels > 0
    if stock := [name for name in config.architectures or () if name in transformers.__all__]:
        return any("ForSequenceClassification" in name or "ForImageClassification" in name for name in stock)
    with loading(config.name_or_path):
        return any(name.startswith(_HEAD_NAMES) for name in weight_names(config.name_or_path))


def timm_arguments(name: str) -> dict[str, object]:
    """Leave out the `num_classes` that timm saves among a model's arguments: transformers gives it a second time."""
    saved = getattr(config_of(name), "model_args", None)
    return {"model_args": {key: value for key, value in saved.items() if key != "num_classes"}} if saved else {}


def example_inputs(processor: Processor, modality: str) -> dict[str, Tensor]:
    """Return a batch of one made-up row, with which to try a model."""
    inputs = ["a few words to try"] if modality == "text" else [Image.new("RGB", (224, 224), "grey")]
    return dict(processor(inputs, return_tensors="pt", **{"truncation": True} if modality == "text" else {}))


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
    except (OSError, ValueError, ImportError, SafetensorError, UnpicklingError) as error:
        raise UserError(
            f"Cannot load the model {name!r}: {first_line(error)}\nGive a Hub id such as timm/resnet18.a1_in1k, or a "
            "folder written by save_pretrained."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
