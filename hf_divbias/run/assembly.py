"""Build the model, its trainer and the trainer's callbacks from a run's settings."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import ClassLabel, Dataset
from transformers import PreTrainedModel, PrinterCallback, ProgressCallback, TrainerCallback, set_seed

from hf_divbias import processes
from hf_divbias.data.labels import match_labels
from hf_divbias.data.roles import Role
from hf_divbias.data.rows import Preprocessor, Processor, require_usable_images, sample_indices
from hf_divbias.data.task import LABELS, Task
from hf_divbias.data.truncation import cut_note, set_truncation_side
from hf_divbias.errors import UserError
from hf_divbias.features.store import FeatureStore
from hf_divbias.models.checkpoints import (
    load_classifier,
    load_processor,
    modality_of,
    pixel_processor,
    pools_itself,
    trained_classes,
    unusable_head,
)
from hf_divbias.models.labels import label_settings, name_classes
from hf_divbias.models.lora import as_checkpoint
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.models.toy import ToyConfig, ToyModel, character_tokenizer
from hf_divbias.run.backbones import NAME_READER, default_backbone, default_behind, language_notes, require_readable
from hf_divbias.run.begun import stored_model, stored_side
from hf_divbias.run.long_texts import Side, choose_side
from hf_divbias.settings.declarations import RunSettings
from hf_divbias.settings.resolve import Settings
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.diversity import DiversityTrainer

logger = logging.getLogger(__name__)

LARGEST_RAW_SIDE = 64

_WITHOUT_BACKBONE = {"none": "image", "toy": "text"}


def modality_wanted(run: RunSettings) -> str | None:
    """Return `text` or `image` for the model that the user named, or None if they named none."""
    name = checkpoint_of(run)
    return modality_of(name) if name else _WITHOUT_BACKBONE.get(run.model_name_or_path or "")


def with_model_classes(run: RunSettings, task: Task) -> tuple[Task, list[str]]:
    """Number and spell the classes as the user's classifier does. If its head does not fit them, return a note."""
    if "train" not in task.splits:  # Its classes are the model's already.
        return task, []
    if isinstance(run.class_names, dict) and any(run.class_names.values()):
        raise UserError("Descriptions in class_names are for a run with no training rows. Leave out one of the two.")
    name = checkpoint_of(run)
    trained, reason = (trained_classes(name), unusable_head(name)) if name else ([], None)
    if reason and not run.class_names:
        return task, [_backbone_only(reason)]
    if not trained and run.class_names:
        raise UserError(
            f"Beside training rows, --class_names needs a trained classifier. {reason or 'The model is none'}."
        )
    names = list(run.class_names or trained)
    ids = match_labels(task.classes, names)
    if not trained or (names == task.classes and len(names) == len(trained)):
        return task, []
    if len(names) != len(trained) or sorted(ids.values()) != list(range(len(names))) or len(ids) < len(task.classes):
        theirs, ours = _listed(trained), _listed(task.classes)
        if run.class_names:
            raise UserError(f"--class_names must name your classes ({ours}) in the order of the model's ({theirs}).")
        note = _backbone_only(f"It was trained for the classes {theirs}, and yours are {ours}")
        if len(trained) == len(task.classes):
            note += " If they mean the same, give your names in its order with --class_names to keep its head."
        return task, [note]
    lookup, splits = np.array([ids[own] for own in task.classes]), dict(task.splits)
    for split, rows in splits.items():
        if LABELS in rows.column_names:
            labels = lookup[rows.with_format("arrow")[LABELS].to_numpy()]
            splits[split] = rows.remove_columns(LABELS).add_column(LABELS, labels, feature=ClassLabel(names=names))
    return replace(task, splits=splits, classes=list(names)), []


def control_notes(settings: Settings, trainer: BaseTrainer) -> list[str]:
    """Return a note if the user's classifier fits the classes, but will not be the control."""
    run, name = settings.run, checkpoint_of(settings.run)
    if not name or not trained_classes(name):
        return []
    if not isinstance(trainer.data.model, MultiHeadModel):
        return [f"--method {run.method} trains the model's weights further, so the control is not the model as given."]
    return [_backbone_only(reason)] if (reason := lost_head_reason(settings, trainer)) else []


