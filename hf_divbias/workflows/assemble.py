"""From settings to the objects that a Python user would make: the data, the model and the trainer."""

import logging
import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, set_seed

from hf_divbias import builders
from hf_divbias.data.loading import open_dataset
from hf_divbias.data.rows import Preprocessor
from hf_divbias.data.task import Task, prepare_task
from hf_divbias.errors import UserError, suggestion
from hf_divbias.models.backbones import label_settings, load_classifier, load_processor, modality_of, pixel_processor
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.models.toy import ToyConfig, ToyModel, character_tokenizer
from hf_divbias.training.base import BaseTrainer
from hf_divbias.workflows.build import build_dataset
from hf_divbias.workflows.settings import RunSettings, Settings

logger = logging.getLogger(__name__)

DEFAULT_BACKBONES = {"image": "timm/resnet50.a1_in1k", "text": "distilbert/distilbert-base-uncased"}
LARGEST_RAW_SIDE = 64

_WITHOUT_BACKBONE = {"none": "image", "toy": "text"}


def load_task(settings: Settings) -> Task:
    """Build or open the data, and check it against the model's modality."""
    run, model = settings.run, settings.run.model_name_or_path
    modality = model and (_WITHOUT_BACKBONE.get(model) or modality_of(model))
    roles = ("text", "text_pair", "image", "label", "environment", "group")
    given = {role: settings.values[f"{role}_column"] for role in roles}
    task = prepare_task(_splits(run, settings.args.seed), given, modality)
    if modality and task.modality != modality:
        raise UserError(f"The model {model} reads {modality}, but the column {task.inputs[0]!r} holds {task.modality}.")
    sizes = ", ".join(f"{name} {len(rows):,}" for name, rows in task.splits.items())
    logger.info(f"Reading {' and '.join(task.inputs)} into {len(task.classes)} classes. Rows: {sizes}.")
    return task


def make_trainer(settings: Settings, task: Task) -> BaseTrainer:
    """Return the method's trainer, with a fresh model."""
    set_seed(settings.args.seed)
    model, processor = _model(settings, task)
    collator = Preprocessor(processor, task.inputs, task.modality)
    validation = _validation(settings, task)
    return settings.method.trainer(model, settings.args, collator, task.splits["train"], validation, processor)


def _splits(run: RunSettings, seed: int) -> Any:
    name = str(run.dataset)
    if name in builders.NAMES:
        return build_dataset(name, run.dataset_options, Path(run.data_root) if run.data_root else None, seed).splits
    if not Path(name).expanduser().is_dir() and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise UserError(
            f"The data set {name!r} is not a folder, a Hub id with its namespace (stanfordnlp/snli), or one of: "
            f"{', '.join(builders.NAMES)}.{suggestion(name, builders.NAMES)}"
        )
    return open_dataset(str(Path(name).expanduser()), run.dataset_config_name)


def _model(settings: Settings, task: Task) -> tuple[PreTrainedModel, Any]:
    run, diverse = settings.run, settings.run.method == "diverse"
    name = run.model_name_or_path or DEFAULT_BACKBONES[task.modality]
    logger.info(f"Method {run.method}, model {name}, {settings.args.world_size} process(es) on {settings.args.device}.")
    if name == "toy":
        if diverse or settings.args.backbone_training != "joint":
            raise UserError("The toy model has no backbone to put heads on. Use the method irm or erm with it.")
        tokenizer = character_tokenizer(text for column in task.inputs for text in task.splits["train"][column][:])
        return ToyModel(ToyConfig(vocab_size=len(tokenizer), **label_settings(task.classes))), tokenizer
    shape = _pixel_shape(run, task) if name == "none" else None
    processor = pixel_processor(shape) if shape else load_processor(name, run.max_length)
    own_head = diverse or shape or run.head_hidden_sizes or run.pooling != "auto"
    if not own_head and settings.args.backbone_training == "joint":
        return load_classifier(name, task.classes)[0], processor
    heads = {"num_heads": run.num_heads if diverse else 0, "head_hidden_sizes": run.head_hidden_sizes}
    model = MultiHeadModel.from_backbone(name, labels=task.classes, pooling=run.pooling, pixel_shape=shape, **heads)
    return model, processor


def _pixel_shape(run: RunSettings, task: Task) -> tuple[int, int, int]:
    """Take the first image's size if that is small, and one channel if a sample of the images is all grey."""
    train = task.splits["train"]
    images = train[range(0, len(train), 1 + len(train) // 64)][task.inputs[0]]
    width, height = images[0].size
    if run.image_size or max(width, height) > LARGEST_RAW_SIDE:
        width = height = run.image_size or LARGEST_RAW_SIDE
    channels = 1 if all(image.mode in ("1", "L", "LA") for image in images) else 3
    logger.info(f"Heads read {width} × {height} {'grey' if channels == 1 else 'colour'} pixels.")
    return channels, height, width


def _validation(settings: Settings, task: Task) -> Any:
    """Return `validation`. Under early stopping each `validation_X` comes along, to be logged and never judged."""
    splits = {name: rows for name, rows in task.splits.items() if name.startswith("validation")}
    if "validation" not in splits and settings.args.eval_strategy != "no":
        raise UserError("eval_strategy is set, but the data has no split called validation.")
    return splits if settings.values.get("early_stopping", "none") != "none" else splits.get("validation")
