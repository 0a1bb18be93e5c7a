"""One trained classifier as an ordinary Hub model."""

import copy
import inspect
import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import CommitInfo
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerFast
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.tokenization_utils_base import TOKENIZER_CONFIG_FILE
from transformers.utils import CONFIG_NAME, IMAGE_PROCESSOR_NAME

from hf_divbias.disk import follow_umask, staged
from hf_divbias.errors import UserError
from hf_divbias.hub.model_card import CardFacts, hub_id, model_card
from hf_divbias.hub.upload import CARD, HEADS_FOLDER, Destination, upload
from hf_divbias.models.checkpoints import Processor
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.models.one_head import OneHeadModel
from hf_divbias.models.sentence import TOKENIZER_SETTINGS, saved_prompt
from hf_divbias.models.stock import fits_stock_class
from hf_divbias.models.toy import ToyModel
from hf_divbias.processes import on_main

_TOLERANCE = 1e-3  # Of the largest logit, or of 1. Folding the centring into the weights costs some digits.


@dataclass(frozen=True)
class ExportedModel:
    """A classifier with its processor and the facts for its card.

    Attributes:
        model: A stock transformers class where the head fits one.
        head: The id of the head that it holds, if it came from a `MultiHeadModel`.
    """

    model: PreTrainedModel
    processor: Processor
    facts: CardFacts
    head: str | None
    _source: nn.Module
    _example: dict[str, Tensor]
    _logits: Tensor
    private: bool | None = None  # The default of `push_to_hub`: the trainer's `hub_private_repo`.

    @classmethod
    def of(
        cls,
        source: nn.Module,
        processor: Processor,
        facts: CardFacts,
        example: dict[str, Tensor],
        head: str | None = None,
    ) -> "ExportedModel":
        """Export `source`, or one head of it. Every saved copy must repeat its logits on the batch `example`."""
        if not isinstance(source, PreTrainedModel):
            raise UserError("Only a PreTrainedModel can be exported. Use trainer.save_model for this one.")
        with torch.no_grad():
            output = source.eval()(**{name: value.to(source.device) for name, value in example.items()})
        if not isinstance(source, MultiHeadModel):
            return cls(source, processor, facts, None, source, example, output.logits)
        head = head or source.config.selected_head
        logits = output.head_logits[:, source.head_index(head)]
        model = source.single_head(head)
        model.config.name_or_path = source.config.base_model or ""  # A stock class has no other place for it.
        return cls(model, processor, facts, head, source, example, logits)

    def replaced_by(self, student: PreTrainedModel) -> "ExportedModel":
        """Return the export of a classifier that was distilled from this head."""
        student.config.name_or_path = self.model.config.name_or_path
        own = self.of(student, self.processor, self.facts, self._example)
        return replace(self, model=student, _logits=own._logits)

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the model, processor and card, and check them by loading. Other files in `folder` are kept."""
        on_main(lambda: self._save(Path(folder)))

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        revision: str | None = None,
        token: str | None = None,
        commit_message: str | None = None,
        include_heads: bool = False,
        edit_card: Callable[[Path], None] = lambda path: None,
    ) -> CommitInfo:
        """Upload the model, processor and card in one commit, and return its URL.

        `include_heads` adds the whole `MultiHeadModel`, under `heads/`.
        """

        private = self.private if private is None else private

        def push() -> CommitInfo:
            with tempfile.TemporaryDirectory() as scratch:
                folders = {"": Path(scratch, "model")}
                self.write(folders[""], repo_id)
                edit_card(folders[""] / CARD)
                if include_heads and isinstance(self._source, MultiHeadModel):
                    folders[HEADS_FOLDER] = Path(scratch, HEADS_FOLDER)
                    save_model(self._source, self.processor, folders[HEADS_FOLDER])
                return upload(Destination(repo_id, private, revision, token), folders, commit_message or "Upload model")

        return on_main(push)

    def write(self, folder: Path, repo_id: str | None = None) -> None:
        """Make `folder` hold this model and nothing else, or leave it as it was."""
        with staged(folder) as draft:
            save_model(self.model, self.processor, draft)
            model_card(self.facts, self.model, repo_id, saved_prompt(self.processor)).save(draft / CARD)
            self._verify(draft)

    def _save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
            self.write(Path(scratch, "model"))
            for path in Path(scratch, "model").iterdir():
                path.replace(folder / path.name)

    @torch.no_grad()
    def _verify(self, folder: Path) -> None:
        if not self._logits.isfinite().all():
            raise UserError("The trained model gives non-finite logits, so it was not saved. Lower learning_rate.")
        device = self._logits.device
        loaded = type(self.model).from_pretrained(folder).to(device).eval()
        logits = loaded(**{name: value.to(device) for name, value in self._example.items()}).logits
        gap = (logits - self._logits).abs().max()
        # Accelerators may convolve in fewer bits than float32, and so may a model that is stored in fewer.
        exact = device.type == "cpu" and loaded.dtype == torch.float32
        if isinstance(self._source, MultiHeadModel) and (
            fits_stock_class(self._source.config) or self._source.token_heads
        ):
            exact = False  # The stock class only approximates the pooling.
        if not gap <= _TOLERANCE * (1 if exact else 30) * self._logits.abs().max().clamp_min(1):
            raise RuntimeError(f"The exported model's logits differ by {gap:.3g} after loading, so it was not kept.")


def merged(model: PreTrainedModel) -> nn.Module:
    """Return the model itself, or for a PEFT model a copy with the adapters merged into its weights."""
    return copy.deepcopy(model).merge_and_unload() if hasattr(model, "merge_and_unload") else model


def save_model(model: PreTrainedModel, processor: Processor, folder: Path) -> None:
    """Save a model and its processor, with no local path in them, and with our class's code where it needs that."""
    model.save_pretrained(folder)
    save_processor(processor, model, folder)
    config = _without_paths(_read_json(folder / CONFIG_NAME))
    config |= _rope_for_transformers_4(config)
    if isinstance(model, OneHeadModel | ToyModel):
        config["auto_map"] = _copy_code(model, folder)
    if model.main_input_name == "pixel_values":
        config["image_reading"] = getattr(processor, "image_reading", "pipeline")
    _write_json(folder / CONFIG_NAME, config)
    if isinstance(processor, PreTrainedTokenizerFast):
        _make_tokenizer_generic(processor, folder / TOKENIZER_CONFIG_FILE)
    follow_umask(folder)