def lost_head_reason(settings: Settings, trainer: BaseTrainer) -> str | None:
    """Say why the head of the user's classifier is not the control of a `MultiHeadModel`, if it is not."""
    run, training = settings.run, settings.args.backbone_training
    reasons = {
        f"--pooling {run.pooling} gives other features than its head reads": run.pooling not in ("auto", "classifier"),
        "--head_hidden_sizes asks for a head of another shape": run.head_hidden_sizes,
        f"--method {run.method} fits a new head": not settings.method.pooled,
        f"--backbone_training {training} changes the features that its head reads": training != "frozen",
        "Its head is incomplete, or does not end in one linear layer": trainer.data.model.own_head is None,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _backbone_only(reason: str) -> str:
    return f"The model serves as a backbone only, and its own head is not kept. {reason}."


def _listed(classes: list[str]) -> str:
    return ", ".join(classes) if len(classes) <= 20 else f"{', '.join(classes[:3])} and {len(classes) - 3:,} more"


def checkpoint_of(run: RunSettings) -> str | None:
    """Return the pretrained model that the user named, if any, with an adapter merged into its base."""
    name = run.model_name_or_path
    return as_checkpoint(name) if name and name not in _WITHOUT_BACKBONE else None


def make_trainer(settings: Settings, task: Task) -> BaseTrainer:
    """Return the method's trainer, with a fresh model."""
    for name, split in task.splits.items() if task.modality == "image" else ():
        require_usable_images(split, task.inputs[0], name)
    set_seed(settings.args.seed)
    further = settings.method.trainer.further_splits(settings.args, task.splits)
    stored = processes.on_main(lambda: stored_model(settings))
    name = _backbone(settings.run, task, stored)
    model, processor = _model(settings, task, name, resumed=stored is not None)
    collator = Preprocessor(processor, task.inputs, task.modality)
    rows = task.splits.get("train"), _validation(settings, task)
    trainer = settings.method.trainer(model, settings.args, collator, *rows, processor, **further)
    if task.modality == "text" and name != "toy":
        side = _truncation_side(settings, task, trainer, name, stored)
        set_truncation_side(processor, side.name)
        processor.truncation_reason = side.reason
    if "logging_steps" not in settings.chosen:
        trainer.remove_callback(PrinterCallback)
        if trainer.pop_callback(ProgressCallback):
            trainer.add_callback(_BarOnly)
    return trainer


def text_notes(settings: Settings, task: Task, trainer: BaseTrainer) -> list[str]:
    """Return notes on the language of the texts, and on those that the trainer's tokenizer cuts."""
    if task.modality != "text":
        return []
    run, tokenizer = settings.run, trainer.processing_class
    name = _backbone(run, task, processes.on_main(lambda: stored_model(settings)))
    notes = [] if name == "toy" else language_notes(name, bool(run.model_name_or_path), tokenizer, task)
    if cut := cut_note(tokenizer, task.splits, task.inputs):
        notes.append(f"{cut} {getattr(tokenizer, 'truncation_reason', '')}".rstrip())
    return notes


def _backbone(run: RunSettings, task: Task, stored: Path | None) -> str:
    if run.model_name_or_path:
        return run.model_name_or_path
    if task.modality == "image" and "train" not in task.splits:
        return NAME_READER
    if stored:
        return processes.on_main(lambda: default_behind(stored, task))
    return default_backbone(task.modality, task.inputs, task.splits)


def _truncation_side(settings: Settings, task: Task, trainer: BaseTrainer, name: str, stored: Path | None) -> Side:
    """A run that is resumed keeps its side, and so does a user's classifier that is the control."""
    args, model, own = settings.args, trainer.data.model, trainer.processing_class.truncation_side
    if stored:
        return Side(processes.on_main(lambda: stored_side(stored)) or own)
    if getattr(model, "own_head", None) and not control_notes(settings, trainer):
        return Side(own)

    def make_store() -> FeatureStore:
        encoder = model
        if not isinstance(model, MultiHeadModel):
            with torch.random.fork_rng(devices=[]):
                source = checkpoint_of(settings.run) or name
                encoder = MultiHeadModel.from_backbone(source, labels=task.classes, num_heads=0, pooling="mean")
        return FeatureStore(encoder.to(args.device), args.eval_batch_size, args.feature_precision, args.disable_tqdm)

    return choose_side(task, trainer.data_collator, make_store)


class _BarOnly(ProgressCallback):
    """Shows the latest loss on the progress bar, instead of printing a line for each logged step."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **others: Any) -> None:
        if self.training_bar is not None and "loss" in logs:
            self.training_bar.set_postfix(loss=logs["loss"])


def _model(settings: Settings, task: Task, name: str, resumed: bool) -> tuple[PreTrainedModel, Processor]:
    run, diverse = settings.run, settings.method.pooled
    logger.info(f"Method {run.method}, model {name}, {settings.args.world_size} process(es) on {settings.args.device}.")
    if name == "toy":
        if diverse or settings.args.backbone_training != "joint":
            raise UserError("The toy model has no backbone to put heads on. Use the method irm or erm with it.")
        tokenizer = character_tokenizer(text for column in task.inputs for text in task.splits["train"][column][:])
        return ToyModel(ToyConfig(vocab_size=len(tokenizer), **label_settings(task.classes))), tokenizer
    name = checkpoint_of(run) or name
    shape = _pixel_shape(run, task) if name == "none" else None
    processor = pixel_processor(shape) if shape else load_processor(name, run.max_length)
    if task.modality == "text" and not resumed:
        require_readable(run.model_name_or_path or name, processor, task)
    own_head = diverse or shape or run.head_hidden_sizes or run.pooling != "auto" or pools_itself(name)
    # Under its own names, a trained head is kept.
    labels = (run.class_names and run.model_name_or_path and trained_classes(name)) or task.classes
    if not own_head and settings.args.backbone_training == "joint":
        return _renamed(load_classifier(name, labels)[0], task.classes), processor
    count = run.num_heads if issubclass(settings.method.trainer, DiversityTrainer) else 0
    heads: dict[str, Any] = {"num_heads": count, "head_hidden_sizes": run.head_hidden_sizes}
    model = MultiHeadModel.from_backbone(name, labels=labels, pooling=run.pooling, pixel_shape=shape, **heads)
    if not run.model_name_or_path:  # The user did not ask for a default backbone's own head.
        model.own_head = None
    return _renamed(model, task.classes), processor


def _renamed(model: PreTrainedModel, classes: list[str]) -> PreTrainedModel:
    for config in (model.config, getattr(model.config, "backbone_config", None)):
        if (
            config is not None
            and len(config.id2label) == len(classes)
            and (config is model.config or model.config.classifier_path)
        ):
            name_classes(config, classes)
    return model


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


def _validation(settings: Settings, task: Task) -> Dataset | dict[str, Dataset] | None:
    """Return `validation`. Under early stopping each `validation_X` comes along, to be logged and never judged."""
    splits = {name: task.splits[name] for name in Role.VALIDATION.among(task.splits)}
    if "validation" not in splits and settings.args.eval_strategy != "no":
        raise UserError("eval_strategy is set, but the data has no split called validation.")
    return splits if settings.values.get("early_stopping", "none") != "none" else splits.get("validation")


_POINTS, _TRACKED_ROWS, _MAPPED_ROWS = 25, 4096, 512


class HeadTracker(TrainerCallback):
    """Logs the heads' accuracies to the trainer's history, for plots. They are never used to choose a head."""

    def __init__(self, trainer: BaseTrainer, task: Task) -> None:
        if not isinstance(trainer, DiversityTrainer) or not trainer.data.cached:
            raise UserError("head_figures needs the method diverse, with backbone_training frozen or first.")
        self.data, self.pool = trainer.data, trainer.pool
        names = Role.TEST.among(task.splits)
        self.splits = {name: task.splits[name] for name in names or {"validation"} & {*task.splits} or ["train"]}
        self.labels = {name: self.data.labels(rows, name) for name, rows in self.splits.items()}
        trainer.add_callback(self)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        step, steps = state.global_step, state.max_steps
        if step == 1 or step * _POINTS // steps > (step - 1) * _POINTS // steps:
            state.log_history.append({"step": step, "head_accuracy": {n: self._accuracies(n) for n in self.splits}})

    def draw(self, history: list[dict], folder: Path) -> None:
        """Write the curves and, for raw pixels, the gradient maps."""
        from hf_divbias.reporting import figures  # Other runs need not wait for matplotlib.

        figures.write_curves(history, folder)
        if self.data.model.backbone is None and not self.data.model.config.token_heads:
            sample = [self._sample(name, _MAPPED_ROWS // len(self.splits) + 1)[0] for name in self.splits]
            figures.write_maps(self.data.model, np.concatenate(sample), folder)

    def _sample(self, name: str, most: int) -> tuple[np.ndarray, np.ndarray]:
        indices = sample_indices(len(self.labels[name]), most)
        return self.data.features(self.splits[name], name)[indices], self.labels[name][indices]

    def _accuracies(self, name: str) -> list[float]:
        features, labels = self._sample(name, _TRACKED_ROWS)
        return (self.pool.predict(features).heads[: 1 + self.pool.num_diverse] == labels).mean(1).round(4).tolist()
