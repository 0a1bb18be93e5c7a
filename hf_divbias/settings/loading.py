"""Load a run's data, as its settings say."""

import re
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
from datasets import Dataset

from hf_divbias import builders
from hf_divbias.builders.build import build_dataset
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
from hf_divbias.settings.declarations import Reading, RunSettings
from hf_divbias.settings.resolve import Settings, Values


def reader_for(
    reading: Reading, modality: str | None, layout: Layout | None = None, classes: list[str] | None = None
) -> FileReader:
    """Return a reader, given what is known already of the model, the columns and the classes."""
    if reading.unnamed_columns:
        require_choice("unnamed_columns", reading.unnamed_columns, UNNAMED_COLUMNS)
    same = ("encoding", "skip_bad_rows", "column_names", "image_folder", "unnamed_columns")
    return FileReader(
        {role: getattr(reading, f"{role}_column") for role in ROLES},
        modality,
        layout=layout,
        classes=classes,
        label_rules=LabelRules(list(map(str, reading.missing_labels)), reading.exact_labels),
        split_rules=SplitRules(reading.split_column, reading.split_values),
        **{name: getattr(reading, name) for name in same},
    )


def load_task(
    settings: Settings, modality: str | None, classes: list[str] | None = None
) -> tuple[Task, FileRows | None]:
    """Build, open or read the data. The target's whole table comes too, unless it stays on disk.

    Args:
        classes: Those of a run that has no training rows.
    """
    run = settings.run
    needs_environment = settings.args.sampling == "environments" and not asks_to_infer(run.environment_column)
    reader = replace(reader_for(run, modality, classes=classes), quiet=settings.args.disable_tqdm)
    if run.new_classes and not ("selection" in settings.data and settings.method.pooled):
        raise UserError("new_classes are learnt from the rows of --selection_file, by the methods adapt and diverse.")
    if settings.data:
        bundled = all(isinstance(rows, Dataset) for rows in settings.data.values())
        return read_task(reader, settings.data, needs_environment, bundled, run.new_classes)
    splits = open_splits(run, settings.args.seed)
    if run.dataset in builders.NAMES:
        return prepare_task(splits, reader.given, modality, needs_environment, reader.label_rules), None
    return read_dataset(reader, splits, needs_environment)


def read_target_again(stored: Values, layout: Layout, classes: list[str], kept: Path | None) -> FileRows:
    """Read the rows that a run with these settings took as its target: from the table `kept`, or from its source."""
    run = RunSettings(**{found.name: stored[found.name] for found in fields(RunSettings) if found.name in stored})
    reader = replace(reader_for(run, None, layout, classes), given={})  # The layout has the columns.
    files = {split: file for split, file in (("train", run.train_file), ("target", run.target_file)) if file}
    sources = {"target": kept} if kept else open_splits(run, stored["seed"]) if run.dataset else files
    found = find_target(reader, sources, bool(run.dataset)) if sources else None
    if found is None:
        raise UserError("The run's target rows are not where they were. Give them with --target_file.")
    return reader.read(found, "none", name="target")


def open_splits(run: RunSettings, seed: int) -> Mapping[str, Source]:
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
