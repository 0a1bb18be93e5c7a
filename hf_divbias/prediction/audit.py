"""Audit a classifier on a user's rows."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from hf_divbias.auditing.definitions import FINDINGS
from hf_divbias.auditing.examples import Examples
from hf_divbias.auditing.model import RowFunction
from hf_divbias.auditing.patches import REGION_MODEL, SMALLEST_SIDE, patch_reader
from hf_divbias.auditing.records import Audit, NextStep, Shift
from hf_divbias.auditing.regions import has_small_images
from hf_divbias.auditing.sample import MOST_IMAGES, MOST_TEXTS, Sample
from hf_divbias.auditing.search import FEWEST_ROWS, find_leanings, find_shortcuts
from hf_divbias.auditing.use import compare
from hf_divbias.auditing.vocabulary import Vocabulary
from hf_divbias.coercion import coerce, require_range
from hf_divbias.data.batches import read_sample
from hf_divbias.data.files import Data, FileReader, UnknownLabelError
from hf_divbias.data.layout import Layout
from hf_divbias.data.rows import Preprocessor, as_dataset
from hf_divbias.disk import write_text
from hf_divbias.errors import UserError, first_line
from hf_divbias.models.checkpoints import config_of, example_inputs
from hf_divbias.models.last_layer import find_last_layer, last_layer_input
from hf_divbias.objectives.irm import two_sided
from hf_divbias.prediction.classifier import Classifier, check_class_names
from hf_divbias.prediction.monitoring import Monitor
from hf_divbias.reporting.audit import Subject, audit_page, next_steps
from hf_divbias.reporting.quality import Quality
from hf_divbias.reporting.steps import reading_flags
from hf_divbias.selection.rules import main_selection
from hf_divbias.settings.declarations import Machine, Reading
from hf_divbias.settings.loading import labels_and_groups, reader_for
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.migration import open_folder
from hf_divbias.threads import use_threads

PAGE = "report.html"

_NO_CUES = "Shortcuts were not looked for: that takes labelled rows, as --train_file or --test_file."
_NO_TRAINING_ROWS = (
    "With no training rows, cues were found by the model's own answers. One that your rows lack stays unseen, and "
    "whether the model learnt a cue from its training rows was not checked: that takes --train_file."
)
_NO_LABELS = " Whether a cue misleads was not checked either: that takes labelled rows, as --test_file."


def audit(
    model: str | os.PathLike,
    train: Data | None = None,
    target: Data | None = None,
    test: Data | None = None,
    *,
    output_dir: str | Path | None = None,
    overwrite: bool = False,
    class_names: Sequence[str] | None = None,
    max_rows: int | None = None,
    max_length: int | None = None,
    region_model: str | os.PathLike | None = None,
    seed: int = 0,
    use_cpu: bool = False,
    num_threads: int | None = None,
    **reading: object,
) -> Audit:
    """Name the shortcuts that a classifier takes, and look for a shift in the rows that it is used on.

    Rows may be a DataFrame, a `datasets.Dataset` or a path. Given a run and only `target`, this compares those rows
    with the ones that the model was last adapted to, which tells whether it is time to label again.

    Args:
        model: A Hub id, a model's folder, or a run.
        train: Labelled rows that it was trained on. Without them, the result's `notes` say what was not checked.
        target: Rows from where it will be used. Their labels are never read.
        test: Labelled rows from there.
        output_dir: Where to write `report.html` and `audit.json`, if anywhere.
        overwrite: Whether to replace those files if they exist.
        class_names: Your names for the model's classes, in the model's order.
        max_rows: The most rows to read of each split. Default: 20,000 texts or 2,000 images.
        max_length: Tokens kept of each row, if not as many as the model's tokenizer keeps.
        region_model: The vision transformer that finds regions in images, or "none". Default: DINOv2-small.
        seed: Decides which rows are sampled and changed.
        use_cpu: Whether to leave any GPU alone.
        num_threads: The number of CPU threads.
        reading: The flags for reading rows, such as `encoding`.

    Returns:
        The findings, with the strongest of the `shortcuts` first, the `shift`, and any `groups` of unknown rows.

    Example:
        A model that was trained on dark and bright squares relies on their brightness:

        >>> from datasets import Dataset
        >>> from PIL import Image
        >>> from hf_divbias import Run, audit
        >>> images = [Image.new("L", (8, 8), 40 + 120 * (n % 2) + n) for n in range(60)]
        >>> rows = Dataset.from_dict({"image": images, "label": ["night", "day"] * 30})
        >>> run = Run.train(train=rows, method="erm", model_name_or_path="none", output_dir="run", disable_tqdm=True)
        >>> "brightness" in {found.kind for found in audit(run, rows).shortcuts}
        True
    """
    name, how, machine = _name_of(model), Reading.of(reading), Machine(use_cpu, num_threads)
    max_rows, seed = coerce("max_rows", max_rows, int | None), coerce("seed", seed, int)
    require_range("max_rows", FEWEST_ROWS if max_rows is None else max_rows, FEWEST_ROWS)
    require_range("seed", seed, 0)
    class_names = class_names and [str(one) for one in class_names]
    data = {split: rows for split, rows in (("train", train), ("target", target), ("test", test)) if rows is not None}
    if not data:
        raise UserError("An audit needs rows. Give --train_file, --target_file or --test_file, or several of them.")
    folder = None if output_dir is None else _free_folder(Path(output_dir).expanduser(), overwrite)
    run = _run_of(name)
    monitor = _monitor(run, class_names, machine) if run and train is None and target is not None else None
    if monitor and test is None:
        if max_length is not None:
            raise UserError("New rows must be cut as the run's own were, to be compared with them. Drop --max_length.")
        layout = Layout(monitor.results.data.columns)
        reader = reader_for(how, layout.modality, layout, list(monitor.classes))
        samples = {"target": _read(reader, data["target"], "target", max_rows, seed)}
        monitor.check_texts(samples["target"])
        found = Audit.without_cues({"target": len(samples["target"])}, seed, _NO_CUES)
    else:
        classifier = Classifier(name, how, class_names, machine, max_length)
        samples = {split: _read(classifier.reader, rows, split, max_rows, seed) for split, rows in data.items()}
        if classifier.reader.modality != "image":
            classifier.check_texts({split: as_dataset(own.rows, own.columns) for split, own in samples.items()})
        with use_threads(parallel=True, limit=machine.num_threads):
            samples, notes = _with_helpers(classifier, samples, _name_of(region_model) if region_model else None)
            found = _search(classifier, samples, seed)
        found.notes += notes
    if train is None:
        _compare_without_training_rows(found, samples, monitor, run is not None)
    flags = reading_flags(asdict(how)) | {"class_names": class_names, "max_length": max_length}
    subject = replace(_subject(name, run, data, flags), audit_file=str(folder / FINDINGS) if folder else None)
    found.next_steps = [NextStep(text=step.text, line=step.line) for step in next_steps(found, subject)]
    if folder:
        write_text(folder / PAGE, audit_page(found, subject))
        write_text(folder / FINDINGS, found.model_dump_json(indent=1) + "\n")
    return found


def require_testable(model: str, splits: Collection[str], wanted: Collection[str]) -> None:
    """Refuse a `--fail_on` that an audit without training rows could never meet, and so would always pass."""
    if "train" in splits or not splits:
        return
    run = _run_of(model)
    monitored = bool(run and run.read_results().pooled) and "target" in splits
    if "shift" in wanted and not monitored and not {"target", "test"} <= {*splits}:
        raise UserError(
            "--fail_on shift needs rows to compare with. Give --train_file, or give --target_file and a run that was "
            "trained with the default method."
        )
    if "test" not in splits and ("shown" in wanted or (monitored and "suspected" in wanted)):
        instead = " To fail when the rows have changed, give --fail_on shift." * monitored
        raise UserError(f"To fail on a shortcut, an audit needs labelled rows: --train_file or --test_file.{instead}")


def _with_helpers(
    classifier: Classifier, samples: Mapping[str, Sample], region_model: str | None
) -> tuple[dict[str, Sample], list[str]]:
    """Return the samples with what finds topics or regions in them, and a note if regions cannot be looked for."""
    if classifier.reader.modality != "image":
        vocabulary = Vocabulary.of(classifier.model, classifier.processor)
        return {split: replace(own, vocabulary=vocabulary) for split, own in samples.items()}, []
    first = next(iter(samples.values()))
    if region_model == "none":
        reason = "--region_model is none."
    elif not region_model and has_small_images(first):
        reason = f"the images are under {SMALLEST_SIDE} pixels wide or high."
    else:
        try:
            reader = patch_reader(region_model or REGION_MODEL, classifier.model.device)
            return {split: replace(own, patch_reader=reader) for split, own in samples.items()}, []
        except UserError as error:
            if region_model:
                raise
            reason = f"{first_line(error)} Give a copy of it on disk as --region_model."
    return dict(samples), [f"Regions, such as backgrounds, were not checked: {reason[0].lower()}{reason[1:]}"]


def _search(classifier: Classifier, samples: Mapping[str, Sample], seed: int) -> Audit:
    model, layout = classifier.model, classifier.reader.layout
    assert layout is not None
    preprocessor = Preprocessor(classifier.processor, layout.inputs, layout.modality)
    layer = None
    if layout.modality == "image":  # The search reads no features of texts.
        example = example_inputs(classifier.processor, "image")
        layer = find_last_layer(model, {name: value.to(model.device) for name, value in example.items()})
    with tqdm(desc="Changing cues", unit="row", delay=2, disable=None) as progress:
        how = preprocessor, model.device, progress
        logits = RowFunction(lambda **inputs: two_sided(model(**inputs).logits), *how)
        if "train" not in samples:
            return find_leanings(samples, classifier.classes, logits, seed)
        return find_shortcuts(
            samples["train"],
            classifier.classes,
            logits,
            target=samples.get("target"),
            test=samples.get("test"),
            features=RowFunction(partial(last_layer_input, model, layer), *how) if layer else None,
            seed=seed,
        )


def _compare_without_training_rows(
    found: Audit, samples: Mapping[str, Sample], monitor: Monitor | None, is_run: bool
) -> None:
    """Look for a shift against what the run keeps, or else against the test rows, and note what cannot be known."""
    if found.cues_from:
        found.notes.append(_NO_TRAINING_ROWS + _NO_LABELS * ("test" not in samples))
    if monitor:
        with use_threads(parallel=True, limit=monitor.machine.num_threads):
            monitor.check(samples["target"], found)
    elif len(samples) == 2:
        rng = np.random.default_rng(found.seed)
        difference = compare(samples["test"], Examples("target", samples["target"], ()), rng)
        splits, detected = {"target": difference} if difference else {}, bool(difference and difference.detected)
        found.shift = Shift(detected=detected, tested=bool(splits), splits=splits, reference="the test rows")
        found.notes.append("Whether either differs from the training rows was not checked: that takes --train_file.")
    else:
        kept = "this run's method keeps no features of its rows" if is_run else "there are no rows to compare with"
        reason = kept if "target" in samples else "that takes --target_file, and rows to compare with"
        found.notes.append(f"A distribution shift was not looked for: {reason}. Give those with --train_file.")


def _run_of(model: str) -> RunFolder | None:
    """Return the run that this is, or whose `model/` it is."""
    run = RunFolder(Path(model).parent if Path(model).name == "model" else model)
    return open_folder(run.path, read_only=True) if run.recipe.is_file() else None


def _monitor(run: RunFolder, class_names: Sequence[str] | None, machine: Machine) -> Monitor | None:
    results = run.read_results()
    if class_names:
        check_class_names(class_names, results.classes)
    return Monitor(run, results, machine, class_names or results.classes) if results.pooled else None


def _name_of(model: object) -> str:
    if not isinstance(model, str | os.PathLike):
        raise UserError(
            f"The model is a {type(model).__name__}, but must be a Hub id, a folder or a Run. "
            "Save it and its processor with save_pretrained, and give that folder."
        )
    return os.fspath(model)


def _free_folder(folder: Path, overwrite: bool) -> Path:
    """Refuse a folder that cannot be written, or whose files would be lost."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"output_dir is {folder}, but {nearest} is no folder that can be written. Name another.")
    if RunFolder(folder).recipe.exists():
        raise UserError(f"{folder} holds a run, which has a {PAGE} of its own. Choose another --output_dir.")
    for path in (folder / PAGE, folder / FINDINGS):
        if path.is_dir() or (path.exists() and not overwrite):
            raise UserError(f"{path} exists already. Choose another --output_dir, or add --overwrite.")
    return folder


