"""A trained run in memory."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from hf_divbias.data.layout import Layout
from hf_divbias.data.rows import Preprocessor
from hf_divbias.errors import UserError
from hf_divbias.features.stored import StoredRows
from hf_divbias.models.saved import load_trained
from hf_divbias.run.folder import RunFolder
from hf_divbias.selection.rules import Choice

FORMAT_VERSION = 1


@dataclass
class Run:
    """What `train` ends with, and `ask` and `select` start from.

    Attributes:
        results: The content of results.json.
    """

    folder: RunFolder
    model: PreTrainedModel
    processor: Any
    stored: StoredRows
    results: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Run":
        """Open a finished run of diverse heads."""
        folder = RunFolder(path.expanduser())
        results = read_results(folder)
        if results["method"] != "diverse":
            raise UserError(f"{path} is a run of {results['method']}, which makes one model and so leaves no choice.")
        for part in (folder.heads, folder.rows):
            if not part.is_dir():
                raise UserError(f"{part} is missing, and holds what is needed to choose a head. Train again.")
        return cls(folder, *load_trained(str(folder.heads)), StoredRows.load(folder.rows), results)

    @property
    def ids(self) -> list[str]:
        """The candidates, in the order of the model's heads."""
        return self.model.head_ids if self.num_diverse else list(self.results["candidates"])

    @property
    def num_diverse(self) -> int:
        """The number of heads that were trained under the penalty."""
        return self.model.config.num_heads if self.results["method"] == "diverse" else 0

    @property
    def layout(self) -> Layout:
        """The names of the training data's columns."""
        return Layout(self.results["data"]["columns"])

    @property
    def preprocessor(self) -> Preprocessor:
        """What turns rows with those columns into the model's inputs."""
        return Preprocessor(self.processor, self.layout.inputs, self.layout.modality)

    def adopt(self, selection: str, choice: Choice) -> None:
        """Record a choice."""
        self.results["selections"][selection], self.results["choices"][selection] = choice.head, vars(choice)


def read_results(folder: RunFolder) -> dict[str, Any]:
    """Return the results of a finished run."""
    if not folder.results.is_file():
        raise UserError(f"{folder.path} is not a finished run: it has no results.json. Give the output_dir of a run.")
    results = json.loads(folder.results.read_bytes())
    if results["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{folder.path} was written by hf-divbias {results['version']}. Install that or a later release."
        )
    return results
