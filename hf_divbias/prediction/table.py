"""The table that `predict` writes and returns."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from pandas import DataFrame, concat
from pandas.arrays import ArrowExtensionArray
from torch import Tensor

from hf_divbias import processes
from hf_divbias.coercion import coerce, require_range
from hf_divbias.data.batches import Batches
from hf_divbias.data.files import Data, FileRows
from hf_divbias.data.frames import free_names, side_by_side, with_index, with_usual_types
from hf_divbias.data.writing import check_destination, table_writer
from hf_divbias.metrics.scores import DECIMALS, is_answered
from hf_divbias.prediction.classifier import Classifier

_MOST_PROBABILITIES = 200  # Columns that are added.


@dataclass(frozen=True)
class Rule:
    """How logits become answers.

    Attributes:
        threshold: With two classes, the probability from which the class with the index `positive` is chosen.
        abstain_below: The confidence under which no class is given.
    """

    classes: list[str]
    threshold: float | None = None
    positive: int = 0
    abstain_below: float | None = None

    @classmethod
    def of(
        cls, classifier: Classifier, threshold: float | None, positive_class: str | None, abstain_below: float | None
    ) -> Self:
        """Check what the user asked for."""
        if (abstain_below := coerce("abstain_below", abstain_below, float | None)) is not None:
            require_range("abstain_below", abstain_below, 0, 1)
        positive = classifier.positive_index(positive_class, {} if threshold is None else {"threshold": threshold})
        return cls(classifier.classes, threshold, positive, abstain_below)

    @property
    def schema(self) -> pa.Schema:
        """The columns of the answers."""
        shown = self.classes * (len(self.classes) <= _MOST_PROBABILITIES)
        unsure = [("abstained", pa.bool_()), ("best_guess", pa.string())] * (self.abstain_below is not None)
        probabilities = [(f"probability_{name}", pa.float64()) for name in shown]
        return pa.schema([("prediction", pa.string()), ("confidence", pa.float64()), *unsure, *probabilities])

    def answers(self, logits: Tensor) -> pa.RecordBatch:
        """Return a line of answers for each of (rows, classes)."""
        probabilities, chosen = logits.double().softmax(1).numpy(), logits.argmax(1).numpy()
        if self.threshold is not None:
            chosen = np.where(probabilities[:, self.positive] >= self.threshold, self.positive, 1 - self.positive)
        rounded = probabilities.round(DECIMALS)
        names, confidences = np.array(self.classes, dtype=object)[chosen], rounded[np.arange(len(chosen)), chosen]
        columns = [names, confidences]
        if self.abstain_below is not None:
            answered = is_answered(confidences, self.abstain_below)
            columns = [np.where(answered, names, np.array(None)), confidences, ~answered, names]
        schema = self.schema
        arrays = [
            pa.array(one, kind, from_pandas=True)
            for one, kind in zip([*columns, *rounded.T], schema.types, strict=False)
        ]
        return pa.record_batch(arrays, schema=schema)


def predictions(classifier: Classifier, data: Data, output: Path | None, overwrite: bool, rule: Rule) -> DataFrame:
    """Return the rows with their answers, which skipped rows lack, and write them if there is an `output`."""
    frames, answers = zip(*_answered(classifier, data, output, overwrite, rule), strict=True)
    rows = data if isinstance(data, DataFrame) else with_usual_types(concat(frames))
    added = pa.concat_tables(answers).rename_columns(free_names(rule.schema.names, rows))
    return rows.assign(**added.to_pydict())


def write_predictions(classifier: Classifier, data: Data, output: Path, overwrite: bool, rule: Rule) -> tuple[int, int]:
    """Like `predictions`, with only a batch in memory. Return how many rows were answered, and abstained on."""
    answered = abstained = 0
    for _, answers in _answered(classifier, data, output, overwrite, rule):
        answered += len(answers) - answers["prediction"].null_count
        abstained += 0 if rule.abstain_below is None else answers["abstained"].to_pylist().count(True)
    return answered, abstained


def _answered(
    classifier: Classifier, data: Data, output: Path | None, overwrite: bool, rule: Rule
) -> Iterator[tuple[DataFrame, pa.Table]]:
    """Yield each batch as it came, with its answers. All processes share the work, and the first one writes."""
    if output:
        processes.on_main(lambda: check_destination(output, overwrite))
    batches, inference = Batches(classifier.reader, data), classifier.inference
    classifier.check_batches(batches)
    path = output if processes.rank() == 0 else None
    with (
        table_writer(path, batches.rows, dialect=batches.dialect) if path else nullcontext() as write,
        inference.progress(batches.path.name, batches.usable) as progress,
    ):
        for read in batches:
            blocks = inference.counted_blocks(classifier.source(read.rows), progress)
            answers = _for_all_rows(pa.Table.from_batches(map(rule.answers, blocks), rule.schema), read)
            if write:
                rows = with_index(read.table.original)
                added = zip(free_names(answers.column_names, rows), answers.columns, strict=True)
                write(side_by_side(rows, DataFrame({name: ArrowExtensionArray(cells) for name, cells in added})))
            yield read.table.original, answers
    processes.barrier()  # The file is there before any process goes on.


def _for_all_rows(answers: pa.Table, read: FileRows) -> pa.Table:
    """Add an empty line for each row that was skipped."""
    indices = np.full(len(read.table), -1)
    indices[read.kept] = np.arange(len(read.kept))
    return answers.take(pa.array(indices, mask=indices < 0))
