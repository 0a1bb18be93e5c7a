"""The sheet of questions that `ask` writes and returns."""

import logging
from collections.abc import Sequence
from pathlib import Path

from pandas import DataFrame

from hf_divbias.data.frames import side_by_side, with_usual_types
from hf_divbias.data.images import Stored, image_file
from hf_divbias.data.layout import ASKED
from hf_divbias.data.spelling import column_key
from hf_divbias.data.table import Dialect, frame_of
from hf_divbias.data.writing import check_destination, write_table
from hf_divbias.disk import staged
from hf_divbias.errors import UserError
from hf_divbias.reporting.contact_sheet import contact_sheet
from hf_divbias.storage.target import Target

logger = logging.getLogger(__name__)


def check_output(output: Path, modality: str, overwrite: bool) -> None:
    """Refuse, before the work is done, to write over the sheet or its contact sheet unasked."""
    check_destination(output, overwrite)
    if modality == "image" and (sheet := output.with_suffix(".png")).exists() and not overwrite:
        raise UserError(f"{sheet}, the contact sheet, exists already. Name another --output_file, or add --overwrite.")


def question_sheet(
    target: Target, indices: Sequence[int], classes: Sequence[str], output: Path | None, images: Path
) -> DataFrame:
    """Return these rows as they came, with an empty column `label`, and write them if there is an `output`.

    Images that lie in no file are given one, beside the output or else in the folder `images`.
    """
    rows, count = target.frame.iloc[list(indices)], len(indices)
    inputs, others = rows.iloc[:, : target.width].copy(), rows.iloc[:, target.width :]
    if pictures := [row[0] for row in target.inputs(indices) if isinstance(row[0], dict)]:
        inputs[target.index.inputs[0]] = _show_images(pictures, output, images)
    number = "asked_number" if "number" in map(column_key, rows) else "number"
    answers = frame_of(["label", ASKED], [[""] * count, [target.index.numbers[index] for index in indices]])
    frame = side_by_side(frame_of([number], [range(1, count + 1)]), inputs, answers, others)
    if output:
        write_table(output, frame, classes, Dialect(target.index.separator))
    positions = [target.index.positions[index] for index in indices]
    return with_usual_types(frame).set_axis(positions).astype({"label": object})


def _show_images(images: list[Stored], output: Path | None, folder: Path) -> list[str]:
    """Return each image's file, and draw the contact sheet beside any output."""
    if output:
        with staged(output.with_suffix(".png")) as draft:
            contact_sheet(images).save(draft, "PNG")
        logger.info(f"{output.with_suffix('.png')} shows the images by number.")
        folder = output.with_name(f"{output.stem}_images")
    return [str(image_file(image, folder)) for image in images]
