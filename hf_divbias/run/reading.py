"""How a run's rows are read, by every route."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from datasets import Dataset, DatasetDict

from hf_divbias import builders
from hf_divbias.builders.build import build_dataset
from hf_divbias.coercion import coerce
from hf_divbias.data.columns import Categories, read_categories
from hf_divbias.data.files import FileReader, FileRows
from hf_divbias.data.layout import ASKED, ROLES, Layout
from hf_divbias.data.loading import open_dataset
from hf_divbias.data.task import Task, prepare_task
from hf_divbias.errors import UserError, suggestion
from hf_divbias.training.config import setting

if TYPE_CHECKING:
    from hf_divbias.run.settings import RunSettings, Settings


@dataclass
class Reading:
    """The flags, and keywords, of every command that reads rows."""

    text_column: str | None = setting(None, "Needed only where the usual names do not settle it.")
    text_pair_column: str | None = setting(None, "The second text of a pair.")
    image_column: str | None = setting(None, "Needed only where there are several.")
    label_column: str | None = setting(None, "Needed only where the usual names do not settle it.")
    environment_column: str | None = setting(None, "Default: the column called environment, env or domain.")
    group_column: str | None = setting(None, "Groups are label × this column. Default: the column called group.")
    encoding: str = setting("utf-8", "The encoding of text files, such as cp1252 or utf-16.")
    skip_bad_rows: bool = setting(False, "Leave out and list the rows that cannot be used, rather than stop.")

    @staticmethod
    def of(keywords: Mapping[str, object]) -> "Reading":
        """Check what a user gave."""
        kinds = {found.name: found.type for found in fields(Reading)}
        for name in keywords.keys() - kinds.keys():
            raise UserError(f"There is no keyword {name!r}.{suggestion(name, kinds)}")
        return Reading(**{name: coerce(name, value, kinds[name]) for name, value in keywords.items()})

    @property
    def columns(self) -> dict[str, str | None]:
        """The columns that the user named, by role."""
        return {role: getattr(self, f"{role}_column") for role in ROLES}

    def reader(
        self, modality: str | None, layout: Layout | None = None, classes: list[str] | None = None
    ) -> FileReader:
        """Return a reader, given what is known already of the model, the columns and the classes."""
        return FileReader(self.columns, modality, self.encoding, self.skip_bad_rows, layout, classes)


def load_task(settings: "Settings", modality: str | None) -> tuple[Task, FileRows | None]:
    """Build, open or read the data. The target's whole table comes too, unless it is a split of `dataset`."""
    run, needs_environment = settings.run, settings.args.sampling == "environments"
    if not settings.data:
        return prepare_task(open_splits(run, settings.args.seed), run.columns, modality, needs_environment), None
    reader = replace(run.reader(modality), quiet=settings.args.disable_tqdm)
    found = {
        split: reader.read(data, "none" if split == "target" else "all", needs_environment and split == "train", split)
        for split, data in settings.data.items()
    }
    assert reader.layout is not None
    task = prepare_task({split: read.rows for split, read in found.items()}, {**reader.given, **reader.layout.columns})
    left_out = {split: count for split, read in found.items() if (count := len(read.table) - len(read.kept))}
    asked = [split for split, read in found.items() if ASKED in read.table.columns]
    task = replace(task, left_out=left_out, bad_rows=reader.left_out, asked=asked)
    return task, found.get("target")


def open_splits(run: "RunSettings", seed: int) -> DatasetDict:
    """Return the splits of `run.dataset`, as they come."""
    name = str(run.dataset)
    if name in builders.NAMES:
        return build_dataset(name, run.dataset_options, Path(run.data_root) if run.data_root else None, seed).splits
    if Path(name).expanduser().is_file():
        raise UserError(f"{name} is a file. Give it as --train_file.")
    if not Path(name).expanduser().is_dir() and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise UserError(
            f"The data set {name!r} is not a folder, a Hub id with its namespace (stanfordnlp/snli), or one of: "
            f"{', '.join(builders.NAMES)}.{suggestion(name, builders.NAMES)}"
        )
    return open_dataset(str(Path(name).expanduser()), run.dataset_config_name)


def labels_and_groups(rows: Dataset, reader: FileReader) -> tuple[np.ndarray, Categories]:
    """Return the class indices of rows that `reader` gave, and their groups: label × group column."""
    assert reader.layout is not None
    columns = reader.layout.columns
    labels = rows.with_format("arrow")[columns["label"]].to_numpy()
    groups = read_categories(rows, columns["group"]) if columns.get("group") in rows.column_names else None
    return labels, Categories(labels, tuple(reader.classes or ())).crossed(groups)
