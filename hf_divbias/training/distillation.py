"""Fine-tune a whole classifier on given probabilities, with the stock `Trainer`."""

import logging
import math
import tempfile
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.utils import is_peft_available

from hf_divbias.data.rows import Batch, Rows
from hf_divbias.progress import Progress, ProgressLines, can_show_bars
from hf_divbias.threads import threads_for

logger = logging.getLogger(__name__)

LEAST_LORA_WEIGHTS = 400_000_000  # From this size on, Adam's state would not fit a usual machine.

_BATCH_SIZE, _EPOCHS, _LEAST_STEPS, _MOST_EPOCHS = 16, 2, 80, 8
_SORTED_BATCHES = 8  # So many batches are sorted by length together, which saves most of the padding.
_RATE, _RATE_WIDTH = 2.5e-4, 384  # Wider transformers get a rate that falls with the square of the width.
_VISION_TRANSFORMER_RATE, _LORA_RATE = 2e-5, 5e-4
_TIMED_STEPS = 3


def distil(
    model: PreTrainedModel,
    rows: Rows,
    probabilities: np.ndarray,
    seed: int,
    boost: float = 1.0,
    progress: Progress | None = None,
) -> PreTrainedModel:
    """Minimise the cross-entropy to these probabilities, (rows, classes). The model is changed in place.

    `boost` multiplies the learning rate. Token embeddings stay frozen: most of them occur in none of the rows, and
    would drift apart from those that do.
    """
    with_lora = is_peft_available() and model.num_parameters() >= LEAST_LORA_WEIGHTS
    if model.main_input_name == "input_ids":
        for layer in model.modules():
            if isinstance(layer, nn.Embedding):
                layer.requires_grad_(False)
    batches, device = _batches(rows, seed), model.device

    def collate(parts: list[list[int]]) -> Batch:  # Several GPUs take one part each.
        indices = [index for part in parts for index in part]
        return rows.batch(indices) | {"labels": torch.tensor(probabilities[indices], dtype=torch.float32)}

    with tempfile.TemporaryDirectory() as scratch, threads_for(model):
        arguments = TrainingArguments(
            scratch,
            per_device_train_batch_size=1,
            num_train_epochs=1,
            learning_rate=boost * (_LORA_RATE if with_lora else learning_rate(model)),
            warmup_steps=len(batches) // 10,
            seed=seed,
            use_cpu=device.type == "cpu",
            save_strategy="no",
            logging_strategy="no",
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            disable_tqdm=not can_show_bars(),
        )
        clocks = [_Clock(progress), *[ProgressLines()] * arguments.disable_tqdm]
        trained = _with_lora(model, seed) if with_lora else model
        trainer = Trainer(trained, arguments, collate, batches, compute_loss_func=_cross_entropy, callbacks=clocks)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return (trained.merge_and_unload() if with_lora else model).requires_grad_().to(device).eval()


def learning_rate(model: PreTrainedModel) -> float:
    """Return a rate at which a short fine-tuning moves this kind of model without wrecking it."""
    if model.main_input_name == "input_ids":
        widths = [layer.embedding_dim for layer in model.modules() if isinstance(layer, nn.Embedding)]
        return _RATE * min(1.0, _RATE_WIDTH / max([getattr(model.config, "hidden_size", 1), *widths])) ** 2
    return _RATE if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()) else _VISION_TRANSFORMER_RATE


def _batches(rows: Rows, seed: int) -> list[list[int]]:
    """Return the row indices of every step of every epoch."""
    rng, count, found = np.random.default_rng(seed), math.ceil(len(rows) / _BATCH_SIZE), []
    lengths = np.array(rows.lengths(range(len(rows))) or np.zeros(len(rows)))
    for _ in range(int(np.clip(_LEAST_STEPS / count, _EPOCHS, _MOST_EPOCHS))):
        for group in np.array_split(rng.permutation(len(rows)), math.ceil(count / _SORTED_BATCHES)):
            parts = np.array_split(group[lengths[group].argsort(kind="stable")], math.ceil(len(group) / _BATCH_SIZE))
            found += [part.tolist() for part in parts]
    return found


def _cross_entropy(outputs: Any, probabilities: Tensor, num_items_in_batch: object = None) -> Tensor:
    return nn.functional.cross_entropy(outputs["logits"], probabilities)


def _with_lora(model: PreTrainedModel, seed: int) -> Any:
    import peft  # It is optional, and slow to import.

    torch.manual_seed(seed)
    layers = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    return peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules=layers))


class _Clock(TrainerCallback):
    """Says how long the training will take, once a few steps have shown that."""

    def __init__(self, progress: Progress | None) -> None:
        self.progress = progress

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self.began = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        share = state.global_step / state.max_steps
        left = (time.monotonic() - self.began) * (1 / share - 1)
        if state.global_step == _TIMED_STEPS:
            expected = f"{left / 60:.0f} minutes" if left > 90 else f"{math.ceil(left)} seconds"
            logger.info(f"Fine-tuning takes about {expected}. --fine_tune false skips it.")
        if self.progress:
            self.progress(share, left)
