"""Start a run that has no training rows: from the user's classifier, or from the names of the classes.

Either gives a control. The target rows with its answers then stand in for the training rows, so that all later steps
find what they expect. The stand-ins have ids of their own, and are never scored.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from datasets import ClassLabel, Dataset

from hf_divbias import processes
from hf_divbias.data.task import LABELS, Task
from hf_divbias.errors import UserError
from hf_divbias.features.affine import Affine
from hf_divbias.heads.names import name_head
from hf_divbias.models.checkpoints import pools_itself, trained_classes, unusable_head
from hf_divbias.models.names import class_texts, has_meaning, require_text_tower, text_tower_features
from hf_divbias.run.assembly import checkpoint_of, lost_head_reason
from hf_divbias.settings.classes import described_classes
from hf_divbias.settings.resolve import Settings
from hf_divbias.training.adapt import AdaptTrainer
from hf_divbias.training.base import BaseTrainer

_LEAST_TARGET_ROWS = 2
_FEW_ROWS_PER_CLASS = 5


@dataclass(frozen=True)
class Start:
    """What a run without training rows starts from.

    Attributes:
        classes: Each one's description, which may be empty, by its name.
        from_model: Whether the control is the user's classifier.
    """

    classes: dict[str, str]
    from_model: bool

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        """Return None for a run that has training rows."""
        if settings.has_training_rows:
            return None
        run, name = settings.run, checkpoint_of(settings.run)
        trained = trained_classes(name) if name else []
        if not run.class_names:
            if not trained:
                reason = (name and unusable_head(name)) or "It is no trained classifier"
                raise UserError(
                    f"The model {run.model_name_or_path} cannot start a run alone. {reason}. Give the classes with "
                    "--class_names, or labelled rows with --train_file."
                )
            return cls(dict.fromkeys(trained, ""), from_model=True)
        classes = described_classes(run.class_names, run.exact_labels)
        if trained and len(trained) != len(classes):
            raise UserError(
                f"--class_names has {len(classes):,} names, but {run.model_name_or_path} has {len(trained):,} classes "
                f"({', '.join(trained[:20])}). Name those in their order, or leave out --model_name_or_path to start "
                "from the names alone."
            )
        return cls(classes, from_model=bool(trained))

    def check(self, settings: Settings, task: Task, keys: Mapping[str, np.ndarray]) -> list[str]:
        """Refuse rows and backbones that this start cannot work with, and return notes on it."""
        if (rows := len(np.unique(keys["target"]))) < _LEAST_TARGET_ROWS:
            raise UserError("The target has only one different row. With no training rows, give a few hundred.")
        if self.from_model:
            return ["The descriptions of the classes are not used, since your classifier is the start."] * any(
                self.classes.values()
            )
        if len(task.inputs) == 2:
            raise UserError(
                f"The names of classes cannot be matched with pairs of texts ({', '.join(task.inputs)}). Read one text "
                "with --text_pair_column none, or give a trained classifier or --train_file."
            )
        notes, name = [], checkpoint_of(settings.run)
        if task.modality == "image" and settings.run.pooling != "auto":
            raise UserError("Images match the names of classes only as the model pools them. Leave out --pooling.")
        if task.modality == "image" and name:
            require_text_tower(name)
        elif name and not pools_itself(name):
            notes.append(f"{name} is no sentence encoder, so it may match texts with the names badly.")
        if empty := [name for name, description in self.classes.items() if not description and not has_meaning(name)]:
            notes.append(
                f"These names say nothing about their classes, so only labels can teach them: {', '.join(empty[:10])}. "
                f'Describe each, as in --class_names "{empty[0]}: what it stands for".'
            )
        if rows < _FEW_ROWS_PER_CLASS * len(self.classes):
            notes.append(f"The names are matched with only {rows:,} target rows. A few hundred give a better start.")
        return notes

    def require_head(self, settings: Settings, trainer: BaseTrainer) -> None:
        """Refuse a classifier whose own head cannot be the control, since nothing else could."""
        if self.from_model and (reason := lost_head_reason(settings, trainer)):
            raise UserError(f"With no training rows the model's own head is needed, and it cannot be kept. {reason}.")

    def with_stand_ins(
        self, trainer: BaseTrainer, teacher: AdaptTrainer | None, task: Task, keys: Mapping[str, np.ndarray]
    ) -> tuple[Task, dict[str, np.ndarray]]:
        """Give the trainers the control's answers on the target as training rows. Every process must call this."""
        assert isinstance(trainer, AdaptTrainer)
        target = task.splits["target"]
        own = trainer.own_head()
        names = None if own else self._name_features(trainer, task)
        features = trainer.data.values(target, "target")
        control = Affine.of(own or []) if names is None else name_head(names, features)
        answers = control(features).argmax(1)
        rows = target.select_columns(list(task.inputs))
        rows = rows.add_column(LABELS, answers, feature=ClassLabel(names=task.classes))
        trainer.take_stand_ins(rows, None if own else control.layers())
        if teacher:
            teacher.take_stand_ins(rows)
        return replace(task, splits={"train": rows, **task.splits}), {"train": ~keys["target"], **keys}

    def _name_features(self, trainer: AdaptTrainer, task: Task) -> np.ndarray:
        """Return each class's mean over the templates, (classes, features)."""
        texts, backbone = class_texts(self.classes, task.modality), trainer.data.model.config.base_model
        if task.modality == "image":
            names = processes.on_main(lambda: text_tower_features(backbone, texts))
        else:
            names = trainer.data.values(Dataset.from_dict({task.inputs[0]: texts}), "the class names")
        return names.reshape(-1, len(self.classes), names.shape[1]).mean(0)
