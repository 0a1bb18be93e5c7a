"""Build a data set, write it as one config of a folder that `load_dataset` opens, and push that config."""

import json
import logging
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hf_divbias import __version__
from hf_divbias.builders import get_builder
from hf_divbias.builders.base import Built
from hf_divbias.builders.build import build_dataset, parse_options
from hf_divbias.disk import cache_key, lock, staged, write_text
from hf_divbias.errors import UserError
from hf_divbias.hub.dataset_card import DEFAULT_CONFIG, Variant, configs_in, with_variant
from hf_divbias.hub.parquet import write_splits
from hf_divbias.hub.upload import CARD, Contents, Destination, HubError, check_access, read_contents, upload

logger = logging.getLogger(__name__)

_RECORD = ".variant.json"  # Lets a later call push the config without building it again.


@dataclass(frozen=True)
class Publication:
    """One config of a data set: what to build, and where to put it.

    Attributes:
        overwrite: Build again, and replace a config of the same name in the folder and on the Hub.
    """

    name: str
    output_dir: Path
    options: Mapping[str, Any] = field(default_factory=dict)
    data_root: Path | None = None
    seed: int = 42
    config: str = DEFAULT_CONFIG
    destination: Destination | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9](?:[\w.-]{0,62}[A-Za-z0-9])?", self.config, re.ASCII) or self.config == CARD:
            raise UserError(
                f"config_name is {self.config!r}, but must be up to 64 letters and digits, with . _ or - between them."
            )

    @property
    def folder(self) -> Path:
        """Where the config's Parquet files go."""
        return self.output_dir / self.config

    @property
    def key(self) -> str:
        """A hash of all settings that affect the rows."""
        options, seed = parse_options(get_builder(self.name), self.options, self.seed)
        return cache_key(self.name, asdict(options), seed, self.data_root and self.data_root.resolve(), __version__)


def publish_dataset(job: Publication) -> None:
    """Make every check, then build and push. A config that the same settings have built already is only pushed."""
    variant = _finished_variant(job)
    destination = check_access(job.destination) if job.destination else None
    if destination:
        _check_repository(job, destination)
    if variant:
        logger.info("%s already holds this config, so it is not built again.", job.output_dir)
    else:
        variant = _write(job, build_dataset(job.name, job.options, job.data_root, job.seed))
        logger.info("Wrote %s. Open it with load_dataset(%r, %r).", job.name, str(job.output_dir), job.config)
    if destination:
        try:
            logger.info("Pushed: %s", _push(job, variant, destination))
        except HubError as error:
            raise HubError(f"{error}\nThe data set is intact in {job.output_dir}.") from None


def _finished_variant(job: Publication) -> Variant | None:
    """Return the config if the folder holds it already, having refused a folder where something would be lost."""
    key, configs = job.key, configs_in(_local_card(job))
    if job.output_dir.exists() and not job.output_dir.is_dir():
        raise UserError(f"output_dir is {job.output_dir}, which is a file.")
    foreign = job.folder.exists() and not (job.folder / _RECORD).is_file()
    if foreign or (not any(configs.values()) and any(job.output_dir.glob("[!.]*"))):
        raise UserError(f"{job.output_dir} holds files that no data set script wrote. Choose an empty --output_dir.")
    if job.overwrite or not job.folder.exists():
        return None
    variant = Variant(**json.loads((job.folder / _RECORD).read_text(encoding="utf-8")))
    if variant.key != key:
        raise UserError(_name_taken(job.output_dir, job.config))
    whole = all((job.output_dir / name).is_file() for names in variant.files.values() for name in names)
    return variant if whole and configs.get(job.config) == key else None


def _check_repository(job: Publication, destination: Destination) -> Contents:
    contents = read_contents(destination)
    configs = configs_in(contents.card)
    data = [name for name in contents.files if not name.startswith((".", CARD, "LICENSE"))]
    if data and not configs:
        raise UserError(
            f"{destination.repo_id} holds files, such as {data[0]}, that its card lists under no config. "
            "Adding one would hide them from `load_dataset`. Push to another repository."
        )
    occupied = job.config in configs or any(name.startswith(f"{job.config}/") for name in data)
    if occupied and configs.get(job.config) != job.key and not job.overwrite:
        raise UserError(_name_taken(destination.repo_id, job.config))
    return contents


