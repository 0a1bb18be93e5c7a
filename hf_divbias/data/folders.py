"""A folder of images as a table."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from hf_divbias.data.columns import USUAL_NAMES, find_column, named
from hf_divbias.data.formats import may_hold_rows
from hf_divbias.data.image_files import ImageFinder, visible_files
from hf_divbias.data.images import is_image
from hf_divbias.data.label_columns import as_flags
from hf_divbias.data.spelling import cell_text, value_key
from hf_divbias.data.splits import holds_out, may_mark_splits, split_in
from hf_divbias.data.table import Table, is_categorical
from hf_divbias.errors import UserError

logger = logging.getLogger(__name__)

FOLDER = "folder"  # As a label column, it takes the folders' names although a table lists the images.

_SPARE = re.compile(r"(^|[\W_])(pred|predict|inference|extra|unsup)$", re.IGNORECASE)  # Folders beside splits.
_LAYOUTS = "Lay them out as CLASS/image or ENVIRONMENT/CLASS/image, or give a table that lists them by path."


class NoClassFoldersError(UserError):
    """The images of a folder lie in no folders of classes."""


def read_folder(root: Path, labelled: bool, label: str | None, open_table: Callable[[Path], Table]) -> Table:
    """List the images at any depth.

    Args:
        labelled: Whether to take labels and environments: from a table that lists the images, or else from the
            folders' names.
        label: The name of that table's label column, if it is known.
    """
    files = {path: is_image(path) for path in visible_files(root)}
    images = [path.relative_to(root) for path in files if files[path]]
    if not images:
        raise UserError(f"The folder {root} holds no images. Unpack any archive. For a table, name the file itself.")
    others = [path for path in files if not files[path]]
    listings = _listings(root, others, open_table) if labelled else []
    if others := [path for path in others if path not in (listing.path for listing in listings)]:
        example = others[0].relative_to(root)
        logger.info(f"{root}: passed over {len(others):,} files that are not images, such as {example}.")
    if listings:
        return _from_listing(root, Table.joined(listings), images, label)
    table = Table.from_cells(root, ["image"], [[path.as_posix() for path in images]], ())
    if labelled:
        _refuse_splits(root, images)
        _add_labels(table, [path.parts[:-1] for path in images])
    return table


def _split_folders(images: Sequence[Path]) -> set[str]:
    """Return the top folders if they are splits. A folder `train` beside `bus` may be a class."""
    outer = {path.parts[0] for path in images if path.parts[1:]}
    splits = {split_in(name) for name in outer if not _SPARE.search(name)}
    nested = holds_out(outer) and any(split_in(path.parts[0]) and path.parts[2:] for path in images)
    return outer if nested or (len(splits) > 1 and None not in splits) else set()


def _refuse_splits(root: Path, images: Sequence[Path]) -> None:
    if outer := _split_folders(images):
        loose = all(len(path.parts) <= 2 for path in images)
        advice = f"Their images lie in no folder of a class. {_LAYOUTS}" if loose else f"Give it as --dataset {root}."
        raise UserError(f"{root} holds the splits {', '.join(sorted(outer))}, which are not classes. {advice}")


def _listings(root: Path, files: Sequence[Path], open_table: Callable[[Path], Table]) -> list[Table]:
    """Return the files called `metadata`, at any depth, or else the one table at the top that lists the images."""
    tables = [path for path in files if may_hold_rows(path)]
    if declared := [path for path in tables if path.name.lower().startswith("metadata.")]:
        found = [_located(root, open_table(path)) for path in declared]
        if listings := [table for table in found if table is not None]:
            return listings
    listings = []
    for path in (path for path in tables if path.parent == root and path not in declared):
        try:
            table = _located(root, open_table(path))
        except UserError:  # It may be anything, and is named among the files that are passed over.
            continue
        listings += [] if table is None else [table]
    if len(listings) > 1:
        names = ", ".join(table.path.name for table in listings)
        raise UserError(f"{root} holds several tables that list its images: {names}. Give one in place of the folder.")
    return listings


def _located(root: Path, table: Table) -> Table | None:
    """Return the table with its image column first, as paths from `root`, or None if it has no such column."""
    finder = ImageFinder(table)
    column = next(filter(finder.names_images, _usual_first(table.columns)), None)
    if column is None:
        return None
    faults = dict(table.faults)
    paths = [Path(image["path"] or "") for image in finder.find(column, faults)]
    cells = [path.relative_to(root.absolute()) if path.is_relative_to(root.absolute()) else path for path in paths]
    rest = {name: own for name, own in table.columns.items() if name != column}
    return replace(table, columns={column: [path.as_posix() for path in cells], **rest}, faults=faults)


def _usual_first(columns: Collection[str]) -> list[str]:
    return sorted(columns, key=lambda name: not named(name, USUAL_NAMES["image"]))


def _from_listing(root: Path, table: Table, images: Sequence[Path], label: str | None) -> Table:
    listed = [Path(cell) for cell in next(iter(table.columns.values()))]
    if unlisted := sorted({*images} - {*listed}):
        logger.warning(
            f"{root}: left out {len(unlisted):,} images that {table.path.name} does not list, such as {unlisted[0]}."
        )
    source, names = table.path, list(table.columns)
    table = replace(table, path=root, files=table.files or [table.path] * len(table))
    one_for_each = sum(bool(as_flags(cells)) for cells in table.columns.values()) > 1
    if _split_folders(listed) and not any(map(may_mark_splits, names)):
        table.columns["split"] = [path.parts[0] for path in listed]
    if label == FOLDER:
        table.columns.setdefault(FOLDER, [path.parent.name for path in listed])
    if (label and named(label, list(table.columns))) or table.label or find_column("label", names) or one_for_each:
        logger.info(f"{root}: the images are read as {source.name} lists them.")
    elif candidates := [name for name in names[1:] if _may_be_labels(table, name, listed)]:
        raise UserError(
            f"{source} lists the images, and its column {candidates[0]!r} may hold their labels. If so, give "
            f"--label_column {candidates[0]}. If the folders' names are the labels, give --label_column {FOLDER}."
        )
    else:
        _refuse_splits(root, listed)
        _add_labels(table, [path.parts[:-1] for path in listed])
    return table


def _may_be_labels(table: Table, name: str, listed: Sequence[Path]) -> bool:
    """Say whether a categorical column with no other role groups the images differently from their folders."""
    if find_column("group", [name]) or may_mark_splits(name) or not is_categorical(table.columns[name]):
        return False
    pairs = set(zip(map(cell_text, table.columns[name]), (path.parent.name for path in listed), strict=True))
    return not len(pairs) == len({value for value, _ in pairs}) == len({folder for _, folder in pairs})


def _add_labels(table: Table, folders: list[tuple[str, ...]]) -> None:
    depth = Counter(map(len, folders)).most_common(1)[0][0]
    if not depth:
        raise NoClassFoldersError(f"The images of {table.path} lie in no folder of a class. {_LAYOUTS}")
    if depth > 2:
        raise UserError(f"The images of {table.path} lie {depth} folders deep. {_LAYOUTS}")
    if depth == 2:
        _check_environments(table.path, {(value_key(parts[0]), value_key(parts[1])) for parts in folders if parts[1:]})
    images = next(iter(table.columns.values()))
    for name, level in (("label", -1), ("environment", 0))[:depth]:
        table.columns.setdefault(name, [parts[level] if len(parts) == depth else None for parts in folders])
    for index, parts in enumerate(folders):
        if len(parts) != depth:
            table.faults[index] = f"{images[index]} lies {len(parts)} folders deep, and most lie {depth}"


def _check_environments(root: Path, pairs: set[tuple[str, str]]) -> None:
    outer, inner = map(set, zip(*pairs, strict=True))
    if len(inner) > 1 and all(map(split_in, inner)):
        raise UserError(
            f"The folders of {root} hold the splits {', '.join(sorted(inner))}, which are not classes. Lay the images "
            "out as SPLIT/CLASS/image, and give that to --dataset."
        )
    if len(outer) > 1 and len(inner) == len(pairs):
        raise UserError(
            f"No two folders of {root} have a subfolder in common, so they are not environments that hold the same "
            f"classes. {_LAYOUTS}"
        )
