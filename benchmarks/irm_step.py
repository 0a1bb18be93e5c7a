"""An IRM step beside a stock Trainer's and the usual form's, on a random model of bert-tiny's shape."""

import sys
import tempfile
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from timing import QUIET, Verdicts, side_by_side, trainer_step_seconds
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from hf_divbias import IRMConfig, IRMTrainer

BATCH, TOKENS, ENVIRONMENTS, STEPS, WEIGHT = 64, 40, 2, 12, 100.0


class UsualTrainer(Trainer):
    """A forward pass for each environment, and a double backward through a dummy multiplier."""

    def compute_loss(self, model: Any, inputs: Any, **others: Any) -> Tensor:
        losses = []
        for environment in range(ENVIRONMENTS):
            part = {name: values[environment::ENVIRONMENTS] for name, values in inputs.items()}
            labels, logits = part.pop("labels"), model(**part).logits
            dummy = logits.new_ones(logits.shape[1], requires_grad=True)
            risk = cross_entropy(logits * dummy, labels)
            losses.append(risk + WEIGHT * torch.autograd.grad(risk, dummy, create_graph=True)[0].square().sum())
        return torch.stack(losses).mean() / WEIGHT


def step_seconds(trainer_class: type[Trainer], rows: Dataset, folder: str) -> float:
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
    model = BertForSequenceClassification(BertConfig(num_labels=3, **sizes))
    config = partial(IRMConfig, penalty_warmup_steps=0) if trainer_class is IRMTrainer else TrainingArguments
    args = config(folder, max_steps=STEPS, per_device_train_batch_size=BATCH, dataloader_pin_memory=False, **QUIET)
    return trainer_step_seconds(trainer_class(model, args, train_dataset=rows))


def main() -> int:
    torch.manual_seed(0)
    count = BATCH * STEPS
    columns = {"input_ids": torch.randint(30_000, (count, TOKENS)), "label": torch.randint(3, (count,))}
    rows = Dataset.from_dict({**columns, "environment": torch.arange(count) % ENVIRONMENTS})
    with tempfile.TemporaryDirectory() as folder:
        classes = {"irm": IRMTrainer, "stock": Trainer, "usual": UsualTrainer}
        times = side_by_side({name: partial(step_seconds, kind, rows, folder) for name, kind in classes.items()}, 9)
    verdicts = Verdicts()
    verdicts.add("IRMTrainer / stock Trainer", 1000 * times["irm"], 1000 * times["stock"], "ms", most=1.05)
    verdicts.add("IRMTrainer / the usual form", 1000 * times["irm"], 1000 * times["usual"], "ms", most=1)
    return verdicts.close()


if __name__ == "__main__":
    sys.exit(main())
