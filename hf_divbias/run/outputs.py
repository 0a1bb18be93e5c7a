"""The tables that `ask` and `predict` write and return."""

import hashlib
import io
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pandas import DataFrame
from PIL import Image
from pyarrow import parquet

from hf_divbias.data.files import Data, FileRows
from hf_divbias.data.images import Stored
from hf_divbias.data.layout import ASKED, Layout, is_embedded
from hf_divbias.data.rows import stored_rows
from hf_divbias.data.spelling import cell_text, column_key
from hf_divbias.data.writing import check_destination, write_table
from hf_divbias.errors import UserError
from hf_divbias.reporting.contact_sheet import contact_sheet
from hf_divbias.storage import staged

logger = logging.getLogger(__name__)


def check_questions(output: Path, layout: Layout, overwrite: bool) -> None:
    """Refuse, before the work is done, to write over the table or its contact sheet."""
    check_destination(output, overwrite)
    if layout.modality == "image" and (sheet := output.with_suffix(".png")).exists() and not overwrite:
        raise UserError(f"{sheet}, the contact sheet, exists already. Name another --output_file, or add --overwrite.")


def questions(
    target: FileRows, indices: np.ndarray, layout: Layout, classes: Sequence[str], output: Path | None, folder: Path
) -> DataFrame:
    """Return these rows with an empty `label`, and write them if there is an `output`.

    Images that lie in no file are given one, beside the output or else in `folder`.
    """
    inputs = stored_rows(target.rows, layout.inputs, indices)
    if layout.modality == "image":
        images = [row[0] for row in inputs]
        home = output.with_name(f"{output.stem}_images") if output else folder / "questions_images"
        inputs = [[_path_of(image, home)] for image in images]
        if output:
            with staged(output.with_suffix(".png")) as draft:
                contact_sheet(images).save(draft, "PNG")
            logger.info(f"{output.with_suffix('.png')} shows the images by number.")
    kept = [target.kept[index] for index in indices]
    columns: dict[str, Sequence] = {"number": range(1, len(kept) + 1)}
    columns |= dict(zip(layout.inputs, zip(*inputs, strict=True), strict=True))
    columns |= {"label": [""] * len(kept), ASKED: [target.table.numbers[index] for index in kept]}
    # The table's other columns, such as a ticket's id, come along. A label in it is not passed on.
    hidden = [*columns, *target.layout.inputs, target.layout.columns.get("label"), layout.columns["label"]]
    for name, cells in target.table.columns.items():
        if column_key(name) not in map(column_key, hidden) and not isinstance(cells[0], bytes | dict):
            columns[name] = [cell_text(cells[index]) for index in kept]
    if output:
        write_table(output, columns, classes)
    return DataFrame(columns, index=kept).astype({"label": object})


def predictions(data: Data, read: FileRows, answers: Mapping[str, Sequence], output: Path | None) -> DataFrame:
    """Return the rows with the columns `answers`, which skipped rows lack, and write them if there is an `output`."""
    columns, prefix = {name: list(map(_plain, cells)) for name, cells in read.table.columns.items()}, ""
    while {prefix + name for name in answers} & columns.keys():
        prefix += "new_"
    added = {
        prefix + name: list(map(dict(zip(read.kept, values, strict=True)).get, range(len(read.table))))
        for name, values in answers.items()
    }
    if output:
        write_table(output, {**columns, **added})
    return (data if isinstance(data, DataFrame) else DataFrame(read.table.columns)).assign(**added)


def keep_table(read: FileRows, layout: Layout, path: Path) -> None:
    """Store the rows of a frame or `Dataset`, so that `ask` finds them again in another process."""
    columns: dict[str, list] = {name: [_plain(cell) for cell in cells] for name, cells in read.table.columns.items()}
    columns.pop(read.layout.columns.get("label", ""), None)
    if "image" in read.layout.columns:
        (name,) = read.layout.inputs
        images = dict(zip(read.kept, read.rows.with_format("arrow")[layout.inputs[0]].to_pylist(), strict=True))
        columns[name] = [images.get(index) for index in range(len(read.table))]
    with staged(path) as draft:
        parquet.write_table(pa.table(columns), draft)


def _path_of(image: Stored, folder: Path) -> str:
    if image["bytes"] is None:
        return image["path"]
    kind = str(Image.open(io.BytesIO(image["bytes"])).format).lower()
    path = folder.absolute() / f"{hashlib.sha256(image['bytes']).hexdigest()[:16]}.{kind}"
    with staged(path) as draft:
        draft.write_bytes(image["bytes"])
    return str(path)


def _plain(cell: object) -> str:
    if is_embedded(cell):
        return cell_text(cell["path"]) if isinstance(cell, dict) else ""
    return cell_text(cell).encode(errors="replace").decode()
