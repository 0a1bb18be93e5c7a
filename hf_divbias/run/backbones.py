"""Choose a backbone by the data, and check that it can read them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from hf_divbias.data.languages import has_other_languages
from hf_divbias.data.legibility import Legibility
from hf_divbias.data.roles import Role
from hf_divbias.data.task import Task
from hf_divbias.errors import UserError
from hf_divbias.models.checkpoints import config_of

DEFAULT_BACKBONES = {
    "image": "facebook/dinov2-small",
    "text": "intfloat/e5-small-v2",
    "pair": "cross-encoder/nli-MiniLM2-L6-H768",
    "multilingual text": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "multilingual pair": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
NAME_READER = "google/siglip2-base-patch16-224"  # For images that come with the names of classes, and no labels.
_FORMER_DEFAULTS = {"image": "timm/resnet50.a1_in1k", "text": "distilbert/distilbert-base-uncased"}


def default_backbone(modality: str, columns: Sequence[str], splits: Mapping[str, Dataset]) -> str:
    """Return the backbone for rows with these input columns: a multilingual one if many texts are not in English.

    Any split but a test split can decide that.
    """
    if modality == "text" and _in_other_languages(columns, splits):
        return multilingual_backbone(columns)
    return DEFAULT_BACKBONES[_form(modality, columns)]


def multilingual_backbone(columns: Sequence[str]) -> str:
    """Return the default for texts, or pairs of texts, in other languages than English."""
    return DEFAULT_BACKBONES[f"multilingual {_form('text', columns)}"]


def default_behind(stored: Path, task: Task) -> str:
    """Return the default backbone, of this or an earlier release, that a run's stored model was built on.

    They all differ in shape, whereas only some stored models name theirs.
    """
    names = [DEFAULT_BACKBONES[_form(task.modality, task.inputs)], _FORMER_DEFAULTS[task.modality]]
    if task.modality == "text":
        names.insert(1, multilingual_backbone(task.inputs))
    for name in names:
        with suppress(UserError):  # One that the run never used need not be at hand.
            if _shape(name) == _shape(str(stored)):
                return name
    raise UserError(f"The backbone that {stored} was built on cannot be loaded. It is one of: {', '.join(names)}.")


def require_readable(name: str, tokenizer: PreTrainedTokenizerBase, task: Task) -> None:
    """Refuse a backbone that sees mostly unknown tokens in the training or target rows."""
    for split in (split for split in ("train", "target") if split in task.splits):
        if (found := Legibility.of(tokenizer, task.splits[split], task.inputs)).unreadable:
            raise UserError(f"The model {name} {found.problem(split)}. {advice(name, task.inputs)}")


def language_notes(name: str, named: bool, tokenizer: PreTrainedTokenizerBase, task: Task) -> list[str]:
    """Return notes on why a multilingual default was taken, and on the first split that the backbone reads badly."""
    notes = []
    chosen = not named and name == multilingual_backbone(task.inputs)
    if chosen and (splits := " and ".join(_in_other_languages(task.inputs, task.splits))):
        notes.append(f"Many texts of {splits} are not in English, so the backbone is the multilingual {name}.")
    for split, rows in task.splits.items():
        if problem := Legibility.of(tokenizer, rows, task.inputs).problem(split):
            return [*notes, f"The backbone {problem}. {advice(name, task.inputs)}"]
    return notes


def advice(name: str | None, columns: Sequence[str]) -> str:
    """Return a sentence on what to train in place of the backbone `name`, which does not know the texts' language."""
    if name == multilingual_backbone(columns):
        return "Give --model_name_or_path a model that was trained on that language."
    return f"Train with a multilingual backbone, such as --model_name_or_path {multilingual_backbone(columns)}."


def _in_other_languages(columns: Sequence[str], splits: Mapping[str, Dataset]) -> list[str]:
    return [name for name, rows in splits.items() if not Role.TEST.has(name) and has_other_languages(rows, columns)]


def _form(modality: str, columns: Sequence[str]) -> str:
    return "pair" if len(columns) == 2 else modality


def _shape(name: str) -> list[object]:
    config = config_of(name)
    config = getattr(config, "backbone_config", None) or config
    return [getattr(config, key, None) for key in ("model_type", "vocab_size", "hidden_size")]
