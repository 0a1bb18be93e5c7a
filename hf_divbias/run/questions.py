"""Write the target rows that are most worth labelling."""

import logging
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from hf_divbias.data.files import FileRows
from hf_divbias.data.images import Stored, thumbnail
from hf_divbias.data.layout import ASKED
from hf_divbias.data.rows import row_keys, sample_indices, stored_rows
from hf_divbias.data.spelling import cell_text, column_key
from hf_divbias.data.writing import check_destination, write_table
from hf_divbias.errors import UserError
from hf_divbias.models.values import all_logits
from hf_divbias.reporting.contact_sheet import contact_sheet
from hf_divbias.run.assembly import open_splits
from hf_divbias.run.reading import Reading, features_of
from hf_divbias.run.run import Run
from hf_divbias.run.settings import RunSettings
from hf_divbias.selection.posterior import prior_weights
from hf_divbias.selection.queries import MOST_POOL_ROWS, query_rows
from hf_divbias.selection.rules import selections_among
from hf_divbias.storage import staged

logger = logging.getLogger(__name__)

MOST_QUESTIONS = 1000

_MOST_LOGITS = 2**26


def ask(path: Path, target_file: str | None, count: int, output: Path, overwrite: bool, reading: Reading) -> list[Path]:
    """Write the questions, and return the files that a person is to open."""
    if not 1 <= count <= MOST_QUESTIONS:
        raise UserError(f"--rows is {count}, but must be from 1 to {MOST_QUESTIONS:,}.")
    check_destination(output, overwrite)
    run = Run.open(path)
    sheet = output.with_suffix(".png") if run.layout.modality == "image" else None
    if sheet and sheet.exists() and not overwrite:
        raise UserError(f"{sheet}, the contact sheet, exists already. Name another --output_file, or add --overwrite.")
    target = _read_target(run, target_file, reading)
    indices = _choose_rows(run, target, count)
    inputs = stored_rows(target.rows, run.layout.inputs, indices)
    if sheet:
        images = [row[0] for row in inputs]
        inputs = [[_path_of(image, output, number)] for number, image in enumerate(images, 1)]
        with staged(sheet) as draft:
            contact_sheet(images).save(draft, "PNG")
    columns: dict[str, Any] = {"number": range(1, len(indices) + 1)}
    columns |= dict(zip(run.layout.inputs, zip(*inputs, strict=True), strict=True))
    columns |= {"label": [""] * len(indices), ASKED: [target.table.numbers[target.kept[index]] for index in indices]}
    write_table(output, columns | _other_columns(run, target, indices, list(columns)), run.results["classes"])
    classes = ", ".join(run.results["classes"][:50])
    logger.info(f"Write one of these into the column label, for as many rows as you can: {classes}.")
    return [output, sheet] if sheet else [output]


def _read_target(run: Run, name: str | None, reading: Reading) -> FileRows:
    if name:
        return reading.reader_for(run).read(name, labels="none")
    if "target" not in run.stored.splits:
        raise UserError("The run had no target rows. Give rows from where the model will be used with --target_file.")
    stored = run.folder.stored_settings()
    settings = RunSettings(**{found.name: stored[found.name] for found in fields(RunSettings) if found.name in stored})
    encoding = settings.encoding if reading.encoding == Reading.encoding else reading.encoding
    reading = replace(reading, encoding=encoding, skip_bad_rows=reading.skip_bad_rows or settings.skip_bad_rows)
    source = settings.target_file or open_splits(settings, stored["seed"])["target"]
    return reading.reader_for(run).read(source, labels="none")


def _choose_rows(run: Run, target: FileRows, count: int) -> np.ndarray:
    """Pass over repeated rows, and those that the run has a label for."""
    splits = run.stored.splits
    keys, indices = np.unique(row_keys(target.rows, run.layout.inputs), return_index=True)
    labelled = np.concatenate([splits[name].keys for name in ("train", *selections_among(splits))])
    indices = np.sort(indices[~np.isin(keys, labelled)])
    if not len(indices):
        raise UserError(f"Every row of {target.table.path} is labelled already, in training or selection. Give others.")
    if len(indices) < count:
        logger.warning(f"{target.table.path} has only {len(indices)} different rows without a label, so all are asked.")
    most = max(count, min(MOST_POOL_ROWS, _MOST_LOGITS // (len(run.ids) * len(run.results["classes"]))))
    indices = indices[sample_indices(len(indices), most)]
    if len(target.rows) > 2 * most:
        values = features_of(run, target.rows.select(indices, keep_in_memory=True), "target").values
    else:
        values = features_of(run, target.rows, "target").values[indices]
    logits = all_logits(run.model, values)
    if (logits.argmax(-1) == logits[:, :1].argmax(-1)).all():
        logger.warning("All heads say the same on these rows, so labels can hardly tell them apart.")
    return indices[query_rows(logits, prior_weights(list(run.model.origins.values())), count)]


def _path_of(image: Stored, output: Path, number: int) -> str:
    """Return an image's file, after writing one beside the questions if it lies inside a data set."""
    if image["bytes"] is None:
        return image["path"]
    path = output.with_name(f"{output.stem}_images").absolute() / f"{number}.png"
    with staged(path) as draft:
        thumbnail(image, 4096).save(draft, "PNG")
    return str(path)


def _other_columns(run: Run, target: FileRows, indices: np.ndarray, written: list[str]) -> dict[str, list[str]]:
    """Return what else the file says of these rows, such as a ticket's id. A label in it is not passed on."""
    hidden = [*written, *target.layout.inputs, target.layout.columns.get("label"), run.layout.columns["label"]]
    return {
        name: [cell_text(cells[target.kept[index]]) for index in indices]
        for name, cells in target.table.columns.items()
        if column_key(name) not in map(column_key, hidden) and not isinstance(cells[0], bytes | dict)
    }
