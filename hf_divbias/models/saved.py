"""Open a trained classifier as it is."""

import torch
from transformers import PreTrainedModel

import hf_divbias.auto  # noqa: F401
from hf_divbias.errors import UserError
from hf_divbias.models.checkpoints import config_of, load_processor, load_weights, loading, modality_of, unusable_head
from hf_divbias.models.encoder import STOCK_CLASSES
from hf_divbias.models.files import Processor, read_processor
from hf_divbias.models.lora import as_checkpoint
from hf_divbias.models.multi_head import MultiHeadConfig, MultiHeadModel
from hf_divbias.models.tokenizer import sees_padding, set_max_length, share_pad_token

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def load_trained(name: str, use_cpu: bool = False, max_length: int | None = None) -> tuple[PreTrainedModel, Processor]:
    """Return a stock or exported classifier, or a run's heads, ready to predict, and its processor."""
    source = as_checkpoint(name)
    if reason := unusable_head(source):
        raise UserError(f"{name!r} cannot serve as a classifier. {reason}. `train` can use it as a backbone.")
    config = config_of(source)
    is_ours, backbone = config.model_type.startswith("hf_divbias"), getattr(config, "backbone_config", None) or config
    modality = getattr(config, "modality", "text") if is_ours else modality_of(source)
    with loading(name):
        processor = read_processor(source, modality) if is_ours else load_processor(source)
    if isinstance(config, MultiHeadConfig):  # `select` replaces that file, which Windows refuses while it is mapped.
        model, missing = load_weights(source, MultiHeadModel, disable_mmap=True)
    else:
        model, missing = load_weights(source, STOCK_CLASSES[modality])
    if missing:
        raise UserError(
            f"{name!r} is no trained classifier: it lacks {min(missing)} in the shape that its config.json gives. "
            "Train it first."
        )
    if modality == "text":
        processor.sees_padding = sees_padding(backbone)
        if not is_ours:
            share_pad_token(processor, model.config)
        if max_length is not None:
            set_max_length(processor, backbone, max_length)
    elif hasattr(config, "image_reading"):
        processor.image_reading = config.image_reading
    return model.to("cpu" if use_cpu else DEVICE).eval(), processor
