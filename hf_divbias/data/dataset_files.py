"""The files or data sets behind `--dataset`, by split."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import pyarrow as pa
from datasets import Dataset, load_dataset_builder
from huggingface_hub import HfFileSystem, hf_hub_download
from huggingface_hub.hf_file_system import HfFileSystemResolvedRepositoryPath
from pyarrow import parquet

from hf_divbias.data.files import Source
from hf_divbias.data.formats import PARQUET, may_hold_rows, table_ending
from hf_divbias.data.image_files import visible_files
from hf_divbias.data.images import ENDINGS
from hf_divbias.data.loading import is_saved, open_dataset, opening
from hf_divbias.data.parquet import decoded_size, plain_features
from hf_divbias.data.splits import split_in
from hf_divbias.errors import UserError, first_line

logger = logging.getLogger(__name__)

MOST_LOADED_BYTES = 2**28  # Larger Parquet files and data sets are mapped from disk.

_SHARD = re.compile(r"[-_. ]*(part|shard)?[-_. ]*\d+(-of-\d+.*)?$")
_FLAGS = "Name the files to read with --train_file, --test_file and the like."


def find_sources(name: str, config: str | None = None) -> dict[str, Source]:
    """Return the splits of a folder or a Hub id. Tables and images are left for our own reader."""
    root = Path(name).expanduser()
    if root.is_dir():
        name = str(root.resolve())  # `datasets` names its cache after the folder, and `.` has no name.
    if is_saved(name):
        return dict(open_dataset(name))
    files = _in_folder(root) if root.is_dir() and not config and not _has_configs(root) else _in_card(name, config)
    if not files:
        return dict(open_dataset(name, config))
    return _mapped(files) or {split: paths if len(paths) > 1 else paths[0] for split, paths in files.items()}


def _has_configs(root: Path) -> bool:
    card = root / "README.md"
    return card.is_file() and bool(re.search(rb"^(configs|dataset_info):", card.read_bytes(), re.MULTILINE))


def _in_card(name: str, config: str | None) -> dict[str, list[Path]]:
    """Return the CSV or JSON files of a config. Return nothing if `datasets` should load it, as for typed data."""
    with opening(name):
        builder = load_dataset_builder(name, config)
        files = {str(split): list(map(str, own)) for split, own in (builder.config.data_files or {}).items()}
        endings = {table_ending(Path(file)) for own in files.values() for file in own}
        described = builder.info.features or any(
            getattr(builder.config, one, None) for one in ("names", "column_names")
        )
        if described or builder.name not in ("csv", "json") or None in endings:
            return {}
        return {split: list(map(_local, own)) for split, own in files.items()}


def _local(file: str) -> Path:
    if not file.startswith("hf://"):
        return Path(file)
    found = HfFileSystem().resolve_path(file)
    assert isinstance(found, HfFileSystemResolvedRepositoryPath)
    return Path(hf_hub_download(found.repo_id, found.path_in_repo, repo_type="dataset", revision=found.revision))


def _mapped(files: Mapping[str, Sequence[Path]]) -> dict[str, Source]:
    """Return Parquet files that are too large for memory as data sets on disk, and nothing for any others."""
    paths = [path for own in files.values() for path in own]
    if any(path.is_dir() or table_ending(path) not in PARQUET for path in paths):
        return {}
    try:
        size = 0
        if all((size := size + decoded_size(path, MOST_LOADED_BYTES)) <= MOST_LOADED_BYTES for path in paths):
            return {}
        features = {split: plain_features(parquet.read_schema(own[0])) for split, own in files.items()}
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"A file in {paths[0].parent} cannot be read as Parquet: {first_line(error)}") from error
    with opening(str(paths[0].parent)):
        return {
            split: Dataset.from_parquet(list(map(str, own)), features=features[split], columns=list(features[split]))
            for split, own in files.items()
        }


def _in_folder(root: Path) -> dict[str, list[Path]]:
    """Find the splits: tables named after splits, or else image folders so named, or else everything as `train`."""
    files = [path.relative_to(root) for path in visible_files(root)]
    images = [path for path in files if path.suffix.lower() in ENDINGS]
    tables = [path for path in files if may_hold_rows(path)]
    if images:  # Deeper down, tables belong to the folder of their images.
        pictured = {path.parts[0] for path in images}
        tables = [path for path in tables if path.parts[0] not in pictured or len(path.parts) == 1]
    outer = {path.parts[0] for path in images}
    if not tables and len(outer) == 1 and (root / min(outer)).is_dir() and not split_in(min(outer)):
        return _in_folder(root / min(outer))
    named = {path: name for path in tables if (name := _split_name(path))}
    if "train" in map(split_in, named.values()):
        found = _by_split(root, named)
    elif (folders := _split_folders(images)) and (not tables or any(len(path.parts) > 2 for path in images)):
        found = _by_split(root, folders)
    elif images and (not tables or len(images) > len(tables) + 1):
        return {"train": [root]}
    else:
        found = _by_split(root, named) | _lone_table(root, [path for path in tables if path not in named], bool(named))
    used = [path for own in found.values() for path in own]
    unread = [path for path in tables if root / path not in used]
    if all(path.is_dir() for path in used):
        unread += sorted({Path(name) for name in outer if root / name not in used})
    if unread and found:
        logger.warning(f"{root}: passed over what names no split: {', '.join(map(str, unread[:10]))}.")
    return found


def _split_name(path: Path) -> str | None:
    """Return the name of the file, or else of a folder above it, that names a split. Shard numbers are dropped."""
    stem = (path.with_suffix("") if path.suffix.lower() == ".gz" else path).stem
    return next(filter(split_in, (_SHARD.sub("", stem), *path.parts[-2::-1])), None)


def _split_folders(images: Sequence[Path]) -> dict[Path, str]:
    """Return the folders that are splits. A folder `train` beside `bus`, with no subfolders, is a class."""
    outer = {path.parts[0] for path in images if path.parts[1:]}
    named = {name for name in outer if split_in(name)}
    nested = any(split_in(path.parts[0]) == "train" and len(path.parts) > 2 for path in images)
    if "train" in map(split_in, named) and (named == outer or (nested and len({*map(split_in, named)}) > 1)):
        return {Path(name): name for name in sorted(named)}
    return {}


def _by_split(root: Path, named: Mapping[Path, str]) -> dict[str, list[Path]]:
    """Join the parts of each split. Several test or selection sets keep their own names, such as `test_hard`."""
    names: dict[str | None, set[str]] = defaultdict(set)
    for name in named.values():
        names[split_in(name)].add(name)
    paired = {name.partition("_")[2] for name in names["selection"]} & {n.partition("_")[2] for n in names["test"]}
    found = defaultdict(list)
    for path, name in named.items():
        split, suffix = str(split_in(name)), name.partition("_")[2]
        if split not in ("train", "target") and (len(names[split]) > 1 or suffix in paired):
            own = "_".join(word for word in re.findall(r"[^\W_]+", name) if split_in(word) != split)
            split = f"{split}_{own}" if own else split
        found[split].append(root / path)
    for split, paths in found.items():
        _refuse_copies(root, split, paths)
    return dict(found)


def _refuse_copies(root: Path, split: str, paths: Sequence[Path]) -> None:
    """Stop unless the files are shards: in one folder, with names that differ only in a number."""
    if len({(path.parent, _SHARD.sub("", path.name.split(".")[0]), table_ending(path)) for path in paths}) > 1:
        listed = ", ".join(str(path.relative_to(root)) for path in paths[:10])
        if len({(path.parent, table_ending(path)) for path in paths}) > 1 or split_in(paths[0].parent.name) != split:
            raise UserError(f"{root} has several files that may be {split}: {listed}. {_FLAGS}")


def _lone_table(root: Path, tables: Sequence[Path], others_named: bool) -> dict[str, list[Path]]:
    paths = [root / path for path in tables if table_ending(path) != ".txt"] or [root / path for path in tables]
    if not paths and others_named:
        raise UserError(f"{root} has no file or folder called train. {_FLAGS}")
    _refuse_copies(root, "train", paths)
    return {"train": paths} if paths else {}
