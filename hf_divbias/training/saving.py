"""How our trainers save and share: checkpoints that resume exactly, and uploads of the model alone."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
from huggingface_hub import CommitInfo
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import SAFE_WEIGHTS_NAME

from hf_divbias import processes
from hf_divbias.disk import follow_umask
from hf_divbias.errors import UserError, WriteError, first_line
from hf_divbias.heads.kind import Provenance
from hf_divbias.heads.trained import Plain
from hf_divbias.hub.card_arguments import CardArguments
from hf_divbias.hub.export import ExportedModel, merged, save_processor
from hf_divbias.hub.model_card import CardFacts
from hf_divbias.hub.upload import check_access
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.training.methods import with_method_text

_CHECKED_ROWS = 8


def is_whole(checkpoint: Path) -> bool:
    """Say whether a checkpoint is complete. The trainer's state shows this, since it is written last."""
    try:
        return "global_step" in json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False


def numbered_checkpoints(folder: Path) -> list[Path]:
    """Return the checkpoint folders of a run, complete or not, from the oldest to the newest."""
    steps = {path: path.name.removeprefix("checkpoint-") for path in folder.glob("checkpoint-*")}
    return sorted((path for path in steps if steps[path].isdigit()), key=lambda path: int(steps[path]))


def find_checkpoint(asked: str | Path | bool | None, folder: Path) -> str | None:
    """Return the checkpoint to resume from. `True` asks for the newest complete one, or None if there is none."""
    if not asked:
        return None
    if asked is True:
        return next((str(path) for path in reversed(numbered_checkpoints(folder)) if is_whole(path)), None)
    if not is_whole(Path(asked)):
        raise UserError(
            f"{asked} is not a whole checkpoint. Give resume_from_checkpoint no path to take the newest one that is."
        )
    return str(asked)


class StatefulCallback(TrainerCallback):
    """A callback with tensors of its own, which are saved in each checkpoint."""

    def save(self, checkpoint: Path) -> None:
        """Write them. Only process 0 calls this."""

    def load(self, checkpoint: Path) -> None:
        """Read what `save` wrote."""


