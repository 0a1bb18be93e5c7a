"""The teacher of a user's own classifier: a second pool of heads, on a pretrained backbone.

A fine-tuned model's last features hold little but its training task, so a new last layer can seldom repair it.
"""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from hf_divbias.data.rows import sample_indices
from hf_divbias.data.task import Task
from hf_divbias.disk import staged
from hf_divbias.errors import UserError, first_line
from hf_divbias.heads.control import rare_classes_first
from hf_divbias.heads.imitation import imitation
from hf_divbias.heads.pool import Pool
from hf_divbias.hub.export import save_model
from hf_divbias.models.checkpoints import modality_of
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.reporting.gather import gather
from hf_divbias.run.assembly import make_trainer
from hf_divbias.run.backbones import default_backbone
from hf_divbias.run.state import RunState
from hf_divbias.settings.resolve import Settings
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.inputs import save_inputs
from hf_divbias.storage.rows import StoredRows
from hf_divbias.training.adapt import ADAPT, AdaptTrainer

logger = logging.getLogger(__name__)

_MOST_KEPT_ROWS, _MOST_IMITATED_ROWS = 1500, 2000  # Of the training rows; and of them and of the target rows each.


def teacher_trainer(settings: Settings, task: Task, student: object) -> AdaptTrainer | None:
    """Return the trainer of a teacher, if the control is the user's own and labels are to adapt it.

    There is none after a repair by name, since fine-tuning on the training rows would bring the cue back.
    """
    run = settings.run
    if not (run.fine_tune and isinstance(student, AdaptTrainer) and student.own_head() and student.args.automatic):
        return None
    if student.args.ignores:
        return None
    name = run.teacher or default_backbone(task.modality, task.inputs, task.splits)
    pretrained = replace(run, method="adapt", model_name_or_path=name, class_names=[], pooling="auto")
    args = copy.copy(settings.args)
    args.resume_from_checkpoint = None  # Any checkpoints in the folder are the student's.
    try:
        if modality_of(name) != task.modality:
            raise UserError(f"The teacher {name} does not read {task.modality}.")
        logger.info("The teacher, which your classifier may learn from once there are labels:")
        trainer = make_trainer(
            replace(settings, method=ADAPT, args=args, run=replace(pretrained, max_length=None)), task
        )
    except UserError as error:
        if run.teacher:
            raise
        logger.warning(
            f"Warning: labels will change only the last layer, since there is no teacher. {first_line(error)} "
            "Name a pretrained backbone that is at hand with --teacher."
        )
        return None
    assert isinstance(trainer, AdaptTrainer)
    trainer.data.model.own_head = None
    return trainer


def fit_teacher(trainer: AdaptTrainer, task: Task, keys: Mapping[str, np.ndarray]) -> StoredRows:
    """Fit the teacher's heads, and return its training and target features. Every process must call this."""
    trainer.train()
    needed = replace(task, splits={name: rows for name, rows in task.splits.items() if name in ("train", "target")})
    rows = gather(trainer.data, trainer.pool, needed, keys, len(keys["train"]))[0]
    return replace(rows, precision=trainer.data.store.precision if trainer.data.store else "float32")


def store_teacher(run: RunState, trainer: AdaptTrainer, rows: StoredRows, task: Task) -> None:
    """Add the user's classifier to the teacher's candidates, and write all that fine-tuning will need."""
    pool = Pool(trainer.bare_model(), trainer.provenance())
    samples = {name: sample_indices(len(split.keys), _MOST_IMITATED_ROWS) for name, split in rows.splits.items()}
    features, own = (
        np.vstack([kept.splits[name].values[indices] for name, indices in samples.items()]) for kept in (rows, run.rows)
    )
    pool.add("imitation", {"given": imitation(features, run.pool.logits_of_rows(CONTROL, own))})
    with staged(run.folder.teacher) as draft:
        draft.mkdir()
        save_model(pool.model, trainer.processing_class, RunFolder(draft).heads)
        rows.save(RunFolder(draft).rows, rows.splits)
        _save_inputs(run, task, draft)


def store_inputs(run: RunState, task: Task) -> None:
    """Write the rows that distillation needs, for a run whose teacher would be one of its own heads."""
    with staged(run.folder.teacher) as draft:
        draft.mkdir()
        _save_inputs(run, task, draft)


def _save_inputs(run: RunState, task: Task, draft: Path) -> None:
    for name, split in run.rows.splits.items():
        if split.labels is not None and name != "selection":
            indices = rare_classes_first(split.labels)[:_MOST_KEPT_ROWS] if name == "train" else None
            indices = np.arange(len(split.keys)) if indices is None else indices
            save_inputs(draft / f"{name}.parquet", task.splits[name], task.inputs, indices)
