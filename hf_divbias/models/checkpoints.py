"""Read a transformers or timm checkpoint: what it is, its processor, and its stock classifier."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoTokenizer,
    BaseImageProcessor,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
)

from hf_divbias.errors import UserError, first_line
from hf_divbias.models.bank import Head
from hf_divbias.models.encoder import (
    ENCODERS_ALONE,
    STOCK_CLASSES,
)
from hf_divbias.models.labels import align_head, label_settings
from hf_divbias.models.last_layer import find_last_layer
from hf_divbias.models.sentence import is_sentence_transformer, trained_length, with_prompt

DEFAULT_MAX_LENGTH = 512
Processor: TypeAlias = PreTrainedTokenizerBase | BaseImageProcessor
TWO_TOWERS = ("clip", "siglip", "siglip2")
WITH_OWN_POOLER = (*TWO_TOWERS, *(f"{kind}_vision_model" for kind in TWO_TOWERS), "dinov3_vit", "dinov3_convnext")


def modality_of(name: str) -> str:
    """Return `text` or `image`, after making sure that the model exists and can serve as a backbone."""
    kind = config_of(name).model_type
    if kind in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES or kind in WITH_OWN_POOLER:
        return "image"
    if kind in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        return "text"
    raise UserError(f"The model {name!r} is of the type {kind!r}, which classifies neither text nor images.")


def trained_classes(name: str) -> list[str]:
    """Return a classifier's class names in the order of their ids, or none for a model that is no classifier."""
    config = config_of(name)
    return [config.id2label[index] for index in sorted(config.id2label)] if is_classifier(config) else []


def pools_itself(name: str) -> bool:
    """Say whether the model was trained with a pooling that its stock classifier, if it has one, does not use."""
    config = config_of(name)
    if is_classifier(config):
        return False
    return config.model_type in (*WITH_OWN_POOLER, *ENCODERS_ALONE) or is_sentence_transformer(name)


def load_processor(name: str, max_length: int | None = None) -> Processor:
    """Return the model's tokenizer, with a length limit that is saved along with it, or its image processor."""
    modality = modality_of(name)
    with loading(name):
        if modality == "image":
            processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            vars(processor).pop("image_reading", None)  # It belongs to a trained model, and not to its backbone.
            return processor
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        positions = _positions(config_of(name))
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
    missing = set(report["missing_keys"])
    return model, missing | align_head(model, [config.id2label[index] for index in sorted(config.id2label)], missing)


def classifier_backbone(name: str, labels: Sequence[str]) -> tuple[PreTrainedModel, dict[str, Any], Head | None] | None:
    """Return the stock classifier, how it pools, and its last layer if that was trained for these labels.

    Return None if its logits do not come from one linear layer.
    """
    backbone, missing = load_classifier(name, labels)
    path = find_last_layer(backbone, example_inputs(load_processor(name), modality_of(name)))
    if not path:
        return None
    _neutralise(backbone, missing)
    own_head = None
    if len(trained_classes(name)) == len(labels) and not missing:
        layer = backbone.get_submodule(path)
        own_head = [(layer.weight.detach(), torch.zeros(len(labels)) if layer.bias is None else layer.bias.detach())]
    return backbone, {"pooling": "classifier", "classifier_path": path}, own_head


def config_of(name: str) -> PreTrainedConfig:
    with loading(name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def _positions(config: PreTrainedConfig) -> int | None:
    """Return the most tokens that a model has positions for. XLNet gives -1 for no limit."""
    count = getattr(config, "max_position_embeddings", None) or 0
    return count if count > 0 else None


def is_classifier(config: PreTrainedConfig) -> bool:
    tasks = ("ForSequenceClassification", "ForImageClassification")
    return any(architecture.endswith(tasks) for architecture in config.architectures or ())


def timm_arguments(name: str) -> dict[str, object]:
    """Leave out the `num_classes` that timm saves among a model's arguments: transformers gives it a second time."""
    saved = getattr(config_of(name), "model_args", None)
    return {"model_args": {key: value for key, value in saved.items() if key != "num_classes"}} if saved else {}


def example_inputs(processor: Processor, modality: str) -> dict[str, Tensor]:
    inputs = ["a word"] if modality == "text" else [Image.new("RGB", (224, 224), "grey")]
    return dict(processor(inputs, return_tensors="pt"))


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
