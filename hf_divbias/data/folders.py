"""A folder of images as a table."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from hf_divbias.data.images import is_image
from hf_divbias.data.spelling import value_key
from hf_divbias.data.table import Table
from hf_divbias.errors import UserError

logger = logging.getLogger(__name__)

_LAYOUTS = "Lay them out as CLASS/image or ENVIRONMENT/CLASS/image, or give a table that lists them by path."
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}
_SYSTEM_FILES = ("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir", "$RECYCLE.BIN")


def read_folder(root: Path, labelled: bool) -> Table:
    """List the images at any depth. If `labelled`, the folders' names give the class and the environment."""
    files = {path: is_image(path) for path in _walk(root, ())}
    images = [path.relative_to(root) for path in files if files[path]]
    if others := [str(path.relative_to(root)) for path in files if not files[path]]:
        logger.info(f"{root}: passed over {len(others):,} files that are not images, such as {others[0]}.")
    if not images:
        raise UserError(f"The folder {root} holds no images. For a table, name the file itself.")
    table = Table(root, {"image": [path.as_posix() for path in images]}, range(1, len(images) + 1))
    if labelled:
        _add_labels(table, [path.parts[:-1] for path in images])
    return table


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Yield the visible files in a fixed order, through links but not round in circles."""
    for path in sorted(folder.iterdir(), key=lambda path: (path.name.casefold(), path.name)):
        if path.name.startswith(".") or path.name in _SYSTEM_FILES:
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in (*above, folder.resolve()):
            yield from _walk(path, (*above, folder.resolve()))


def _add_labels(table: Table, folders: list[tuple[str, ...]]) -> None:
    depth = Counter(map(len, folders)).most_common(1)[0][0]
    if depth not in (1, 2):
        where = f"{depth} folders deep" if depth else "in no folder of a class"
        raise UserError(f"The images of {table.path} lie {where}. {_LAYOUTS}")
    if depth == 2:
        _check_environments(table.path, {(value_key(parts[0]), value_key(parts[1])) for parts in folders if parts[1:]})
    for name, level in (("label", -1), ("environment", 0))[:depth]:
        table.columns[name] = [parts[level] if len(parts) == depth else None for parts in folders]
    for index, parts in enumerate(folders):
        if len(parts) != depth:
            table.faults[index] = (
                f"{table.columns['image'][index]} lies {len(parts)} folders deep, and most lie {depth}"
            )


def _check_environments(root: Path, pairs: set[tuple[str, str]]) -> None:
    outer, inner = map(set, zip(*pairs, strict=True))
    if len(outer) > 1 and outer <= _SPLITS:
        raise UserError(
            f"{root} holds the splits {', '.join(sorted(outer))}. Give each by itself, with --train_file, "
            "--validation_file and --test_file."
        )
    if len(outer) > 1 and len(inner) == len(pairs):
        raise UserError(
            f"No two folders of {root} have a subfolder in common, so they are not environments that hold the same "
            f"classes. {_LAYOUTS}"
        )
