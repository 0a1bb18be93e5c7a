"""Audit a classifier on a user's rows."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from hf_divbias.coercion import coerce, require_range
from hf_divbias.data.files import Data, FileReader, UnknownLabelError
from hf_divbias.data.rows import Preprocessor
from hf_divbias.diagnostics.shortcuts.records import Audit
from hf_divbias.diagnostics.shortcuts.sample import Row, Sample
from hf_divbias.diagnostics.shortcuts.search import FEWEST_ROWS, find_shortcuts
from hf_divbias.errors import UserError
from hf_divbias.objectives.irm import two_sided
from hf_divbias.reporting.audit import Subject, audit_page
from hf_divbias.run.classifier import Classifier
from hf_divbias.run.folder import RunFolder
from hf_divbias.run.reading import Reading, labels_and_groups
from hf_divbias.run.run import Run
from hf_divbias.storage import write_text

PAGE, FINDINGS = "report.html", "audit.json"

_BATCH_SIZE = 16


def audit(
    model: str | Path | Run,
    train: Data,
    target: Data | None = None,
    test: Data | None = None,
    *,
    output_dir: str | Path | None = None,
    overwrite: bool = False,
    class_names: Sequence[str] | None = None,
    max_rows: int | None = None,
    seed: int = 0,
    **reading: object,
) -> Audit:
    """Name the shortcuts that a classifier takes. Rows may be a DataFrame, a `datasets.Dataset` or a path.

    Args:
        model: A Hub id, a model's folder, or a run.
        train: Labelled rows that it was trained on.
        target: Rows from where it will be used. Their labels are never read.
        test: Labelled rows from there.
        output_dir: Where to write `report.html` and `audit.json`, if anywhere.
        class_names: Your names for the model's classes, in the model's order.
        max_rows: The most rows to read of each split. Default: 20,000 texts or 2,000 images.
        reading: The flags for columns, `encoding` and `skip_bad_rows`.
    """
    name, how = _name_of(model), Reading.of(reading)
    max_rows, seed = coerce("max_rows", max_rows, int | None), coerce("seed", seed, int)
    require_range("max_rows", FEWEST_ROWS if max_rows is None else max_rows, FEWEST_ROWS)
    require_range("seed", seed, 0)
    class_names = class_names and [str(one) for one in class_names]
    folder = None if output_dir is None else _free_folder(Path(output_dir).expanduser(), overwrite)
    classifier = Classifier(name, how, class_names)
    data = {"train": train} | {split: rows for split, rows in (("target", target), ("test", test)) if rows is not None}
    samples = {split: _read(classifier.reader, rows, split, max_rows) for split, rows in data.items()}
    layout = classifier.reader.layout
    assert layout is not None
    with tqdm(desc="Changing cues", unit="row", delay=2, disable=None) as progress:
        rows = RowModel(classifier.model, Preprocessor(classifier.processor, layout.inputs, layout.modality), progress)
        found = find_shortcuts(
            samples["train"],
            classifier.classes,
            rows.logits,
            target=samples.get("target"),
            test=samples.get("test"),
            features=rows.features,
            seed=seed,
        )
    if folder:
        write_text(folder / PAGE, audit_page(found, _subject(name, data, how, class_names or ())))
        write_text(folder / FINDINGS, found.model_dump_json(indent=1) + "\n")
    return found


@dataclass(frozen=True)
class RowModel:
    """A classifier as the functions of raw rows that `find_shortcuts` takes."""

    model: PreTrainedModel
    preprocessor: Preprocessor
    progress: tqdm | None = None

    def logits(self, rows: Sequence[Row]) -> np.ndarray:
        """Return (rows, classes). Texts of like length share a batch, so that little is padded."""
        order = np.argsort([sum(len(cell) for cell in row if isinstance(cell, str)) for row in rows], kind="stable")
        logits = torch.cat([self._answer(batch) for batch in _batches([rows[index] for index in order])])
        return logits.numpy()[np.argsort(order)]

    def features(self, rows: Sequence[Row]) -> np.ndarray:
        """Return what the last linear layer reads, (rows, features), or the logits of a model that ends otherwise."""
        latest: dict[str, Tensor] = {}
        layers = (layer for layer in self.model.modules() if isinstance(layer, nn.Linear))
        hooks = [layer.register_forward_pre_hook(lambda _, inputs: latest.update(read=inputs[0])) for layer in layers]
        try:
            answers = ((self._answer(batch), latest.get("read")) for batch in _batches(rows))
            parts = [logits if read is None or read.ndim != 2 else read.float().cpu() for logits, read in answers]
        finally:
            for hook in hooks:
                hook.remove()
        return torch.cat(parts).numpy()

    @torch.no_grad()
    def _answer(self, rows: Sequence[Row]) -> Tensor:
        inputs = self.preprocessor([dict(zip(self.preprocessor.columns, row, strict=True)) for row in rows])
        logits = self.model(**{name: value.to(self.model.device) for name, value in inputs.items()}).logits
        if self.progress is not None:
            self.progress.update(len(rows))
        return two_sided(logits).float().cpu()


def _batches(rows: Sequence[Row]) -> list[Sequence[Row]]:
    return [rows[start : start + _BATCH_SIZE] for start in range(0, len(rows), _BATCH_SIZE)]


def _name_of(model: object) -> str:
    if not isinstance(model, str | Path | Run):
        raise UserError(
            f"The model is a {type(model).__name__}, but must be a Hub id, a folder or a Run. "
            "Save it and its processor with save_pretrained, and give that folder."
        )
    return str(model.path if isinstance(model, Run) else model)


def _free_folder(folder: Path, overwrite: bool) -> Path:
    """Refuse a folder that cannot be written, or whose files would be lost."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"output_dir is {folder}, but {nearest} is no folder that can be written. Name another.")
    if RunFolder(folder).recipe.exists():
        raise UserError(f"{folder} holds a run, which has a {PAGE} of its own. Choose another --output_dir.")
    for path in (folder / PAGE, folder / FINDINGS):
        if path.is_dir() or (path.exists() and not overwrite):
            raise UserError(f"{path} exists already. Choose another --output_dir, or add --overwrite.")
    return folder


def _read(reader: FileReader, data: Data, split: str, most: int | None) -> Sample:
    try:
        read = reader.read(data, "none" if split == "target" else "all", name=split)
    except UnknownLabelError as error:
        error.add_note("If your rows have other names for the model's classes, give them with --class_names.")
        raise
    assert reader.layout is not None
    labels = None if split == "target" else labels_and_groups(read.rows, reader)[0]
    sample = Sample.of(read.rows, reader.layout.inputs, labels, most)
    return replace(sample, indices=[read.kept[index] for index in sample.indices or ()])


def _subject(model: str, data: Mapping[str, Data], how: Reading, class_names: Sequence[str]) -> Subject:
    files = {split: str(rows) for split, rows in data.items() if isinstance(rows, str | Path)}
    given = {one.name: value for one in fields(how) if (value := getattr(how, one.name)) != one.default}
    flags = [word for name, value in given.items() for word in (f"--{name}", str(value))]
    run = RunFolder(model)
    return Subject(model, str(run.model()) if run.recipe.is_file() else model, files, flags, class_names)
