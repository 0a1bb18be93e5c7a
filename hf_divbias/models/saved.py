"""Open a trained classifier as it is."""

import torch
from huggingface_hub import metadata_load
from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer, PreTrainedConfig, PreTrainedModel
from yaml import YAMLError

import hf_divbias.auto  # noqa: F401
from hf_divbias.errors import UserError
from hf_divbias.models.checkpoints import Processor, load_processor, loading, modality_of, timm_arguments
from hf_divbias.models.encoder import STOCK_CLASSES
from hf_divbias.models.multi_head import MultiHeadConfig, MultiHeadModel
from hf_divbias.models.sentence import optional_file

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def load_trained(name: str, use_cpu: bool = False) -> tuple[PreTrainedModel, Processor]:
    """Return a stock or exported classifier, or a run's heads, ready to predict, and its processor."""
    with loading(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type.startswith("hf_divbias"):
            modality = getattr(config, "modality", "text")
            reader = AutoTokenizer if modality == "text" else AutoImageProcessor
            processor = reader.from_pretrained(name, trust_remote_code=False)
        else:
            modality, processor = modality_of(name), load_processor(name)
        loader = MultiHeadModel if isinstance(config, MultiHeadConfig) else STOCK_CLASSES[modality]
        options = {"trust_remote_code": False, "output_loading_info": True, "dtype": torch.float32}
        options["disable_mmap"] = (
            loader is MultiHeadModel
        )  # `select` replaces that file, and Windows refuses if mapped.
        model, report = loader.from_pretrained(name, **options, **timm_arguments(name))
    if report["missing_keys"]:
        raise UserError(f"{name!r} is no trained classifier: it lacks {min(report['missing_keys'])}. Train it first.")
    if getattr(model.config, "problem_type", None) not in (None, "single_label_classification"):
        raise UserError(f"{name!r} is a model for {model.config.problem_type}, and does not give one class to a row.")
    if modality == "image" and _image_reading(name, config) == "on_white":
        processor.image_reading = "on_white"
    return model.to("cpu" if use_cpu else DEVICE).eval(), processor


def _image_reading(name: str, config: PreTrainedConfig) -> str:
    """Return how the model's training images were read. Exports of format 1 do not say, and laid them on white."""
    if hasattr(config, "image_reading"):
        return config.image_reading
    card = optional_file(name, "README.md")
    try:
        tags = ((card and metadata_load(card)) or {}).get("tags") or ()
    except (ValueError, YAMLError):  # No card of ours.
        tags = ()
    return "on_white" if "hf-divbias" in tags else "pipeline"
