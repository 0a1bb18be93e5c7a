"""How a trainer divides its training rows: by environment, given or inferred, or by group."""

import copy
import logging
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from safetensors.numpy import load_file, save_file

from hf_divbias.data.columns import (
    Categories,
    asks_to_infer,
    column_names,
    find_column,
    named,
    read_categories,
    require_column,
)
from hf_divbias.training.inferred import NAMES, infer_environments
from hf_divbias.training.saving import SavingTrainer

logger = logging.getLogger(__name__)

_INFERRED, _PROBLEM = "environments.safetensors", "inference_problem.txt"


class StrataTrainer(SavingTrainer):
    """The part of `BaseTrainer` that knows the environments and groups of the training rows.

    Attributes:
        inferred: The environments, once `train` has inferred them.
        inference_problem: If `train` could infer no usable environments, a sentence on why. It then trains plainly.
        held_out: A mask of the training rows that no batch may hold.
    """

    args: Any
    train_dataset: Dataset
    inferred: Categories | None = None
    inference_problem: str | None = None
    held_out: np.ndarray | None = None

    def study_rows(self, checkpoint: str | None) -> None:
        """Infer the environments before training starts, if that is asked for, or read them from the checkpoint."""
        if not self.infers_environments or (self.inferred and not checkpoint):
            return
        found = (
            _read(Path(checkpoint)) if checkpoint else infer_environments(self.data, self.train_dataset, self.args.seed)
        )
        if isinstance(found, Categories):
            self.inferred = found
            return
        logger.warning(f"{found} Training goes on without environments.")
        self.inference_problem, self.args = found, copy.copy(self.args)
        self.drop_environments()

    def drop_environments(self) -> None:
        """Turn off all that needs environments. `args` is this trainer's own copy by now."""
        self.args.sampling, self.args.backbone_sampling = "shuffled", None

    def save_method_state(self, checkpoint: Path) -> None:
        if self.inferred is not None:
            save_file({"codes": self.inferred.codes}, checkpoint / _INFERRED)
        if self.inference_problem:
            (checkpoint / _PROBLEM).write_text(self.inference_problem, encoding="utf-8")

    @property
    def uses_environments(self) -> bool:
        """Whether the training rows' environments or groups bear on the model."""
        return self.args.sampling != "shuffled"

    @property
    def infers_environments(self) -> bool:
        """Whether `train` is to infer them. It then keeps them in `inferred`."""
        name = self.args.environment_column
        return self.uses_environments and asks_to_infer(name) and not named(name, column_names(self.train_dataset))

    def training_environments(self) -> Categories:
        """Return each training row's environment. Until those are inferred, the rows take turns."""
        rows = self.train_dataset
        if self.infers_environments:
            return self.inferred or Categories(np.arange(len(rows)) % 2, NAMES)
        column = require_column("environment", column_names(rows), self.args.environment_column)
        return read_categories(rows, column).complete(column, "train")

    def training_groups(self) -> Categories:
        """Return each training row's label × group. Inferred environments take the place of any group column."""
        rows, labels = self.train_dataset, self.data.labels(self.train_dataset, "train")
        if self.infers_environments:
            return Categories(labels, tuple(self.data.classes)).crossed(self.training_environments())
        find_column("group", column_names(rows), self.args.group_column)
        return self.data.groups(rows, labels)

    def strata(self) -> np.ndarray:
        """Return, for each training row, the stratum that sampling balances, after checking the columns."""
        args, rows = self.args, self.train_dataset
        self.data.rows(rows)
        if args.sampling == "shuffled":
            return np.zeros(len(rows), dtype=np.int8)
        if args.sampling == "groups":
            return self.training_groups().codes
        self.environments = self.training_environments()
        # Inferred environments may differ widely in their classes, so each is drawn class by class.
        return self.training_groups().codes if self.inferred else self.environments.codes

    def drawn_strata(self) -> np.ndarray:
        """Return `strata`, with -1 for the rows that are held out."""
        return self.strata() if self.held_out is None else np.where(self.held_out, -1, self.strata())

    def batch_strata(self, strata: np.ndarray) -> np.ndarray | None:
        """Return the number for each training row that the loss is to see: by default its environment, if balanced."""
        return self.environments.codes if self.args.sampling == "environments" else None


def _read(checkpoint: Path) -> Categories | str:
    if (checkpoint / _PROBLEM).exists():
        return (checkpoint / _PROBLEM).read_text(encoding="utf-8")
    return Categories(load_file(checkpoint / _INFERRED)["codes"], NAMES)
