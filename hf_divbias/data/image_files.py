"""Find the image file that a cell names by its path, its file name or its id."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from urllib.parse import unquote

from tqdm.auto import tqdm

from hf_divbias.data.images import ENDINGS, Stored, fault_of
from hf_divbias.data.spelling import cell_text, value_key
from hf_divbias.data.splits import split_in
from hf_divbias.data.table import Table, is_embedded, sample_texts
from hf_divbias.errors import UserError

logger = logging.getLogger(__name__)

_SYSTEM_FILES = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", "@eaDir", "$RECYCLE.BIN")
_RUN_MARKER = "run.yaml"  # A run's own output may lie among the data.
_DEPTH, _MOST_FILES = 4, 1_000_000  # How far images are looked for beside a table.
_UPLOADED = re.compile(r"^[0-9a-f]{8}-(?=.)")  # What Label Studio puts before the name of a file.


def visible_files(folder: Path, depth: int = -1, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files in a fixed order, following links but not cycles. `depth` limits the levels searched."""
    try:
        paths = sorted(folder.iterdir(), key=lambda path: (path.name.casefold(), path.name))
    except PermissionError as error:
        if depth < 0:
            raise UserError(f"The folder {folder} cannot be read: {error.strerror}.") from error
        return
    for path in (path for path in paths if not path.name.startswith(".") and path.name not in _SYSTEM_FILES):
        if not path.is_dir():
            yield path
        elif depth and path.resolve() not in (*above, folder.resolve()) and not is_file(path / _RUN_MARKER):
            yield from visible_files(path, depth - 1, (*above, folder.resolve()))


