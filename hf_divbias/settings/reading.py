"""The settings for reading rows, and the loading of a run's data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from datasets import Dataset

from hf_divbias import builders
from hf_divbias.builders.build import build_dataset
from hf_divbias.coercion import coerce
from hf_divbias.data.columns import Categories, asks_to_infer, read_categories
from hf_divbias.data.dataset_files import find_sources
from hf_divbias.data.files import FileReader, FileRows, Source
from hf_divbias.data.formats import table_ending
from hf_divbias.data.labels import LabelRules
from hf_divbias.data.layout import ROLES, Layout
from hf_divbias.data.paths import refuse_archive
from hf_divbias.data.sources import find_target, read_dataset, read_task
from hf_divbias.data.spill import UNNAMED_COLUMNS
from hf_divbias.data.splits import SplitRules
from hf_divbias.data.task import Task, prepare_task
from hf_divbias.errors import UserError, require_choice, suggestion
from hf_divbias.training.config import setting

if TYPE_CHECKING:
    from hf_divbias.settings.resolve import RunSettings, Settings


@dataclass
class Reading:
    """The flags, and keywords, of every command that reads rows."""

    text_column: str | None = setting(None, "Needed only where the usual names do not settle it.")
    text_pair_column: str | None = setting(None, "The second text of a pair, or none.")
    image_column: str | None = setting(None, "Needed only where there are several.")
    label_column: str | None = setting(None, "Needed only where the usual names do not settle it.")
    environment_column: str | None = setting(
        None, "Default: the column called environment, env or domain. auto infers two environments."
    )
    group_column: str | None = setting(None, "Groups are label × this column. Default: the column called group.")
    encoding: str = setting("utf-8", "That of text files, such as cp1252, or of each, as in a.csv=cp1252,b.csv=utf-16.")
    column_names: list[str] = setting([], "The columns of files that have no header, in their order.")
    image_folder: str | None = setting(None, "Where the images lie that tables name. Default: beside each table.")
    unnamed_columns: str | None = setting(
        None, "For cells with no column name after a text: join them to it, or ignore."
    )
    split_column: str | None = setting(None, "The column that assigns rows to splits, or none. Default: split.")
    split_values: list[str] = setting([], "What that column's values stand for, as in 0=train 1=test.")
    missing_labels: list[str | int] = setting([], "The labels that stand for no label, such as -1.")
    exact_labels: bool | None = setting(
        None, "Take each label as a class just as it is written. With false, merge spellings such as a and A."
    )
    skip_bad_rows: bool = setting(False, "Leave out and list the rows that cannot be used, rather than stop.")

    @staticmethod
    def of(keywords: Mapping[str, object]) -> "Reading":
        """Build it from a user's keywords, checking their names and types."""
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
        if self.unnamed_columns:
            require_choice("unnamed_columns", self.unnamed_columns, UNNAMED_COLUMNS)
        return FileReader(
            self.columns,
            modality,
            self.encoding,
            self.skip_bad_rows,
            layout,
            classes,
            column_names=self.column_names,
            image_folder=self.image_folder,
            unnamed_columns=self.unnamed_columns,
            label_rules=LabelRules(list(map(str, self.missing_labels)), self.exact_labels),
            split_rules=SplitRules(self.split_column, self.split_values),
        )

    def beyond_columns(self) -> dict[str, object]:
        """Return the keywords that open the same files again. A run's results already hold its columns' roles."""
        roles = {f"{role}_column" for role in ROLES}
        return {found.name: getattr(self, found.name) for found in fields(Reading) if found.name not in roles}


def load_task(settings: "Settings", modality: str | None) -> tuple[Task, FileRows | None]:
    """Build, open or read the data. The target's whole table comes too, unless it stays on disk."""
    run = settings.run
    needs_environment = settings.args.sampling == "environments" and not asks_to_infer(run.environment_column)
    reader = replace(run.reader(modality), quiet=settings.args.disable_tqdm)
    if settings.data:
        bundled = all(isinstance(rows, Dataset) for rows in settings.data.values())
        return read_task(reader, settings.data, needs_environment, bundled)
    splits = open_splits(run, settings.args.seed)
    if run.dataset in builders.NAMES:
        return prepare_task(splits, run.columns, modality, needs_environment, reader.label_rules), None
    return read_dataset(reader, splits, needs_environment)


def read_target_again(run: "RunSettings", seed: int, reader: FileReader, kept: Path | None) -> FileRows:
    """Read the rows that a run took as its target: from the plain table `kept`, its files or its data set."""
    files = {split: file for split, file in (("train", run.train_file), ("target", run.target_file)) if file}
    sources = {"target": kept} if kept else open_splits(run, seed) if run.dataset else files
    found = find_target(reader, sources, bool(run.dataset)) if sources else None
    if found is None:
        raise UserError("The run's target rows are not where they were. Give them with --target_file.")
    return reader.read(found, "none", name="target")


def open_splits(run: "RunSettings", seed: int) -> Mapping[str, Source]:
    """Return the splits of `run.dataset`, or the files that hold them."""
    name = str(run.dataset)
    if name in builders.NAMES:
        return build_dataset(name, run.dataset_options, Path(run.data_root) if run.data_root else None, seed).splits
    if Path(name).expanduser().is_file():
        if table_ending(Path(name)) is None:
            refuse_archive(Path(name))
        raise UserError(f"{name} is a file. Give it as --train_file.")
    if not Path(name).expanduser().is_dir() and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise UserError(
            f"The data set {name!r} is not a folder, a Hub id with its namespace (stanfordnlp/snli), or one of: "
            f"{', '.join(builders.NAMES)}.{suggestion(name, builders.NAMES)}"
        )
    return find_sources(name, run.dataset_config_name)


def labels_and_groups(rows: Dataset, reader: FileReader) -> tuple[np.ndarray, Categories]:
    """Return the class indices of rows that `reader` gave, and their groups: label × group column."""
    assert reader.layout is not None
    columns = reader.layout.columns
    labels = rows.with_format("arrow")[columns["label"]].to_numpy()
    groups = read_categories(rows, columns["group"]) if columns.get("group") in rows.column_names else None
    return labels, Categories(labels, tuple(reader.classes or ())).crossed(groups)
