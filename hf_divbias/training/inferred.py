"""Environments for rows that have none."""

import logging
from functools import partial

import numpy as np
from datasets import Dataset

from hf_divbias import processes
from hf_divbias.data.columns import Categories
from hf_divbias.errors import UserError
from hf_divbias.heads.control import rare_classes_first
from hf_divbias.training.data import TrainerData
from hf_divbias.training.last_layer import LastLayer
from hf_divbias.training.xrm import Twins

logger = logging.getLogger(__name__)

NAMES = ("shortcut holds", "shortcut fails")

_MOST_ROWS = 20_000  # That the twins learn from, and that are in memory at once.
_FEWEST_ROWS = 4


def infer_environments(data: TrainerData, rows: Dataset, seed: int) -> Categories:
    """Divide the training rows by XRM, on the features of the untrained model. Every process must call this."""
    layer, labels = LastLayer.require(data, rows, "environment_column auto"), data.labels(rows, "train")
    order, failed, twins = rare_classes_first(labels), np.zeros(len(labels), dtype=bool), None
    for start in range(0, len(order), _MOST_ROWS):
        part = np.sort(order[start : start + _MOST_ROWS])
        features = layer.features(rows, part, whole_head=True)
        twins = twins or processes.on_main(partial(Twins.fit, features, labels[part], len(data.classes), seed))
        failed[part] = twins.err(features, labels[part])
    failed = processes.on_main(lambda: failed)
    if min(failed.sum(), (~failed).sum()) < _FEWEST_ROWS:
        raise UserError(
            f"No environments can be inferred: a simple classifier is wrong on {failed.sum():,} of the {len(labels):,} "
            "training rows. A shortcut that never fails in training cannot be found there. Leave out --method and "
            "--environment_column, and give rows from where the model will be used as --target_file."
        )
    logger.info(f"Inferred two environments: the simplest cue fails in {failed.sum():,} of {len(labels):,} rows.")
    return Categories(failed.astype(np.int64), NAMES)