class ImageFinder:
    """Finds the images of one table: by their paths or, if most of those lead nowhere, by name in folders beside it.

    Args:
        folder: The only place to look in, if the user named one.
    """

    def __init__(self, table: Table, folder: str | Path | None = None) -> None:
        self.table, self.folder = table, Path(folder).expanduser() if folder else None
        if self.folder and not self.folder.is_dir():
            raise UserError(f"--image_folder is {folder}, but there is no such folder.")
        self.root = table.path if table.path.is_dir() else self.folder or table.path.parent

    def names_images(self, column: str) -> bool:
        """Say whether most cells of a column are distinct and name an image that exists."""
        names = sample_texts(self.table.columns[column], 50)
        if 2 * len({*names}) <= len(names) or any(len(name) > 300 for name in names):
            return False
        return 2 * sum(bool(self._candidates(name)) for name in names) > len(names)

    def find(self, column: str, faults: dict[int, str]) -> list[Stored]:
        """Return each row's image. Where a name fits several files, the row gets a fault."""
        cells = self.table.columns[column]
        contents = [cell["bytes"] if isinstance(cell, dict) and is_embedded(cell) else cell for cell in cells]
        names = {index: _name_in(cell) for index, cell in enumerate(cells) if not isinstance(contents[index], bytes)}
        paths = {index: self._direct(name) for index, name in names.items()}
        lost = {index: cell_text(names[index]) for index, path in paths.items() if not is_file(path)}
        if 2 * sum(map(bool, lost.values())) > len(names):
            paths |= self._search(lost, {path.resolve() for path in paths.values() if is_file(path)}, faults)
        return [
            {"bytes": None, "path": str(paths[index].absolute())} if index in paths else {"bytes": cell, "path": None}
            for index, cell in enumerate(contents)
        ]

    def checked(self, column: str, faults: dict[int, str], quiet: bool) -> list[Stored]:
        """Like `find`, but also decode each image, and give a fault to each row whose image cannot be used."""
        cells, images = self.table.columns[column], self.find(column, faults)
        exists = any(image["bytes"] is not None or is_file(Path(image["path"])) for image in images)
        if not self.table.path.is_dir() and any(cells) and not exists:
            example = cell_text(next(filter(None, cells)))
            raise UserError(
                f"{self.table.path}: the column {column!r} names images, such as {example}, but there is no such "
                f"file in {self.root} or below it. Name their folder with --image_folder."
            )
        with ThreadPoolExecutor(4) as pool:
            checks = tqdm(pool.map(fault_of, images), "Checking images", len(cells), disable=quiet or None, delay=2)
            for index, fault in enumerate(checks):
                name = "the image" if is_embedded(cells[index]) else cell_text(cells[index])
                if fault:
                    faults.setdefault(index, f"{name}: {fault}" if name else f"the column {column!r} is empty")
        return images

    def _direct(self, name: str) -> Path:
        """Resolve a path against the image folder or the table's folder, or else the working directory."""
        if self.table.path.is_dir():
            return self.root / name
        texts = name.strip().replace("\0", ""), cell_text(name).replace("\\", "/")
        forms = [Path(text).expanduser() if text.startswith("~/") else Path(text) for text in texts]
        paths = [base / form for base in ((self.root,) if self.folder else (self.root, Path())) for form in forms]
        return next(filter(is_file, paths), paths[0])

    def _search(self, names: dict[int, str], claimed: set[Path], faults: dict[int, str]) -> dict[int, Path]:
        candidates = {index: self._candidates(name) for index, name in names.items() if name}
        shares = Counter(folder for paths in candidates.values() for folder in {path.parent for path in paths})
        found = {}
        for index, paths in candidates.items():
            best = self._likeliest(index, names[index], paths, shares)
            if len(best) > 1:
                faults.setdefault(
                    index, f"{names[index]} may be {best[0]} or {best[1]}; name the right folder with --image_folder"
                )
            if best and best[0].resolve() not in claimed:
                found[index] = best[0]
        found = _without_wrong_folders(found, names)
        if folders := sorted({str(path.parent) for path in found.values()}):
            logger.info(f"{self.table.path}: found the images in {', '.join(folders[:3])}{', …' * (len(folders) > 3)}.")
        return found

    def _likeliest(self, index: int, name: str, paths: list[Path], shares: Counter[Path]) -> list[Path]:
        """Rank files of one name by their folders: named in the cell, by the table's split, in the row, or complete."""
        if len(paths) < 2:
            return paths
        row = {key for cells in self.table.columns.values() for key in map(value_key, sample_texts([cells[index]]))}
        split = split_in(self.table.path.stem)

        def rank(path: Path) -> tuple[int, bool, int, bool]:
            folders = path.relative_to(self.root).parts[:-1]
            by_row = len(row.intersection(map(value_key, folders)))
            by_table = split is not None and split in map(split_in, folders)
            return _shared_ending(name, path), by_table, by_row, shares[path.parent] == len(self.table)

        best = max(map(rank, paths))
        return [path for path in paths if rank(path) == best]

    def _candidates(self, name: str) -> list[Path]:
        last = _parts(name)[-1]
        keys = (last, unquote(last).split("?")[0], _UPLOADED.sub("", last), last.lstrip("0") or "0")
        return next(filter(None, map(self._index.get, keys)), [])

    @cached_property
    def _index(self) -> dict[str, list[Path]]:
        """The images by each name that a table may have for them. Spreadsheets drop the zeros before a number."""
        index = defaultdict(list)
        for path in islice(visible_files(self.root, _DEPTH), _MOST_FILES):
            if path.suffix.lower() in ENDINGS:
                name, stem = cell_text(path.name).casefold(), cell_text(path.stem).casefold()
                for key in {name, stem, stem.lstrip("0") or "0" if stem.isdigit() else stem}:
                    index[key].append(path)
        return dict(index)


def _name_in(cell: object) -> str:
    name = cell["path"] if isinstance(cell, dict) and is_embedded(cell) else cell
    return name if isinstance(name, str) else cell_text(name)


def _parts(name: str) -> list[str]:
    return re.split(r"[/\\]|%2f|%5c|\?d=", name.casefold())


def _shared_ending(name: str, path: Path) -> int:
    """Count the folders, from the last, that a cell and a file have in common."""
    pairs = zip(_parts(name)[-2::-1], _parts(str(path))[-2::-1], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _without_wrong_folders(found: dict[int, Path], names: dict[int, str]) -> dict[int, Path]:
    """Drop matches in the wrong folder, such as `dog/1.png` for a missing `cat/1.png`."""
    best: dict[Path, int] = {}
    shared = {index: _shared_ending(names[index], path) for index, path in found.items()}
    for index, path in found.items():
        best[path] = max(best.get(path, 0), shared[index])
    nested = 2 * sum(map(bool, shared.values())) > len(shared)
    return {index: path for index, path in found.items() if shared[index] == best[path] and shared[index] >= nested}


def is_file(path: Path) -> bool:
    """Like `Path.is_file`, for a path that may be any text."""
    try:
        return path.is_file()
    except (OSError, ValueError):
        return False


def mostly_image_names(names: Sequence[str]) -> bool:
    """Say whether most of these end as image files do."""
    return 2 * sum(name.lower().endswith(ENDINGS) for name in names) > len(names)