def _name_taken(place: Path | str, config: str) -> str:
    return (
        f"{place} already has a config {config!r}, built with other settings. "
        "Add this one beside it with another --config_name, or replace it with --overwrite."
    )


def _local_card(job: Publication) -> str | None:
    path = job.output_dir / CARD
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else None


def _write(job: Publication, built: Built) -> Variant:
    job.output_dir.mkdir(parents=True, exist_ok=True)
    with lock(job.output_dir / CARD), staged(job.folder) as draft:
        _finished_variant(job)  # Another script may have taken the name during the build.
        variant = _describe(job, built, write_splits(built.splits, draft))
        record = json.dumps(asdict(variant), default=lambda number: number.item())
        (draft / _RECORD).write_text(record, encoding="utf-8")
        # The card goes first: without it, `load_dataset` would guess at the splits instead of failing.
        write_text(job.output_dir / CARD, with_variant(_local_card(job), variant, "FOLDER_OR_HUB_ID"))
    return variant


def _push(job: Publication, variant: Variant, destination: Destination) -> str:
    """Add to the Hub's card and not the folder's, since either place may have configs that the other lacks."""
    contents = _check_repository(job, destination)
    with TemporaryDirectory() as root:
        Path(root, CARD).write_text(with_variant(contents.card, variant, destination.repo_id), encoding="utf-8")
        folders = {"": Path(root), job.config: job.folder}
        return upload(destination, folders, f"Add {job.name} as the config {job.config}", contents.commit)


def _describe(job: Publication, built: Built, files: Mapping[str, list[str]]) -> Variant:
    builder = get_builder(job.name)
    label = next(iter(built.splits.values())).features.get("label")
    return Variant(
        name=job.name,
        config=job.config,
        key=job.key,
        description=builder.description,
        task=builder.task,
        files={split: [f"{job.config}/{name}" for name in names] for split, names in files.items()},
        rows=built.splits.num_rows,
        labels=getattr(label, "names", []),
        facts={split: dict(facts) for split, facts in built.facts.items()},
        notes=[_without_paths(note, _local_paths(job)) for note in built.notes],
        sources=[
            {"title": source.title, "credit": source.credit, "terms": source.terms, "hub_id": source.hub_id}
            for source in builder.sources
        ],
        command=_command(job),
        version=__version__,
    )


def _command(job: Publication) -> str:
    builder = get_builder(job.name)
    options, seed = parse_options(builder, job.options, job.seed)
    given: dict[str, Any] = {"data_root": job.data_root} if job.data_root else {}
    given |= {name: getattr(options, name) for name in job.options if name != "seed"}
    given |= {"seed": seed} | ({"config_name": job.config} if job.config != DEFAULT_CONFIG else {})
    given |= {name: name.upper() for name in _local_paths(job)}
    words = ["python", f"dataset_scripts/{job.name.replace('-', '_')}.py", "--output_dir", "OUTPUT_DIR"]
    for name, value in given.items():
        items = value if isinstance(value, list | tuple) else [value]
        words += [f"--{name}", *("null" if item is None else str(item) for item in items)]
    return shlex.join(words)


def _local_paths(job: Publication) -> dict[str, str]:
    """Return the settings that name something on this machine."""
    paths = {"data_root": str(job.data_root)} if job.data_root else {}
    for name, value in job.options.items():
        named = isinstance(value, str | Path) and value and not name.endswith("column")
        if named and os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111 (Path raises on odd names.)
            paths[name] = str(value)
    return paths


def _without_paths(text: str, paths: Mapping[str, str]) -> str:
    for name, path in sorted(paths.items(), key=lambda item: -len(item[1])):
        if os.sep in path:  # A bare name tells nothing, and may be an ordinary word of the text.
            text = text.replace(path, name.upper())
    return text
