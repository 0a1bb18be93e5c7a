"""Put a trained classifier to work on a user's file."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from datasets import Dataset
from pandas import DataFrame
from sklearn.metrics import roc_auc_score

from hf_divbias.data.columns import require_column
from hf_divbias.data.files import Data, FileRows, UnknownLabelError
from hf_divbias.data.layout import ASKED, Layout
from hf_divbias.data.rows import Preprocessor, RawRows, row_keys
from hf_divbias.data.spelling import value_key
from hf_divbias.data.writing import check_destination
from hf_divbias.diagnostics.scores import Ranking, SplitScores, Transfer, score_model
from hf_divbias.errors import UserError
from hf_divbias.features.inference import Inference
from hf_divbias.features.stored import StoredRows
from hf_divbias.models.saved import load_trained
from hf_divbias.objectives.irm import two_sided
from hf_divbias.run.folder import RunFolder
from hf_divbias.run.outputs import predictions
from hf_divbias.run.reading import Reading, labels_and_groups
from hf_divbias.run.state import BATCH_SIZE

logger = logging.getLogger(__name__)


class Classifier:
    """A model from the Hub, a folder or a run, with the reader for its files.

    Args:
        class_names: What the files call the model's classes, in the order of its outputs.
    """

    def __init__(self, name: str, reading: Reading, class_names: Sequence[str] | None = None) -> None:
        path = Path(name).expanduser()
        path = RunFolder(path).model() if RunFolder(path).recipe.is_file() else path
        self.run = RunFolder(path.parent) if path.name.startswith("model") else None
        self.run = self.run if self.run and self.run.recipe.is_file() else None
        layout = Layout(self.run.read_results().data.columns) if self.run else None
        self.model, self.processor = load_trained(str(path) if path.is_dir() else name)
        names = self.model.config.id2label
        own = [names[index] for index in sorted(names)] if len(names) > 1 else ["LABEL_0", "LABEL_1"]
        if class_names and (len(class_names) != len(own) or len(set(class_names)) < len(own)):
            raise UserError(f"--class_names needs {len(own)} different names, in place of: {', '.join(own[:20])}.")
        self.classes = list(class_names or own)
        modality = "text" if self.model.main_input_name == "input_ids" else "image"
        self.reader = reading.reader(modality, layout, self.classes)

    def evaluate(self, data: Mapping[str, Data]) -> dict[str, SplitScores]:
        """Return the scores on each of some labelled tables."""
        try:
            found = {name: self.reader.read(rows, name=name, split="test") for name, rows in data.items()}
        except UnknownLabelError as error:
            error.add_note("For other names see --class_names, and for other classes --shared_classes.")
            raise
        if self.reader.given.get("group"):
            for read in found.values():
                require_column("group", list(read.table.columns), self.reader.given["group"])
        splits = {}
        for name, read in found.items():
            self._warn_if_seen(name, read)
            labels, groups = labels_and_groups(read.rows, self.reader)
            scores = score_model(self._decide(read.rows, name)[0], labels, groups)
            splits[name] = SplitScores(rows=len(labels), left_out=len(read.table) - len(labels), **dict(scores))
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
        splits = {}
        for name, (rows, labels, shared) in plans.items():
            odds = torch.cat([_log_odds(block, [*shared.values()]) for block in self._logit_blocks(rows, name)]).numpy()
            classes = {
                own: Ranking(rows=(labels == own).sum(), auc=roc_auc_score(labels == own, column))
                for own, column in zip(shared, odds.T, strict=True)
            }
            mean = fmean(found.auc for found in classes.values())
            others = sorted({*labels.tolist()} - {*shared})
            splits[name] = Transfer(rows=len(labels), auc=mean, shared_classes=classes, other_classes=others)
        return splits

    def predict(self, data: Data, output: Path | None, overwrite: bool) -> DataFrame:
        """Return, and perhaps write, the rows with a `prediction` and its `confidence`."""
        if output:
            check_destination(output, overwrite)
        read = self.reader.read(data, labels="none")
        classes, confidences = self._decide(read.rows, str(read.table.path))
        answers = {
            "prediction": [self.classes[n] for n in classes],
            "confidence": confidences.astype(float).round(4).tolist(),
        }
        return predictions(data, read, answers, output)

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
        inference = Inference(
            lambda **inputs: two_sided(self.model(**inputs).logits), (len(self.classes),), self.model.device, BATCH_SIZE
        )
        return inference.blocks(source, Path(name).name)


def _log_odds(logits: torch.Tensor, indices: Sequence[int]) -> torch.Tensor:
    """Return a column for each of these classes. They rank rows as probabilities do, but never round to a tie at 1."""
    others = {index: logits.index_fill(1, torch.tensor([index]), -torch.inf).logsumexp(1) for index in {*indices}}
    return torch.stack([logits[:, index] - others[index] for index in indices], dim=1)