class SavingTrainer(Trainer):
    """The part of `BaseTrainer` that saves checkpoints, exports the model and uploads it."""

    def card_facts(self) -> CardFacts:
        """Return what the model card is to say."""
        return CardFacts(method="erm")

    def provenance(self) -> dict[str, Provenance]:
        """Return the id of each head or model that the training loop gives, and how it was made."""
        facts = with_method_text(self.card_facts())
        return {CONTROL: Plain.provenance()} if facts.plain else {facts.method: Provenance(kind=facts.method)}

    def result_entries(self) -> dict:
        """Return the entries of results.json that only this method has."""
        return {}

    def own_settings(self, prefix: str) -> dict[str, object]:
        """Return, for the card, how the backbone was trained and the settings whose names start with `prefix`."""
        names = ["backbone_training", *(name for name in vars(self.args) if name.startswith(prefix))]
        return {name: getattr(self.args, name) for name in names}

    def bare_model(self) -> PreTrainedModel:
        """Return the model without the wrappers of training, and with PEFT adapters merged in."""
        return merged(self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False, keep_torch_compile=False))

    def export(self) -> ExportedModel:
        """Return the trained classifier in the form that is shared."""
        rows = self.data.rows(self.train_dataset if self.train_dataset is not None else self._scored_rows)
        example = rows.inputs(range(min(_CHECKED_ROWS, len(rows))))
        facts = with_method_text(self.card_facts())
        exported = ExportedModel.of(self.bare_model(), self.processing_class, facts, example)
        return replace(exported, private=self.args.hub_private_repo)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        *,
        include_heads: bool = False,
        **kwargs: Any,
    ) -> CommitInfo:
        """Upload the model, its processor and its card to `hub_model_id`, and nothing else of the output folder.

        Args:
            commit_message: The title of the commit.
            blocking: Must be true: the call returns when the upload is complete.
            token: A token that may write. Default: `hub_token`, `HF_TOKEN` or your login.
            revision: The branch, which is created if it is missing. Default: `hub_revision`, or else main.
            private: True creates a private repository, and refuses to upload to a public one.
                Default: `hub_private_repo`.
            include_heads: Also upload all heads of a `MultiHeadModel`, under `heads/`.
            kwargs: The arguments of `Trainer.create_model_card`, such as `license`, `language` and `tags`.

        Returns:
            The commit, which as a string is its URL.
        """
        if not blocking:
            raise UserError("push_to_hub cannot upload in the background. Leave out blocking=False.")
        card = CardArguments.of(kwargs, getattr(self.model, "model_tags", None) or [])
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        hub = self.args.destination()
        return self.export().push_to_hub(
            self.hub_model_id or hub.repo_id,
            private=private,
            revision=revision or hub.revision,
            token=token or hub.token,
            commit_message=commit_message,
            include_heads=include_heads,
            edit_card=card.apply,
        )

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Create the repository, and check the token and the right to write. The arguments are as for `push_to_hub`."""
        hub = self.args.destination()
        hub = replace(hub, token=token or hub.token, private=hub.private if private is None else private)
        self.hub_model_id = processes.on_main(lambda: check_access(hub).repo_id)
        self.push_in_progress = None

    def save_method_state(self, checkpoint: Path) -> None:
        """Write any further state that the method needs to resume exactly. Only process 0 calls this."""

    def load_method_state(self, checkpoint: Path) -> None:
        """Read what `save_method_state` wrote."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self.load_method_state(Path(checkpoint))
            for callback in self._stateful_callbacks():
                callback.load(Path(checkpoint))

    def _stateful_callbacks(self) -> list[StatefulCallback]:
        return [one for one in self.callback_handler.callbacks if isinstance(one, StatefulCallback)]

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Upload nothing while training: `Trainer` would send the whole output folder."""

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        folder = Path(self._get_output_dir(trial))
        processes.on_main(lambda: _clear_way(folder, self.state.global_step))
        try:
            super()._save_checkpoint(model, trial)
        except (RuntimeError, safetensors.SafetensorError) as error:  # The first is how torch.save fails.
            raise WriteError(f"{folder}: {first_line(error)}") from error

    def _save_rng_state(self, output_dir: str) -> None:
        """Write our state too, and wait for all processes, before the trainer's state marks the checkpoint complete."""
        super()._save_rng_state(output_dir)
        processes.barrier()
        processes.on_main(lambda: self.save_method_state(Path(output_dir)))
        for callback in self._stateful_callbacks():
            processes.on_main(partial(callback.save, Path(output_dir)))
        processes.on_main(lambda: follow_umask(Path(output_dir)))

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        """Save as `Trainer` does, but without pickling the arguments, which hold the Hub token."""
        if not self.args.should_save:
            return
        folder = Path(output_dir or self.args.output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if hasattr(model, "save_pretrained"):
            # Resuming matches weights by their present names, and skips those saved under a model's older ones.
            original = not folder.name.startswith("checkpoint-")
            model.save_pretrained(folder, state_dict=state_dict, save_original_format=original)
        else:
            safetensors.torch.save_model(model, str(folder / SAFE_WEIGHTS_NAME), metadata={"format": "pt"})
        save_processor(self.processing_class, self.data.model, folder)
        (folder / "training_args.json").write_text(self.args.to_json_string(), encoding="utf-8")
        follow_umask(folder)


def _clear_way(folder: Path, step: int) -> None:
    """Remove half-written checkpoints, which rotation would count as whole, and the one about to be written anew."""
    for checkpoint in numbered_checkpoints(folder):
        if not is_whole(checkpoint) or checkpoint.name == f"checkpoint-{step}":
            (checkpoint / TRAINER_STATE_NAME).unlink(missing_ok=True)
            shutil.rmtree(checkpoint)