def save_processor(processor: Processor, model: nn.Module, folder: Path) -> None:
    """Save a tokenizer or image processor. That of timm saves nothing, as it expects to read timm's own config."""
    if type(processor).__name__ != "TimmWrapperImageProcessor":
        if processor is not None:
            processor.save_pretrained(folder)
    elif getattr(getattr(model, "config", None), "model_type", None) != "timm_wrapper":
        settings = {"image_processor_type": type(processor).__name__, "pretrained_cfg": processor.data_config}
        _write_json(folder / IMAGE_PROCESSOR_NAME, settings)


def _make_tokenizer_generic(tokenizer: PreTrainedTokenizerFast, path: Path) -> None:
    """Name the class that follows tokenizer.json as it is, in transformers 4 and 5, and spell out its settings.

    A model's own class changes some rules as it loads them, and differently in each release.
    """
    settings = _read_json(path) | {name: getattr(tokenizer, name) for name in TOKENIZER_SETTINGS}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings["add_prefix_space"] = getattr(tokenizer.backend_tokenizer.pre_tokenizer, "add_prefix_space", False)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    _write_json(path, settings)


def _rope_for_transformers_4(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of rotary positions under their old names. Without them, transformers 4 takes defaults."""
    rope = config.get("rope_parameters") or {}
    full, sliding = rope.get("full_attention", rope), rope.get("sliding_attention")
    if "rope_theta" not in full:
        return {}
    if config["model_type"] == "modernbert" and sliding:
        return {"global_rope_theta": full["rope_theta"], "local_rope_theta": sliding["rope_theta"]}
    old = {name: full[name] for name in ("rope_theta", "partial_rotary_factor") if name in full}
    return old if full.get("rope_type", "default") == "default" else old | {"rope_scaling": full}


def _copy_code(model: PreTrainedModel, folder: Path) -> dict[str, str]:
    """Copy the files that define the model's class, and return the `auto_map` that points to them."""
    source = Path(inspect.getfile(type(model)))
    for path in [source, *map(Path, get_relative_import_files(source))]:
        shutil.copyfile(path, folder / path.name)
    task = "Sequence" if model.main_input_name == "input_ids" else "Image"
    classes = {"AutoConfig": model.config, f"AutoModelFor{task}Classification": model}
    return {loader: f"{source.stem}.{type(instance).__name__}" for loader, instance in classes.items()}


def _without_paths(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key != "_name_or_path"}
    if kept.get("base_model"):
        kept["base_model"] = hub_id(kept["base_model"])
    return {key: _without_paths(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
