"""From settings to the objects that a Python user would make: the data, the model and the trainer."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PrinterCallback, ProgressCallback, set_seed

from hf_divbias import builders
from hf_divbias.builders.build import build_dataset
from hf_divbias.data.files import FileReader
from hf_divbias.data.layout import ASKED, ROLES
from hf_divbias.data.loading import open_dataset
from hf_divbias.data.rows import Preprocessor
from hf_divbias.data.task import Task, prepare_task
from hf_divbias.errors import UserError, require_choice, suggestion
from hf_divbias.models.backbones import label_settings, load_classifier, load_processor, modality_of, pixel_processor
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.models.toy import ToyConfig, ToyModel, character_tokenizer
from hf_divbias.run.settings import RunSettings, Settings
from hf_divbias.selection.rules import main_selection, selections_among
from hf_divbias.training.base import BaseTrainer

logger = logging.getLogger(__name__)

DEFAULT_BACKBONES = {"image": "timm/resnet50.a1_in1k", "text": "distilbert/distilbert-base-uncased"}
LARGEST_RAW_SIDE = 64

_WITHOUT_BACKBONE = {"none": "image", "toy": "text"}


def load_task(settings: Settings) -> Task:
    """Build, open or read the data, and check it against the model's modality."""
    run, model = settings.run, settings.run.model_name_or_path
    modality = model and (_WITHOUT_BACKBONE.get(model) or modality_of(model))
    given = {role: settings.values[f"{role}_column"] for role in ROLES}
    needs_environment = settings.args.sampling == "environments"
    if run.files:
        reader = FileReader(given, modality, run.encoding, run.skip_bad_rows, quiet=settings.args.disable_tqdm)
        task = _read_files(reader, run.files, needs_environment)
    else:
        task = prepare_task(open_splits(run, settings.args.seed), given, modality, needs_environment)
    if modality and task.modality != modality:
        raise UserError(f"The model {model} reads {modality}, but the column {task.inputs[0]!r} holds {task.modality}.")
    return task


def make_trainer(settings: Settings, task: Task) -> BaseTrainer:
    """Return the method's trainer, with a fresh model."""
    set_seed(settings.args.seed)
    further = _further_rows(settings, task)
    model, processor = _model(settings, task)
    collator = Preprocessor(processor, task.inputs, task.modality)
    rows = task.splits["train"], _validation(settings, task)
    trainer = settings.method.trainer(model, settings.args, collator, *rows, processor, **further)
    if "logging_steps" not in settings.chosen:
        trainer.remove_callback(PrinterCallback)
        if trainer.pop_callback(ProgressCallback):
            trainer.add_callback(_BarOnly)
    return trainer


def open_splits(run: RunSettings, seed: int) -> Any:
    """Return the splits of `run.dataset`, as they come."""
    name = str(run.dataset)
    if name in builders.NAMES:
        return build_dataset(name, run.dataset_options, Path(run.data_root) if run.data_root else None, seed).splits
    if Path(name).expanduser().is_file():
        raise UserError(f"{name} is a file. Give it as --train_file.")
    if not Path(name).expanduser().is_dir() and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise UserError(
            f"The data set {name!r} is not a folder, a Hub id with its namespace (stanfordnlp/snli), or one of: "
            f"{', '.join(builders.NAMES)}.{suggestion(name, builders.NAMES)}"
        )
    return open_dataset(str(Path(name).expanduser()), run.dataset_config_name)


class _BarOnly(ProgressCallback):
    """Shows the latest loss on the bar, in place of a line for each point of the report's curves."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **others: Any) -> None:
        if self.training_bar is not None and "loss" in logs:
            self.training_bar.set_postfix(loss=logs["loss"])


def _read_files(reader: FileReader, files: dict[str, str], needs_environment: bool) -> Task:
    found = {
        split: reader.read(name, "none" if split == "target" else "all", needs_environment and split == "train")
        for split, name in files.items()
    }
    assert reader.layout is not None
    task = prepare_task({split: read.rows for split, read in found.items()}, {**reader.given, **reader.layout.columns})
    left_out = {split: count for split, read in found.items() if (count := len(read.table) - len(read.kept))}
    asked = [split for split, read in found.items() if ASKED in read.table.columns]
    return replace(task, left_out=left_out, bad_rows=reader.left_out, asked=asked)


def _further_rows(settings: Settings, task: Task) -> dict[str, Any]:
    """Return the splits that only some trainers take, as their arguments."""
    args = settings.args
    if settings.run.method == "diverse":
        return {"target_dataset": task.splits.get("target")}
    if settings.run.method != "dfr":
        return {}
    unseen = "validation" if args.backbone_training == "first" and "validation" in task.splits else "train"
    args.dfr_split = args.dfr_split or main_selection(selections_among(task.splits)) or unseen
    require_choice("dfr_split", args.dfr_split, [n for n in task.splits if not n.startswith(("test", "target"))])
    return {"balancing_dataset": task.splits[args.dfr_split]}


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
    heads: dict[str, Any] = {"num_heads": run.num_heads if diverse else 0, "head_hidden_sizes": run.head_hidden_sizes}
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
