"""The tables that `ask` and `predict` write and return."""

import hashlib
import io
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from pandas import ArrowDtype, DataFrame, Series, concat
from PIL import Image

from hf_divbias.data.files import Data, FileRows
from hf_divbias.data.images import Stored
from hf_divbias.data.label_columns import class_columns
from hf_divbias.data.layout import ASKED, ASKED_IMAGE, Layout
from hf_divbias.data.rows import stored_rows
from hf_divbias.data.spelling import cell_text, column_key
from hf_divbias.data.table import Dialect, Table, cells_of, frame_of, is_embedded
from hf_divbias.data.writing import check_destination, write_table
from hf_divbias.disk import staged
from hf_divbias.errors import UserError
from hf_divbias.reporting.contact_sheet import contact_sheet

logger = logging.getLogger(__name__)


def check_questions(output: Path, layout: Layout, overwrite: bool) -> None:
    """Refuse, before the work is done, to write over the table or its contact sheet."""
    check_destination(output, overwrite)
    if layout.modality == "image" and (sheet := output.with_suffix(".png")).exists() and not overwrite:
        raise UserError(f"{sheet}, the contact sheet, exists already. Name another --output_file, or add --overwrite.")


def questions(
    target: FileRows, indices: np.ndarray, layout: Layout, classes: Sequence[str], output: Path | None, folder: Path
) -> DataFrame:
    """Return these rows as they came, with an empty `label`, and write them if there is an `output`.

    Images that lie in no file are given one, beside the output or else in `folder`.
    """
    kept = [target.kept[index] for index in indices]
    table = target.table.take(kept)
    inputs = {
        own if column_key(own) == column_key(name) else name: table.columns[own]
        for own, name in zip(target.layout.inputs, layout.inputs, strict=True)
    }
    if layout.modality == "image":
        paths = _show_images([row[0] for row in stored_rows(target.rows, layout.inputs, indices)], output, folder)
        ((name, cells),) = inputs.items()
        named = not table.path.is_dir() and not any(map(is_embedded, cells)) and cells != paths
        inputs = {name: cells, ASKED_IMAGE: paths} if named else {name: paths}
    ours = {**inputs, "label": [""] * len(kept), ASKED: list(table.numbers)}
    others = _without_labels(table, target.layout, layout, classes, ours)
    number = "asked_number" if "number" in map(column_key, (*ours, *others)) else "number"
    frame = _beside(frame_of([number, *ours], [range(1, len(kept) + 1), *ours.values()]), others)
    if output:
        write_table(output, frame, classes, Dialect(table.dialect.separator))
    return _with_usual_types(frame).set_axis(kept).astype({"label": object})


def predictions(data: Data, read: FileRows, answers: Mapping[str, Sequence], output: Path | None) -> DataFrame:
    """Return the rows with the columns `answers`, which skipped rows lack, and write them if there is an `output`."""
    table, prefix = read.table, ""
    while {prefix + name for name in answers} & set(map(column_key, table.original)):
        prefix += "new_"
    added = {
        prefix + name: list(map(dict(zip(read.kept, values, strict=True)).get, range(len(table))))
        for name, values in answers.items()
    }
    if output:
        frame = _beside(_with_index(table.original), frame_of(list(added), added.values()))
        write_table(output, frame, dialect=table.dialect)
    return (data if isinstance(data, DataFrame) else _with_usual_types(table.original)).assign(**added)


def keep_table(read: FileRows, layout: Layout, path: Path) -> None:
    """Store the rows of a frame or `Dataset`, so that `ask` finds them again in another process."""
    table = read.table
    inputs = {name: table.columns[own] for own, name in zip(read.layout.inputs, layout.inputs, strict=True)}
    if layout.modality == "image":
        images = dict(zip(read.kept, read.rows.with_format("arrow")[layout.inputs[0]].to_pylist(), strict=True))
        inputs = {layout.inputs[0]: [images.get(index) for index in range(len(table))]}
    others = _without_labels(table, read.layout, layout, (), inputs)
    write_table(path, _beside(others, frame_of(list(inputs), inputs.values())))


def _without_labels(
    table: Table, own: Layout, layout: Layout, classes: Sequence[str], written: Iterable[str]
) -> DataFrame:
    """Return the other columns, such as a ticket's id. Labels are not passed on, in any form, and nor are images."""
    labels = [own.columns.get("label", ""), layout.columns["label"], *class_columns(table, classes)]
    hidden = [*written, *labels, *(name.partition(".")[0] for name in labels)]
    if not {*own.inputs} <= set(map(cell_text, table.original)):  # A labelling tool's export, with nested columns.
        hidden.append("annotations")
    keys, frame = set(map(column_key, filter(None, hidden))), _with_index(table.original)
    shown = [column_key(name) not in keys and not _holds_pictures(cells) for name, cells in frame.items()]
    return frame.loc[:, shown]


def _holds_pictures(column: Series) -> bool:
    return any(isinstance(cell, dict) and is_embedded(cell) for cell in cells_of(column[:1]))


def _with_index(frame: DataFrame) -> DataFrame:
    """An index that has a name is a column, such as an id."""
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return frame.reset_index(named) if named else frame


def _beside(*frames: DataFrame) -> DataFrame:
    return concat([frame.reset_index(drop=True) for frame in frames], axis=1)


def _with_usual_types(frame: DataFrame) -> DataFrame:
    """Give columns the types that pandas would, unless a gap would turn whole numbers into floats."""
    frame = frame.reset_index(drop=True).set_axis(list(frame), axis=1)
    for index, (_, column) in enumerate(list(frame.items())):
        if column.dtype == object or isinstance(column.dtype, ArrowDtype):
            plain = Series(cells_of(column), dtype=object)
            frame.isetitem(index, plain if plain.hasnans else plain.infer_objects())
    return frame


def _show_images(images: list[Stored], output: Path | None, folder: Path) -> list[str]:
    """Return each image's file, and draw the contact sheet beside any output."""
    if output:
        with staged(output.with_suffix(".png")) as draft:
            contact_sheet(images).save(draft, "PNG")
        logger.info(f"{output.with_suffix('.png')} shows the images by number.")
    home = output.with_name(f"{output.stem}_images") if output else folder / "questions_images"
    return [_path_of(image, home) for image in images]


def _path_of(image: Stored, folder: Path) -> str:
    if image["bytes"] is None:
        return image["path"]
    kind = str(Image.open(io.BytesIO(image["bytes"])).format).lower()
    path = folder.absolute() / f"{hashlib.sha256(image['bytes']).hexdigest()[:16]}.{kind}"
    with staged(path) as draft:
        draft.write_bytes(image["bytes"])
    return str(path)