def _read(reader: FileReader, data: Data, split: str, most: int | None, seed: int) -> Sample:
    most = most or (MOST_IMAGES if reader.modality == "image" else MOST_TEXTS)
    try:
        found = read_sample(reader, data, most, seed, "none" if split == "target" else "all", split, split)
    except UnknownLabelError as error:
        error.add_note("If your rows have other names for the model's classes, give them with --class_names.")
        raise
    assert reader.layout is not None
    labels = None if split == "target" else labels_and_groups(found.read.rows, reader)[0]
    return replace(Sample.of(found.read.rows, reader.layout.inputs, labels, most), indices=found.positions)


def _subject(model: str, run: RunFolder | None, data: Mapping[str, Data], flags: Mapping[str, object]) -> Subject:
    files = {split: str(rows) if isinstance(rows, str | Path) else None for split, rows in data.items()}
    subject = Subject(model, model, files, {name: value for name, value in flags.items() if value is not None})
    if run is None:
        return subject
    results = run.read_results()
    repaired = not Quality(results, main_selection(results.selections)).is_control
    labels = str(run.path) if results.pooled and (results.target or "target" in data) else None
    subject = replace(subject, weights=str(run.model()), run=labels, repaired=repaired)
    if not config_of(subject.weights).model_type.startswith("hf_divbias"):
        return subject
    settings = run.stored_settings()  # `train` cannot start from a model of our own class, so start as the run did.
    shape = {name: settings[name] for name in ("pooling", "image_size") if settings.get(name) not in (None, "auto")}
    weights = settings["model_name_or_path"] or config_of(subject.weights).base_model
    return replace(subject, weights=weights, start=shape)
