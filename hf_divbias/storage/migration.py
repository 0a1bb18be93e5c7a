"""Open a run of any release. This is the only module that knows how earlier formats differ from the current one.

Versions 1 and 2 kept labels in rows/selection and answers.jsonl, and gave texts that differ only in capitals one id.
Up to version 3, a run had one target, and kept no version of its model but the latest.
"""

import json
import os
import shutil
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from huggingface_hub import metadata_load

from hf_divbias.disk import write_text
from hf_divbias.errors import UserError
from hf_divbias.models.sentence import optional_file
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.ledger import Entry, Event
from hf_divbias.storage.results import FORMAT_VERSION, Results
from hf_divbias.storage.rows import INDEX, StoredRows
from hf_divbias.storage.target import Target
from hf_divbias.storage.versions import Recorder

_REMOVED_SETTINGS = ("label_heads", "average_heads")
_REMOVED_KINDS = {
    "labels": "fitted to the labelled target rows alone",
    "blend": "fitted to the training rows and the labelled target rows together",
    "average": "averaged from the likeliest heads",
    "self_debias": "trained with less weight on the rows that a weak model gets right",
}
_SOURCE = "an earlier release"


def open_folder(path: str | Path, read_only: bool = False) -> RunFolder:
    """Return a run's folder in the current format. An old run that is read-only is converted in a temporary copy."""
    folder = RunFolder(path)
    if not folder.recipe.is_file():
        return folder
    folder.recover()
    if _is_current(folder):
        return folder
    if read_only or not folder.writable:
        folder = _linked_copy(folder)
    with (converted := RunFolder(folder.home)).locked():
        if not _is_current(converted):
            _convert(converted)
    return folder


def reads_images_on_white(model: str) -> bool:
    """Say whether a model whose config does not tell was exported in format 1, which laid transparency on white."""
    card = optional_file(model, "README.md")
    try:
        return "hf-divbias" in (((card and metadata_load(card)) or {}).get("tags") or ())
    except (ValueError, yaml.YAMLError):  # No card of ours.
        return False


def _is_current(folder: RunFolder) -> bool:
    results, index, settings = _json(folder.results), _json(folder.rows / INDEX), folder.stored_settings()
    if results.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{folder.path} was written by hf-divbias {results['version']}. Install that or a later one.")
    outdated = results.get("format_version", FORMAT_VERSION) < FORMAT_VERSION or (index and "precision" not in index)
    return not outdated and settings == _settings(settings)


def _convert(folder: RunFolder) -> None:
    """Convert whichever parts a finished or unfinished run has, all of them or none."""
    settings, results, index = folder.stored_settings(), _json(folder.results), _json(folder.rows / INDEX)
    if config := _json(folder.heads / "config.json"):
        _describe_removed(head for part in config.get("added_heads") or () for head in part["origins"])
        write_text(folder.heads / "config.json", json.dumps(config, indent=2) + "\n")
    with folder.update() as new:
        new.write_settings(_settings(settings))
        if results:
            new.results.write_text(json.dumps(_results(results), indent=1) + "\n", encoding="utf-8")
        if index and "precision" not in index:
            own = any(head.get("own") for head in results.get("candidates", {}).values())
            precision = settings.get("feature_precision", "auto")
            index |= {"ignore_case": True, "precision": "float32" if own and precision == "auto" else precision}
            new.rows.mkdir()
            (new.rows / INDEX).write_text(json.dumps(index), encoding="utf-8")
            new.ledger.append(_answers(folder))
        if results.get("selecting") and index and config and not folder.versions.exists():
            _first_version(folder, new)
    (folder.home / "answers.jsonl").unlink(missing_ok=True)


def _first_version(folder: RunFolder, new: RunFolder) -> None:
    """Keep the model that the run has, and note the target that it was adapted to."""
    results, recorder = Results.read(new.results), Recorder(folder, new)
    if results.target:
        rows, choice = Target.load(folder.target), results.choice
        results.target.name = rows.index.name if rows else None
        results.target.adapted_to = 1 if choice and choice.is_adapted else None
    results.model_version = recorder.number()
    results.write(new.results)
    recorder.write(results, StoredRows.load(folder.rows))


def _settings(stored: dict[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in stored.items() if name not in _REMOVED_SETTINGS}
    if settings.get("selection_rule") == "posterior":
        settings["selection_rule"] = "adapt"
    if settings.get("backbone_training") == "first":  # A run from before these two settings goes on as it began.
        settings = {"backbone_head_first": False, "backbone_averaging": 0.0} | settings
        if "penalty_rows" in settings:  # After the fine-tuning, checkpoints say which rows are held out.
            settings = {"penalty_held_out": 0.0} | settings
    return settings


def _results(stored: dict[str, Any]) -> dict[str, Any]:
    results: dict[str, Any] = stored | {"format_version": FORMAT_VERSION}
    if results.get("selecting"):
        results["selecting"] = _settings(results["selecting"])
    for choice in results["choices"].values():
        choice.pop("apart", None)
        if choice["rule"] == "posterior":
            choice["best"] = choice["head"]
    _describe_removed(results["candidates"].values())
    return results


def _describe_removed(heads: Iterable[dict[str, Any]]) -> None:
    """Heads of a kind that is no longer made are still layers that can be used. They only need a description."""
    for head in (head for head in heads if head["kind"] in _REMOVED_KINDS):
        head["description"] = _REMOVED_KINDS[head["kind"]]


def _answers(folder: RunFolder) -> list[Entry]:
    """Return the stored labels, and the answers that a page left open, in the order in which they were given."""
    names = _json(folder.heads / "config.json").get("id2label", {})
    labels, log, stored = [], folder.home / "answers.jsonl", folder.rows / "selection.f32"
    if (rows := StoredRows.load(folder.rows).splits.get("selection")) and rows.labels is not None and rows.groups:
        common: dict[str, Any] = {"source": _SOURCE, "time": _written_at(stored), "asked": rows.facts.get("disputed")}
        for row, label, code in zip(rows.keys.tolist(), rows.labels.tolist(), rows.groups.codes, strict=True):
            group = rows.groups.names[code].removeprefix(names[str(label)]).removeprefix(" / ") or None
            labels.append(Entry(event=Event.LABEL, row=row, label=names[str(label)], group=group, **common))
    if not log.exists():
        return labels
    lines, pending = map(json.loads, log.read_bytes().split(b"\n")[:-1]), []
    for row, label in {line["row"]: line["label"] for line in lines}.items():
        answer: dict[str, Any] = {"event": Event.LABEL, "label": names.get(str(label))}
        if label is None:
            answer = {"event": Event.UNDO, "undoes": _written_at(stored if labels else log)}
        elif label < 0:
            answer = {"event": Event.SKIP}
        pending.append(Entry(row=row, source="page", time=_written_at(log), asked=True, **answer))
    return pending + labels if labels and _written_at(log) < _written_at(stored) else labels + pending


def _linked_copy(folder: RunFolder) -> RunFolder:
    scratch = TemporaryDirectory()
    hidden = shutil.ignore_patterns(".*", "checkpoint-*")
    shutil.copytree(folder.path.absolute(), scratch.name, copy_function=os.symlink, ignore=hidden, dirs_exist_ok=True)
    for directory, _, _ in os.walk(scratch.name):
        Path(directory).chmod(0o700)
    return RunFolder(folder.path, scratch)


def _written_at(path: Path) -> str:
    return datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(timespec="microseconds")


def _json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}
