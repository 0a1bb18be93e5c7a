"""Score a classifier on a user's labelled rows."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from datasets import Dataset
from sklearn.metrics import roc_auc_score
from torch import Tensor

from hf_divbias.data.columns import require_column
from hf_divbias.data.files import Data, FileReader, FileRows, UnknownLabelError
from hf_divbias.data.layout import ASKED
from hf_divbias.data.roles import Role
from hf_divbias.data.rows import row_keys
from hf_divbias.data.spelling import value_key
from hf_divbias.errors import UserError
from hf_divbias.features.inference import BATCH_SIZE, Inference
from hf_divbias.metrics.scores import Ranking, SplitScores, Transfer, find_threshold, log_odds, score_logits
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.models.saved import load_trained
from hf_divbias.models.values import logit_blocks
from hf_divbias.prediction.classifier import Classifier
from hf_divbias.settings.loading import labels_and_groups
from hf_divbias.storage.rows import StoredRows

logger = logging.getLogger(__name__)


def evaluate(
    classifier: Classifier,
    data: Mapping[str, Data],
    recall: float | None = None,
    precision: float | None = None,
    positive_class: str | None = None,
) -> dict[str, SplitScores]:
    """Return the scores on each of some labelled tables, and any threshold that is asked for."""
    wanted = {kind: value for kind, value in (("recall", recall), ("precision", precision)) if value is not None}
    if len(wanted) > 1:
        raise UserError("One threshold cannot fix both the recall and the precision. Give one of them.")
    positive = classifier.positive_index(positive_class, wanted)
    found = read_tests(classifier.reader, data)
    classifier.check_texts({name: read.rows for name, read in found.items()})
    splits = {}
    for name, read in found.items():
        _warn_if_seen(classifier, name, read)
        labels, groups = labels_and_groups(read.rows, classifier.reader)
        logits, control = _with_control(classifier, read.rows, name)
        scores = score_logits(logits, labels, groups, classifier.classes).stored()
        splits[name] = SplitScores(rows=len(labels), left_out=len(read.table) - len(labels), **scores)
        if control:
            splits[name].control = score_logits(control, labels, groups, classifier.classes)
        for kind, value in wanted.items():
            probabilities = torch.cat(list(logits)).double().softmax(1)[:, positive].numpy()
            splits[name].threshold = find_threshold(
                probabilities, labels == positive, classifier.classes[positive], kind, value
            )
    return splits


def transfer(classifier: Classifier, files: Sequence[str]) -> dict[str, Transfer]:
    """Return, for files with classes of their own, the AUC of each class that the model knows by the same name."""
    indices = {value_key(name): index for index, name in enumerate(classifier.classes)}
    plans = {}
    for name in files:
        reader = replace(classifier.reader, classes=None)
        rows = reader.read(name, split="test").rows
        classifier.reader.layout, theirs = reader.layout, list(reader.classes or ())
        shared = {own: indices[value_key(own)] for own in theirs if value_key(own) in indices}
        if not shared:
            raise UserError(
                f"{name} has the classes {', '.join(theirs[:20])}, and the model {', '.join(classifier.classes[:20])}. "
                "None has the same name. Give the file's names for the model's classes with --class_names."
            )
        plans[name] = rows, np.array(theirs)[labels_and_groups(rows, reader)[0]], shared
    classifier.check_texts({name: plan[0] for name, plan in plans.items()})
    splits = {}
    for name, (rows, labels, shared) in plans.items():
        odds = torch.cat(
            [log_odds(block)[:, [*shared.values()]] for block in classifier.logit_blocks(rows, name)]
        ).numpy()
        classes = {
            own: Ranking(rows=(labels == own).sum(), auc=roc_auc_score(labels == own, column))
            for own, column in zip(shared, odds.T, strict=True)
        }
        mean = fmean(found.auc for found in classes.values())
        others = sorted({*labels.tolist()} - {*shared})
        splits[name] = Transfer(rows=len(labels), auc=mean, shared_classes=classes, other_classes=others)
    return splits


def read_tests(reader: FileReader, data: Mapping[str, Data]) -> dict[str, FileRows]:
    """Read some labelled tables, and warn of those that are no fair sample."""
    try:
        found = {name: reader.read(rows, name=name, split="test") for name, rows in data.items()}
    except UnknownLabelError as error:
        error.add_note("For other names see --class_names, and for other classes --shared_classes.")
        raise
    for name, read in found.items():
        if reader.given.get("group"):
            require_column("group", list(read.table.columns), reader.given["group"])
        if ASKED in read.table.columns:
            logger.warning(f"Warning: ask picked the rows of {name} as hard ones, so they do not show accuracy in use.")
    return found


def _with_control(classifier: Classifier, rows: Dataset, name: str) -> tuple[Iterable[Tensor], Iterable[Tensor] | None]:
    """Return blocks of logits and, for a run that changed its model, the control's. Heads share one pass."""
    head = classifier.results and classifier.results.selections.get(classifier.selection, classifier.results.head)
    choice = classifier.results and classifier.results.choices.get(classifier.selection, classifier.results.choice)
    fine_tuned = bool(choice and choice.fine_tuned)
    if not (classifier.run and classifier.run.heads.is_dir() and head) or (head == CONTROL and not fine_tuned):
        blocks = classifier.logit_blocks(rows, name)
        return list(blocks) if len(classifier.classes) == 2 else blocks, None
    heads = load_trained(str(classifier.run.heads), classifier.machine.use_cpu)[0]
    inference = Inference(
        heads.encode, (heads.config.num_features,), heads.device, BATCH_SIZE, threads=classifier.machine.num_threads
    )
    indices, pairs = [heads.head_index(head), 0], []
    for features in inference.blocks(classifier.source(rows), Path(name).name):
        pairs += [logits[:, indices] for logits in logit_blocks(heads, features.numpy())]
    own = list(classifier.logit_blocks(rows, name)) if fine_tuned else [pair[:, 0] for pair in pairs]
    return own, [pair[:, 1] for pair in pairs]


def _warn_if_seen(classifier: Classifier, name: str, read: FileRows) -> None:
    if classifier.run and classifier.run.rows.is_dir() and classifier.reader.layout:
        stored = StoredRows.load(classifier.run.rows)
        keys = row_keys(read.rows, classifier.reader.layout.inputs, stored.ignore_case)
        for split, rows in stored.splits.items():
            if (Role.TRAIN.has(split) or Role.SELECTION.has(split)) and (count := np.isin(keys, rows.keys).sum()):
                logger.warning(f"Warning: {count:,} rows of {name} stand in the run's {split}, so this is too high.")
