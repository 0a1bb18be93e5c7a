"""Evaluate any trained classifier on a user's rows, or predict their classes."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from datasets import Dataset
from pandas import DataFrame
from sklearn.metrics import roc_auc_score
from torch import Tensor

from hf_divbias.coercion import require_range
from hf_divbias.data.columns import require_column
from hf_divbias.data.files import Data, FileRows, UnknownLabelError
from hf_divbias.data.layout import ASKED, Layout
from hf_divbias.data.roles import Role, suffix
from hf_divbias.data.rows import Preprocessor, RawRows, row_keys
from hf_divbias.data.spelling import value_key
from hf_divbias.data.text_checks import check_texts
from hf_divbias.data.writing import check_destination
from hf_divbias.errors import UserError, require_choice
from hf_divbias.features.inference import BATCH_SIZE, Inference
from hf_divbias.metrics.scores import Ranking, SplitScores, Transfer, find_threshold, log_odds, score_logits
from hf_divbias.models.labels import labels_of
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.models.saved import load_trained
from hf_divbias.models.values import logit_blocks
from hf_divbias.objectives.irm import two_sided
from hf_divbias.prediction.table import predictions
from hf_divbias.settings.declarations import Machine, Reading
from hf_divbias.settings.loading import labels_and_groups, reader_for
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.migration import open_folder, reads_images_on_white
from hf_divbias.storage.rows import StoredRows

logger = logging.getLogger(__name__)


_MOST_PROBABILITIES = 200  # Columns that `predict` adds.


class Classifier:
    """A model from the Hub, a folder or a run, with the reader for its files.

    Args:
        name: A Hub id, a model's folder or a run's folder.
        reading: How to read the files.
        machine: Where the model runs.
        class_names: What the files call the model's classes, in the order of its outputs.
        max_length: Tokens kept of each row, if not as many as the model's tokenizer keeps.
    """

    def __init__(
        self,
        name: str,
        reading: Reading,
        class_names: Sequence[str] | None = None,
        machine: Machine | None = None,
        max_length: int | None = None,
    ) -> None:
        path, self.machine = Path(name).expanduser(), machine or Machine()
        path = RunFolder(path).model() if RunFolder(path).recipe.is_file() else path
        in_run = path.name.startswith("model") and RunFolder(path.parent).recipe.is_file()
        self.run = open_folder(path.parent) if in_run else None
        self.results = self.run.read_results() if self.run else None
        layout = Layout(self.results.data.columns) if self.results else None
        source = str(path) if path.is_dir() else name
        self.model, self.processor = load_trained(source, self.machine.use_cpu, max_length)
        self._selection = Role.SELECTION + suffix(path.name)
        own = labels_of(self.model.config)
        if class_names and (len(class_names) != len(own) or len(set(class_names)) < len(own)):
            raise UserError(f"--class_names needs {len(own)} different names, in place of: {', '.join(own[:20])}.")
        self.classes = list(class_names or own)
        modality = "text" if self.model.main_input_name == "input_ids" else "image"
        if modality == "image" and not hasattr(self.model.config, "image_reading") and reads_images_on_white(source):
            self.processor.image_reading = "on_white"
        self.reader = reader_for(reading, modality, layout, self.classes)

    def evaluate(
        self,
        data: Mapping[str, Data],
        recall: float | None = None,
        precision: float | None = None,
        positive_class: str | None = None,
    ) -> dict[str, SplitScores]:
        """Return the scores on each of some labelled tables, and any threshold that is asked for."""
        wanted = {kind: value for kind, value in (("recall", recall), ("precision", precision)) if value is not None}
        if len(wanted) > 1:
            raise UserError("One threshold cannot fix both the recall and the precision. Give one of them.")
        positive = self._positive(positive_class, wanted)
        try:
            found = {name: self.reader.read(rows, name=name, split="test") for name, rows in data.items()}
        except UnknownLabelError as error:
            error.add_note("For other names see --class_names, and for other classes --shared_classes.")
            raise
        if self.reader.given.get("group"):
            for read in found.values():
                require_column("group", list(read.table.columns), self.reader.given["group"])
        self.check_texts({name: read.rows for name, read in found.items()})
        splits = {}
        for name, read in found.items():
            self._warn_if_seen(name, read)
            labels, groups = labels_and_groups(read.rows, self.reader)
            logits, control = self._with_control(read.rows, name)
            scores = score_logits(logits, labels, groups, self.classes).stored()
            splits[name] = SplitScores(rows=len(labels), left_out=len(read.table) - len(labels), **scores)
            if control:
                splits[name].control = score_logits(control, labels, groups, self.classes)
            for kind, value in wanted.items():
                probabilities = torch.cat(list(logits)).double().softmax(1)[:, positive].numpy()
                splits[name].threshold = find_threshold(
                    probabilities, labels == positive, self.classes[positive], kind, value
                )
        return splits

    def transfer(self, files: Sequence[str]) -> dict[str, Transfer]:
        """Return, for files with classes of their own, the AUC of each class that the model knows by the same name."""
        indices = {value_key(name): index for index, name in enumerate(self.classes)}
        plans = {}
        for name in files:
            reader = replace(self.reader, classes=None)
            rows = reader.read(name, split="test").rows
            self.reader.layout, theirs = reader.layout, list(reader.classes or ())
            shared = {own: indices[value_key(own)] for own in theirs if value_key(own) in indices}
            if not shared:
                raise UserError(
                    f"{name} has the classes {', '.join(theirs[:20])}, and the model {', '.join(self.classes[:20])}. "
                    "None has the same name. Give the file's names for the model's classes with --class_names."
                )
            plans[name] = rows, np.array(theirs)[labels_and_groups(rows, reader)[0]], shared
        self.check_texts({name: plan[0] for name, plan in plans.items()})
        splits = {}
        for name, (rows, labels, shared) in plans.items():
            odds = torch.cat(
                [log_odds(block)[:, [*shared.values()]] for block in self.logit_blocks(rows, name)]
            ).numpy()
            classes = {
                own: Ranking(rows=(labels == own).sum(), auc=roc_auc_score(labels == own, column))
                for own, column in zip(shared, odds.T, strict=True)
            }
            mean = fmean(found.auc for found in classes.values())
            others = sorted({*labels.tolist()} - {*shared})
            splits[name] = Transfer(rows=len(labels), auc=mean, shared_classes=classes, other_classes=others)
        return splits

    def predict(
        self,
        data: Data,
        output: Path | None,
        overwrite: bool,
        threshold: float | None = None,
        positive_class: str | None = None,
    ) -> DataFrame:
        """Return, and perhaps write, the rows with a `prediction`, its `confidence` and each class's probability."""
        if output:
            check_destination(output, overwrite)
        positive = self._positive(positive_class, {} if threshold is None else {"threshold": threshold})
        read, shown = self.reader.read(data, labels="none"), self.classes * (len(self.classes) <= _MOST_PROBABILITIES)
        self.check_texts({str(read.table.path): read.rows})
        answers: dict[str, list] = {
            name: [] for name in ("prediction", "confidence", *(f"probability_{n}" for n in shown))
        }
        for logits in self.logit_blocks(read.rows, str(read.table.path)):
            probabilities, classes = logits.double().softmax(1), logits.argmax(1)
            if threshold is not None:
                classes = torch.where(probabilities[:, positive] >= threshold, positive, 1 - positive)
            answers["prediction"] += [self.classes[index] for index in classes]
            columns = torch.cat([probabilities.gather(1, classes[:, None]), probabilities[:, : len(shown)]], 1)
            for name, values in zip(list(answers)[1:], columns.T.round(decimals=4).tolist(), strict=True):
                answers[name] += values
        return predictions(data, read, answers, output)

    def _positive(self, name: str | None, wanted: Mapping[str, float]) -> int:
        """Return the index of the class that a threshold is for, after checking what is wanted of it."""
        for kind, value in wanted.items():
            require_range(kind, value, 0, 1)
            if len(self.classes) != 2:
                raise UserError(f"A {kind} needs a model of two classes, and this one has {len(self.classes)}.")
            if name is None:
                raise UserError(
                    f"Say with --positive_class which class the {kind} is for: {' or '.join(self.classes)}."
                )
        indices = {value_key(own): index for index, own in enumerate(self.classes)}
        if name is not None and value_key(str(name)) not in indices:
            require_choice("positive_class", name, self.classes)
        return indices.get(value_key(str(name)), 0)

    def _with_control(self, rows: Dataset, name: str) -> tuple[Iterable[Tensor], Iterable[Tensor] | None]:
        """Return blocks of logits and, for a run that changed its model, the control's. Heads share one pass."""
        head = self.results and self.results.selections.get(self._selection, self.results.head)
        choice = self.results and self.results.choices.get(self._selection, self.results.choice)
        fine_tuned = bool(choice and choice.fine_tuned)
        if not (self.run and self.run.heads.is_dir() and head) or (head == CONTROL and not fine_tuned):
            blocks = self.logit_blocks(rows, name)
            return list(blocks) if len(self.classes) == 2 else blocks, None
        heads = load_trained(str(self.run.heads), self.machine.use_cpu)[0]
        inference = Inference(
            heads.encode, (heads.config.num_features,), heads.device, BATCH_SIZE, threads=self.machine.num_threads
        )
        indices, pairs = [heads.head_index(head), 0], []
        for features in inference.blocks(self._source(rows), Path(name).name):
            pairs += [logits[:, indices] for logits in logit_blocks(heads, features.numpy())]
        own = list(self.logit_blocks(rows, name)) if fine_tuned else [pair[:, 0] for pair in pairs]
        return own, [pair[:, 1] for pair in pairs]

    def _warn_if_seen(self, name: str, read: FileRows) -> None:
        if ASKED in read.table.columns:
            logger.warning(f"Warning: ask picked the rows of {name} as hard ones, so they do not show accuracy in use.")
        if self.run and self.run.rows.is_dir() and self.reader.layout:
            stored = StoredRows.load(self.run.rows)
            keys = row_keys(read.rows, self.reader.layout.inputs, stored.ignore_case)
            for split, rows in stored.splits.items():
                if (Role.TRAIN.has(split) or Role.SELECTION.has(split)) and (count := np.isin(keys, rows.keys).sum()):
                    logger.warning(
                        f"Warning: {count:,} rows of {name} stand in the run's {split}, so this is too high."
                    )

    def logit_blocks(self, rows: Dataset, name: str) -> Iterator[Tensor]:
        """Yield the model's logits on rows that `reader` gave, in blocks of (rows, classes)."""
        shape, device = (len(self.classes),), self.model.device
        inference = Inference(
            lambda **inputs: two_sided(self.model(**inputs).logits),
            shape,
            device,
            BATCH_SIZE,
            threads=self.machine.num_threads,
        )
        return inference.blocks(self._source(rows), Path(name).name)

    def check_texts(self, files: Mapping[str, Dataset]) -> None:
        """Say how many of the rows that `reader` gave are cut, and warn if the model cannot read them."""
        check_texts(self._preprocessor, files, "Its answers there cannot be trusted.")

    @property
    def _preprocessor(self) -> Preprocessor:
        assert self.reader.layout is not None
        return Preprocessor(self.processor, self.reader.layout.inputs, self.reader.layout.modality)

    def _source(self, rows: Dataset) -> RawRows:
        return RawRows(rows, self._preprocessor)
