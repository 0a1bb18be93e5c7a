"""The table of a run's labels that `labels` writes and returns."""

import logging
from collections.abc import Sequence
from pathlib import Path

from pandas import DataFrame

from hf_divbias.data.images import Stored, image_file
from hf_divbias.data.label_tables import NOTES, input_names, row_name
from hf_divbias.data.layout import LABELLED, WAS_ASKED, Layout
from hf_divbias.data.table import frame_of
from hf_divbias.data.writing import check_destination, guarded, write_table
from hf_divbias.errors import UserError
from hf_divbias.labelling.answers import inputs_of
from hf_divbias.labelling.classes import classes_in_use
from hf_divbias.settings.loading import read_target_again
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.ledger import Entry
from hf_divbias.storage.rows import StoredRows
from hf_divbias.storage.target import Target
from hf_divbias.storage.targets import target_names

logger = logging.getLogger(__name__)


def label_table(folder: RunFolder, output: Path | None, overwrite: bool) -> DataFrame:
    """Return the labels that count, oldest first, and write them if there is an `output`."""
    if output:
        check_destination(output, overwrite)
        if output.resolve() in (folder.ledger.path.resolve(), folder.results.resolve(), folder.target.resolve()):
            raise UserError(f"{output} is a part of the run, so it is not replaced. Name another --output_file.")
    results, answers = folder.read_results(), folder.ledger.read()
    layout, targets = Layout(results.data.columns), target_names(folder, answers)
    labels = dict(sorted(answers.labels.items(), key=lambda item: item[1].time))
    inputs, entries = _inputs(folder, labels, layout, output), list(labels.values())
    columns: dict[str, Sequence[str | None]] = {
        name: [own[position] if own else None for own in inputs] for position, name in enumerate(input_names(layout))
    }
    columns["label"] = [entry.label for entry in entries]
    if any(entry.group for entry in entries):
        columns["group"] = [entry.group for entry in entries]
    notes = list(map(targets.get, labels)), [entry.source for entry in entries], [entry.time for entry in entries]
    columns |= dict(zip(NOTES, notes, strict=True))
    columns[WAS_ASKED] = ["yes" if entry.asked else "no" for entry in entries]
    columns[LABELLED] = list(map(row_name, labels))
    frame = frame_of(list(columns), columns.values())
    if output:
        delimited = output.suffix.lower() in (".csv", ".tsv")
        write_table(output, frame.map(_quoted) if delimited else frame, classes_in_use(results.classes, answers))
    return frame


def _quoted(cell: object) -> object:
    """A text that opens with a quote of its own gets a second, since one is taken off when the table is read."""
    return guarded(cell) if str(cell).startswith("'") else cell


def _inputs(folder: RunFolder, labels: dict[int, Entry], layout: Layout, output: Path | None) -> list[list[str]]:
    """Return each row's texts, or its image's path. For labels from before the ledger, look in the target."""
    found = {row: inputs_of(folder, entry.inputs or (), layout.modality) for row, entry in labels.items()}
    if not all(found.values()) and (target := _target(folder, layout)):
        missing = {row: index for index, row in enumerate(target.index.ids) if not found.get(row, True)}
        found |= zip(missing, target.inputs(missing.values()), strict=True)
    if lacking := sum(not own for own in found.values()):
        logger.warning(
            f"{lacking:,} of the {len(found):,} labels are from a release that did not keep their rows' inputs. Those "
            "cells are empty, so only this run can read these rows back. To fill them, give select the files again."
        )
    cells = [[one if isinstance(one, str) else _path(one, folder, output) for one in own] for own in found.values()]
    if layout.modality == "image" and (gone := [own[0] for own in cells if own and not Path(own[0]).is_file()]):
        logger.warning(f"{len(gone):,} of the labelled images, such as {gone[0]}, are no longer where they were.")
    return cells


def _target(folder: RunFolder, layout: Layout) -> Target | None:
    """Return the stored target, or else read it from where an earlier release left it."""
    if target := Target.load(folder.target):
        return target
    classes, kept = folder.read_results().classes, folder.target if folder.target.exists() else None
    try:
        read = read_target_again(folder.stored_settings(), layout, classes, kept)
    except UserError:
        return None
    return Target.of(read, layout, classes, StoredRows.load(folder.rows).ignore_case)


def _path(image: Stored, folder: RunFolder, output: Path | None) -> str:
    """An image that only the run has is copied to a folder beside the output, so that the table outlasts the run."""
    path = Path(image["path"] or "")
    if output and path.is_relative_to(folder.images.absolute()) and path.is_file():
        image = {"bytes": path.read_bytes(), "path": None}
    return str(image_file(image, output.with_name(f"{output.stem}_images") if output else folder.images))
