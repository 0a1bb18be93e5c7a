"""Shifted test images that also give selection rows, and leaving one domain out, as PACS and VLCS do."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image, Value

from hf_divbias.builders.base import Built, Options
from hf_divbias.builders.sources import Source
from hf_divbias.coercion import setting
from hf_divbias.data.images import ENDINGS
from hf_divbias.data.labels import UNLABELLED
from hf_divbias.errors import UserError

Spellings = Mapping[str, Sequence[str]]
"""Each domain's name, and the other names that it goes by."""

PRESET = {"model_name_or_path": "timm/resnet18.tv_in1k"}
SPLITS = (
    "`train` and `validation` hold the other domains, named in `environment`. `test` is the whole left-out domain, "
    "and `selection_shifted` and `test_shifted` divide its images between them."
)


@dataclass
class ShiftedOptions(Options):
    """The option of data sets whose selection rows come out of their test images."""

    selection_per_class: int = setting(10, "Test images of each class that go into selection_shifted.", least=0)


def shifted_splits(test: Dataset, options: ShiftedOptions, seed: int) -> dict[str, Dataset]:
    """Return `test`, and its images once more, divided into `selection_shifted` and `test_shifted`."""
    labels, rng = np.array(test["label"][:]), np.random.default_rng(seed)
    rarest = np.unique(labels, return_counts=True)[1].min()
    if options.selection_per_class >= rarest:
        raise UserError(f"selection_per_class must be {rarest - 1} or less: the rarest class has {rarest} test images.")
    chosen = np.zeros(len(test), dtype=bool)
    for label in np.unique(labels):
        chosen[rng.choice(np.flatnonzero(labels == label), options.selection_per_class, replace=False)] = True
    selection = {"selection_shifted": part(test, chosen)} if chosen.any() else {}
    return {"test": test, **selection, "test_shifted": part(test, ~chosen)}


def part(rows: Dataset, mask: np.ndarray) -> Dataset:
    """Return the rows where `mask` is true, and write nothing beside the source."""
    return rows.select(np.flatnonzero(mask), keep_in_memory=True)


@dataclass
class DomainOptions(ShiftedOptions):
    """The options that data sets of several domains share."""

    validation_share: float = setting(0.1, "The share of each class in each training domain that goes into validation.")
    target_share: float = setting(
        0.0, "The share of test_shifted that becomes target instead, without its labels.", least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_share > 0.5:
            raise UserError(f"target_share is {self.target_share}, but must be at most 0.5.")
        if not 0 < self.validation_share <= 0.5:
            raise UserError(f"validation_share is {self.validation_share}, but must be above 0 and at most 0.5.")


def find_domain(name: str, spellings: Spellings) -> str | None:
    """Return the domain that `name` stands for, whatever its letter case and separators."""
    key = _plain(name)
    return next((domain for domain, others in spellings.items() if key in map(_plain, (domain, *others))), None)


def require_domain(name: str, spellings: Spellings) -> str:
    """Like `find_domain`, for the option `test_domain`."""
    if (domain := find_domain(name, spellings)) is None:
        raise UserError(f"test_domain is {name!r}, but must be one of: {', '.join(spellings)}.")
    return domain


def domain_folders(folder: Path, spellings: Spellings) -> dict[str, Path]:
    """Return the folders that are named after a domain. Archives unpack them up to two levels further down."""
    found: dict[str, Path] = {}
    for pattern in ("*", "*/*", "*/*/*"):
        for path in sorted(folder.glob(pattern)):
            domain = find_domain(path.name, spellings) if "__MACOSX" not in path.parts and path.is_dir() else None
            if domain and found.setdefault(domain, path) != path:
                raise UserError(f"{found[domain]} and {path} are both the domain {domain}. Move one away.")
        if found:
            break
    return found


def read_folders(folder: Path, spellings: Spellings, classes: Sequence[str]) -> Dataset:
    """Read DOMAIN/CLASS/IMAGE, or DOMAIN/full/CLASS/IMAGE. A class's folder has its name or its number from 0."""
    found = domain_folders(folder, spellings)
    if missing := [domain for domain in spellings if domain not in found]:
        raise UserError(f"{folder} has no folder called {' or '.join((missing[0], *spellings[missing[0]]))}.")
    numbers = {name: number for number, known in enumerate(classes) for name in (known, str(number))}
    rows: list[tuple[str, int, str]] = []
    for domain in spellings:
        paths = _images(found[domain])
        # The official archive repeats the images of full/ in train/, crossval/ and test/.
        paths = [path for path in paths if path.parent.parent.name.lower() == "full"] or paths
        odd = [path for path in paths if path.parent.name.lower() not in numbers]
        if odd or not paths:
            raise UserError(
                f"{odd[0] if odd else found[domain]} does not fit: a domain's images lie in folders called "
                f"{', '.join(classes)}, or 0 to {len(classes) - 1}."
            )
        rows += [(str(path.absolute()), numbers[path.parent.name.lower()], domain) for path in paths]
    features = Features(image=Image(), label=ClassLabel(names=list(classes)), environment=Value("string"))
    return Dataset.from_dict(dict(zip(features, zip(*rows, strict=True), strict=True)), features=features)


def read_table(source: Source, data_root: Path | None, spellings: Spellings) -> Dataset:
    """Read a copy whose one split has a column `domain`."""
    table = source.load(data_root).get("train")
    if table is None or not {"image", "label", "domain"} <= set(table.column_names):
        raise UserError(
            f"{source.local_copy(data_root) or source.hub_id} holds neither the folders {', '.join(spellings)}, nor a "
            "split train with the columns image, label and domain."
        )
    return table.rename_column("domain", "environment")


def leave_out(rows: Dataset, test_domain: str, options: DomainOptions, seed: int) -> Built:
    """Split rows that have an `environment`. The seed draws the selection rows alone, so runs can share a backbone."""
    domains, labels = np.array(rows["environment"][:]), np.array(rows["label"][:])
    held, rng = np.zeros(len(rows), dtype=bool), np.random.default_rng(0)
    for domain in np.unique(domains):
        for label in np.unique(labels):
            members = rng.permutation(np.flatnonzero((domains == domain) & (labels == label)))
            held[members[: min(int(np.ceil(options.validation_share * len(members))), len(members) // 2)]] = True
    tested = domains == test_domain
    seen = {"train": part(rows, ~tested & ~held), "validation": part(rows, ~tested & held)}
    splits = DatasetDict(seen | shifted_splits(part(rows, tested), options, seed))
    if options.target_share:
        rest = splits["test_shifted"]
        drawn = np.random.default_rng(seed).permutation(len(rest)) < options.target_share * len(rest)
        unlabelled = part(rest, drawn).remove_columns("label").flatten_indices(keep_in_memory=True)
        splits["target"] = unlabelled.add_column(
            "label", [UNLABELLED] * len(unlabelled), feature=rest.features["label"]
        )
        splits["test_shifted"] = part(rest, ~drawn)
    return Built(splits, notes=(f"The domain {test_domain} is left out of training.",))


def _images(folder: Path) -> list[Path]:
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in ENDINGS)
    return sorted(path for path in paths if not any(name.startswith(".") for name in path.relative_to(folder).parts))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
