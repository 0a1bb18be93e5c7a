"""Tell the user what a trained model loses of the texts that a command gives it."""

import logging
from collections.abc import Mapping

from datasets import Dataset

from hf_divbias.data.legibility import Legibility
from hf_divbias.data.rows import Preprocessor
from hf_divbias.data.truncation import cut_note

logger = logging.getLogger(__name__)


def check_texts(preprocessor: Preprocessor, files: Mapping[str, Dataset], advice: str = "") -> None:
    """Log how many rows of these files are cut, and which files the model reads badly, with `advice` on those."""
    if preprocessor.modality != "text":
        return
    tokenizer, columns = preprocessor.processor, preprocessor.columns
    for name, rows in files.items():
        if problem := Legibility.of(tokenizer, rows, columns).problem(name):
            logger.warning(f"Warning: the model {problem}. {advice}".rstrip())
    if note := cut_note(tokenizer, files, columns):
        logger.warning(f"Note: {note}")
