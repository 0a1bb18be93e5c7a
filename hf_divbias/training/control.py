"""The plainly trained control of a method that makes one model."""

import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from hf_divbias.models.values import all_logits
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.irm import ERM
from hf_divbias.training.irm_config import IRMConfig

logger = logging.getLogger(__name__)


def control_logits(
    trainer: BaseTrainer,
    splits: Mapping[str, Dataset],
    settings: Mapping[str, object],
    folder: Path,
    make_trainer: Callable[[IRMConfig], BaseTrainer],
) -> dict[str, np.ndarray]:
    """Return the control's logits for each split, (rows, classes). Every process must call this.

    Unless `trainer` gave the control along the way, it is trained now in `folder`, on the same rows for as many
    updates. `settings` are the run's, and `make_trainer` gives a trainer with a fresh model.
    """
    twin = trainer.plain_twin()
    if twin is None:
        logger.info("Training the plain control. --control false leaves it out.")
        args, resume = _plain_config(trainer, settings, folder), bool(trainer.args.resume_from_checkpoint)
        trainer.optimizer = None
        trainer.accelerator.free_memory()
        trainer = make_trainer(args)
        trainer.train(resume)
    with twin or nullcontext():
        values = {name: trainer.data.values(rows, name) for name, rows in splits.items()}
        return {name: all_logits(trainer.data.model, own)[:, 0].numpy() for name, own in values.items()}


def _plain_config(trainer: BaseTrainer, settings: Mapping[str, object], folder: Path) -> IRMConfig:
    """Environments that the user gave are balanced as they were for IRM. In all other cases the rows are shuffled."""
    values: dict[str, Any] = {one.name: settings[one.name] for one in fields(IRMConfig) if one.name in settings}
    balanced = isinstance(trainer.args, IRMConfig) and trainer.args.sampling == "environments" and not trainer.inferred
    values["sampling"] = "environments" if balanced else "shuffled"
    values["max_steps"] = trainer.state.max_steps or trainer.args.max_steps  # DFR makes no update.
    values |= {"output_dir": str(folder), "push_to_hub": False, "report_to": "none", **ERM.fixed}
    return IRMConfig(**values)
