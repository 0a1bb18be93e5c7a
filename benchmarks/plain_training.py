"""Fine-tuning with the stock `Trainer`, as a user would do it without this package."""

import tempfile

import numpy as np
import torch
import transformers
from datasets import Dataset
from transformers import PreTrainedModel

from hf_divbias.data.rows import Preprocessor, Processor, RawRows
from hf_divbias.features.inference import BATCH_SIZE, Inference
from hf_divbias.metrics.functions import balanced_accuracy


def preprocessor(processor: Processor, rows: Dataset) -> Preprocessor:
    """Return what turns a task's rows into inputs."""
    columns = tuple(name for name in rows.column_names if name != "label")
    return Preprocessor(processor, columns, "image" if "image" in columns else "text")


def fine_tune(model: PreTrainedModel, processor: Processor, rows: Dataset, steps: int, seed: int) -> None:
    """Train with `Trainer`'s defaults, but for batches of 16 and a rate of 1e-4, which suits small models."""
    prepare = preprocessor(processor, rows)
    with tempfile.TemporaryDirectory() as folder:
        own = {"per_device_train_batch_size": 16, "learning_rate": 1e-4, "max_steps": steps, "seed": seed}
        quiet = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(folder, remove_unused_columns=False, **own, **quiet),
            lambda batch: prepare(batch) | {"labels": torch.tensor([row["label"] for row in batch])},
            rows,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def score(model: PreTrainedModel, processor: Processor, rows: Dataset) -> float:
    """Return the balanced accuracy."""
    shape = (model.eval().config.num_labels,)
    inference = Inference(lambda **inputs: model(**inputs).logits, shape, model.device, BATCH_SIZE, quiet=True)
    logits = torch.cat(list(inference.blocks(RawRows(rows, preprocessor(processor, rows)), "")))
    return balanced_accuracy(logits.argmax(1).numpy(), np.array(rows["label"][:]))
