"""Put a trained classifier to work on a user's file."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from hf_divbias.data.columns import require_column
from hf_divbias.data.files import FileReader, FileRows, UnknownLabelError
from hf_divbias.data.layout import ASKED, Layout, is_embedded
from hf_divbias.data.rows import Preprocessor, RawRows, row_keys
from hf_divbias.data.spelling import cell_text, value_key
from hf_divbias.data.writing import check_destination, write_table
from hf_divbias.diagnostics.metrics import auc
from hf_divbias.diagnostics.scores import score_model
from hf_divbias.errors import UserError
from hf_divbias.features.inference import Inference
from hf_divbias.features.stored import StoredRows
from hf_divbias.models.saved import load_trained
from hf_divbias.objectives.irm import two_sided
from hf_divbias.run.folder import RunFolder
from hf_divbias.run.reading import BATCH_SIZE, Reading, labels_and_groups
from hf_divbias.run.run import read_results

logger = logging.getLogger(__name__)


class Classifier:
    """A model from the Hub, a folder or a run, with the reader for its files.

    Args:
        class_names: What the files call the model's classes, in the order of its outputs.
    """

    def __init__(self, name: str, reading: Reading, class_names: Sequence[str] | None = None) -> None:
        path = Path(name).expanduser()
        if RunFolder(path).recipe.is_file():
            read_results(RunFolder(path))
            path = RunFolder(path).model()
        parent = RunFolder(path.parent)
        self.run = parent if path.is_dir() and parent.recipe.is_file() and parent.results.is_file() else None
        layout = Layout(read_results(self.run)["data"]["columns"]) if self.run else None
        self.model, self.processor = load_trained(str(path) if path.is_dir() else name)
        names = self.model.config.id2label
        own = [names[index] for index in sorted(names)] if len(names) > 1 else ["LABEL_0", "LABEL_1"]
        if class_names and (len(class_names) != len(own) or len(set(class_names)) < len(own)):
            raise UserError(f"--class_names needs {len(own)} different names, in place of: {', '.join(own[:20])}.")
        self.classes = list(class_names or own)
        modality = "text" if self.model.main_input_name == "input_ids" else "image"
        self.reader = FileReader(
            reading.columns, modality, reading.encoding, reading.skip_bad_rows, layout, self.classes
        )

    def evaluate(self, files: Sequence[str]) -> dict[str, Any]:
        """Return the scores on each file, in the form that results.json has for a split."""
        try:
            found = {name: self.reader.read(name) for name in files}
        except UnknownLabelError as error:
            error.__notes__ = ["For other names see --class_names, and for other classes --shared_classes."]
            raise
        if self.reader.given.get("group"):
            for read in found.values():
                require_column("group", list(read.table.columns), self.reader.given["group"])
        splits = {}
        for name, read in found.items():
            self._warn_if_seen(name, read)
            labels, groups = labels_and_groups(read.rows, self.reader)
            scores = score_model(self._decide(read.rows, name)[0], labels, groups)
            splits[name] = {"rows": len(labels), "left_out": len(read.table) - len(labels), **scores}
        return splits

    def transfer(self, files: Sequence[str]) -> dict[str, Any]:
        """Return, for files with classes of their own, the AUC of each class that the model knows by the same name."""
        indices = {value_key(name): index for index, name in enumerate(self.classes)}
        plans = {}
        for name in files:
            reader = replace(self.reader, classes=None)
            rows = reader.read(name).rows
            self.reader.layout, theirs = reader.layout, list(reader.classes or ())
            shared = {own: indices[value_key(own)] for own in theirs if value_key(own) in indices}
            if not shared:
                raise UserError(
                    f"{name} has the classes {', '.join(theirs[:20])}, and the model {', '.join(self.classes[:20])}. "
                    "None has the same name. Give the file's names for the model's classes with --class_names."
                )
            plans[name] = rows, np.array(theirs)[labels_and_groups(rows, reader)[0]], shared
        splits = {}
        for name, (rows, labels, shared) in plans.items():
            odds = torch.cat([_log_odds(block, [*shared.values()]) for block in self._logit_blocks(rows, name)]).numpy()
            classes = {
                own: {"rows": int((labels == own).sum()), "auc": auc(column, labels == own)}
                for own, column in zip(shared, odds.T, strict=True)
            }
            mean = fmean(found["auc"] for found in classes.values())
            others = sorted({*labels.tolist()} - {*shared})
            splits[name] = {"rows": len(labels), "auc": mean, "shared_classes": classes, "other_classes": others}
        return splits

    def predict(self, file: str, output: Path, overwrite: bool) -> int:
        """Write the file's rows with a `prediction` and its `confidence`, which skipped rows lack. Count the others."""
        check_destination(output, overwrite)
        read = self.reader.read(file, labels="none")
        answers = dict(zip(read.kept, zip(*self._decide(read.rows, file), strict=True), strict=True))
        columns = {name: list(map(_plain, cells)) for name, cells in read.table.columns.items()}
        prefix, indices = "", range(len(read.table))
        while {f"{prefix}prediction", f"{prefix}confidence"} & columns.keys():
            prefix += "new_"
        added = {
            f"{prefix}prediction": [self.classes[answers[index][0]] if index in answers else None for index in indices],
            f"{prefix}confidence": [round(float(answers[p][1]), 4) if p in answers else None for p in indices],
        }
        write_table(output, {**columns, **added})
        return len(answers)

    def _warn_if_seen(self, name: str, read: FileRows) -> None:
        if ASKED in read.table.columns:
            logger.warning(
                f"Warning: ask picked the rows of {name} as disputed ones, so they do not show accuracy in use."
            )
        if self.run and self.run.rows.is_dir() and self.reader.layout:
            keys = row_keys(read.rows, self.reader.layout.inputs)
            for split, rows in StoredRows.load(self.run.rows).splits.items():
                if split.startswith(("train", "selection")) and (count := np.isin(keys, rows.keys).sum()):
                    logger.warning(
                        f"Warning: {count:,} rows of {name} stand in the run's {split}, so this is too high."
                    )

    def _decide(self, rows: Dataset, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's likeliest class, and the model's probability for it."""
        probabilities, classes = zip(
            *(block.softmax(-1).max(-1) for block in self._logit_blocks(rows, name)), strict=True
        )
        return torch.cat(classes).numpy(), torch.cat(probabilities).numpy()

    def _logit_blocks(self, rows: Dataset, name: str) -> Iterator[torch.Tensor]:
        layout = self.reader.layout
        assert layout is not None
        source = RawRows(rows, Preprocessor(self.processor, layout.inputs, layout.modality))
        inference = Inference(partial(_logits, self.model), (len(self.classes),), self.model.device, BATCH_SIZE)
        return inference.blocks(source, Path(name).name)


def _log_odds(logits: torch.Tensor, indices: Sequence[int]) -> torch.Tensor:
    """Return a column for each of these classes. They rank rows as probabilities do, but never round to a tie at 1."""
    others = {index: logits.index_fill(1, torch.tensor([index]), -torch.inf).logsumexp(1) for index in {*indices}}
    return torch.stack([logits[:, index] - others[index] for index in indices], dim=1)


def _logits(model: torch.nn.Module, **inputs: torch.Tensor) -> torch.Tensor:
    return two_sided(model(**inputs).logits)


def _plain(cell: Any) -> str:
    if is_embedded(cell):
        return cell_text(cell["path"]) if isinstance(cell, dict) else ""
    return cell_text(cell).encode(errors="replace").decode()
