"""Tell the user what a trained model loses of the texts that a command gives it."""

import logging
from collections.abc import Mapping

import numpy as np
from datasets import Dataset

from hf_divbias.data.batches import Batches
from hf_divbias.data.languages import SAMPLED_ROWS
from hf_divbias.data.legibility import Legibility
from hf_divbias.data.rows import Preprocessor, as_dataset, sample_indices, stored_rows
from hf_divbias.data.truncation import CutRows, note_of_cuts

logger = logging.getLogger(__name__)


def check_texts(preprocessor: Preprocessor, files: Mapping[str, Dataset], advice: str = "") -> None:
    """Log how many rows of these files are cut, and which files the model reads badly, with `advice` on those."""
    if preprocessor.modality == "text":
        cuts = {name: CutRows.of(preprocessor.processor, rows, preprocessor.columns) for name, rows in files.items()}
        _log(preprocessor, files, cuts, advice)


def check_batches(preprocessor: Preprocessor, batches: Batches, advice: str = "") -> None:
    """Check the rows of all batches, and then log what `check_texts` would of the whole file."""
    columns, wanted = preprocessor.columns, sample_indices(batches.rows, SAMPLED_ROWS)
    sample, cuts, start = [], [], 0
    for read in batches.check():
        if preprocessor.modality == "text" and read.kept:
            cuts.append(CutRows.of(preprocessor.processor, read.rows, columns))
            sample += stored_rows(read.rows, columns, np.flatnonzero(np.isin(np.add(read.kept, start), wanted)))
        start += len(read.table)
    if cuts:
        count, exact, name = sum(cut.count for cut in cuts), all(cut.exact for cut in cuts), str(batches.path)
        files = {name: as_dataset(sample, columns)} if sample else {}
        _log(preprocessor, files, {name: CutRows(np.zeros(0, int), count, batches.usable, exact)}, advice)


def _log(preprocessor: Preprocessor, files: Mapping[str, Dataset], cuts: Mapping[str, CutRows], advice: str) -> None:
    for name, rows in files.items():
        if problem := Legibility.of(preprocessor.processor, rows, preprocessor.columns).problem(name):
            logger.warning(f"Warning: the model {problem}. {advice}".rstrip())
    if note := note_of_cuts(preprocessor.processor, cuts):
        logger.warning(f"Note: {note}")
