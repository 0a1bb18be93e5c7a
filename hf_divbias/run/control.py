"""The plain control of a method that makes one model."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import fields, replace

import numpy as np
from datasets import Dataset

from hf_divbias.data.task import Task
from hf_divbias.models.values import all_logits
from hf_divbias.run.assembly import make_trainer
from hf_divbias.settings.resolve import Settings
from hf_divbias.storage.folder import RunFolder
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.irm import ERM
from hf_divbias.training.irm_config import IRMConfig

logger = logging.getLogger(__name__)


def control_logits(
    trainer: BaseTrainer, settings: Settings, task: Task, scored: Mapping[str, Dataset], folder: RunFolder
) -> dict[str, np.ndarray]:
    """Return the control's logits for these rows, (rows, classes). Every process must call this.

    Unless training gave the control along the way, it is trained now, on the same rows for as many updates.
    """
    twin = trainer.plain_twin()
    if twin is None:
        logger.info("Training the plain control. --control false leaves it out.")
        plain = _plain_settings(trainer, settings, folder)
        trainer.optimizer = None
        trainer.accelerator.free_memory()
        trainer = make_trainer(plain, task)
        trainer.train(bool(settings.args.resume_from_checkpoint))
    with twin or nullcontext():
        values = {name: trainer.data.values(rows, name) for name, rows in scored.items()}
        return {name: all_logits(trainer.data.model, own)[:, 0].numpy() for name, own in values.items()}


def _plain_settings(trainer: BaseTrainer, settings: Settings, folder: RunFolder) -> Settings:
    """Environments that the user gave are balanced as they were for IRM. Anything else is shuffled."""
    values = {one.name: settings.values[one.name] for one in fields(IRMConfig) if one.name in settings.values}
    balanced = isinstance(trainer.args, IRMConfig) and trainer.args.sampling == "environments" and not trainer.inferred
    values["sampling"] = "environments" if balanced else "shuffled"
    values["max_steps"] = trainer.state.max_steps or trainer.args.max_steps  # DFR makes no update.
    values |= {"output_dir": str(folder.control), "push_to_hub": False, "report_to": "none", **ERM.fixed}
    return replace(settings, method=ERM, run=replace(settings.run, method="erm"), args=IRMConfig(**values))
