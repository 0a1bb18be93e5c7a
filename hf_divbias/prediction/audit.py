"""Audit a classifier on a user's rows."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from tqdm.auto import tqdm

from hf_divbias.auditing.model import RowFunction
from hf_divbias.auditing.records import Audit
from hf_divbias.auditing.sample import Sample
from hf_divbias.auditing.search import FEWEST_ROWS, find_shortcuts
from hf_divbias.coercion import coerce, require_range
from hf_divbias.data.files import Data, FileReader, UnknownLabelError
from hf_divbias.data.rows import Preprocessor, as_dataset
from hf_divbias.disk import write_text
from hf_divbias.errors import UserError
from hf_divbias.models.checkpoints import example_inputs
from hf_divbias.models.last_layer import find_last_layer, last_layer_input
from hf_divbias.objectives.irm import two_sided
from hf_divbias.prediction.classifier import Classifier
from hf_divbias.reporting.audit import Subject, audit_page
from hf_divbias.reporting.quality import Quality
from hf_divbias.reporting.steps import reading_flags
from hf_divbias.selection.rules import main_selection
from hf_divbias.settings.declarations import Machine, Reading
from hf_divbias.settings.loading import labels_and_groups
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.migration import open_folder
from hf_divbias.threads import use_threads

PAGE, FINDINGS = "report.html", "audit.json"


def audit(
    model: str | os.PathLike,
    train: Data,
    target: Data | None = None,
    test: Data | None = None,
    *,
    output_dir: str | Path | None = None,
    overwrite: bool = False,
    class_names: Sequence[str] | None = None,
    max_rows: int | None = None,
    max_length: int | None = None,
    seed: int = 0,
    use_cpu: bool = False,
    num_threads: int | None = None,
    **reading: object,
) -> Audit:
    """Name the shortcuts that a classifier takes. Rows may be a DataFrame, a `datasets.Dataset` or a path.

    Args:
        model: A Hub id, a model's folder, or a run.
        train: Labelled rows that it was trained on.
        target: Rows from where it will be used. Their labels are never read.
        test: Labelled rows from there.
        output_dir: Where to write `report.html` and `audit.json`, if anywhere.
        overwrite: Whether to replace those files if they exist.
        class_names: Your names for the model's classes, in the model's order.
        max_rows: The most rows to read of each split. Default: 20,000 texts or 2,000 images.
        max_length: Tokens kept of each row, if not as many as the model's tokenizer keeps.
        seed: Decides which rows are sampled and changed.
        use_cpu: Whether to leave any GPU alone.
        num_threads: The number of CPU threads.
        reading: The flags for reading rows, such as `encoding`.

    Returns:
        The findings, with the strongest of the `shortcuts` first.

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
    name, how = _name_of(model), Reading.of(reading)
    max_rows, seed = coerce("max_rows", max_rows, int | None), coerce("seed", seed, int)
    require_range("max_rows", FEWEST_ROWS if max_rows is None else max_rows, FEWEST_ROWS)
    require_range("seed", seed, 0)
    class_names = class_names and [str(one) for one in class_names]
    folder = None if output_dir is None else _free_folder(Path(output_dir).expanduser(), overwrite)
    classifier = Classifier(name, how, class_names, Machine(use_cpu, num_threads), max_length)
    data = {"train": train} | {split: rows for split, rows in (("target", target), ("test", test)) if rows is not None}
    samples = {split: _read(classifier.reader, rows, split, max_rows) for split, rows in data.items()}
    if samples["train"].form != "image":
        classifier.check_texts({split: as_dataset(own.rows, own.columns) for split, own in samples.items()})
    with use_threads(parallel=True, limit=classifier.machine.num_threads):
        found = _search(classifier, samples, seed)
    if folder:
        flags = reading_flags(asdict(how)) | {"class_names": class_names, "max_length": max_length}
        write_text(folder / PAGE, audit_page(found, _subject(name, data, flags)))
        write_text(folder / FINDINGS, found.model_dump_json(indent=1) + "\n")
    return found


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
        return find_shortcuts(
            samples["train"],
            classifier.classes,
            RowFunction(lambda **inputs: two_sided(model(**inputs).logits), *how),
            target=samples.get("target"),
            test=samples.get("test"),
            features=RowFunction(partial(last_layer_input, model, layer), *how) if layer else None,
            seed=seed,
        )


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


def _read(reader: FileReader, data: Data, split: str, most: int | None) -> Sample:
    try:
        read = reader.read(data, "none" if split == "target" else "all", name=split, split=split)
    except UnknownLabelError as error:
        error.add_note("If your rows have other names for the model's classes, give them with --class_names.")
        raise
    assert reader.layout is not None
    labels = None if split == "target" else labels_and_groups(read.rows, reader)[0]
    sample = Sample.of(read.rows, reader.layout.inputs, labels, most)
    return replace(sample, indices=[read.kept[index] for index in sample.indices or ()])


def _subject(model: str, data: Mapping[str, Data], flags: Mapping[str, object]) -> Subject:
    files = {split: str(rows) if isinstance(rows, str | Path) else None for split, rows in data.items()}
    subject = Subject(model, model, files, {name: value for name, value in flags.items() if value is not None})
    run = RunFolder(Path(model).parent if Path(model).name == "model" else model)
    if not (run.recipe.is_file() and run.results.is_file()):
        return subject
    results = open_folder(run.path).read_results()
    repaired = not Quality(results, main_selection(results.selections)).is_control
    labels = str(run.path) if results.pooled and results.target else None
    return replace(subject, weights=str(run.model()), run=labels, repaired=repaired)
