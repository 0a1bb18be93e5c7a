"""The CPU time of a step of heads over tokens, with the penalty and without it.

python benchmarks/token_step.py

A step reads a batch from made-up cached tokens, and runs `DiversityTrainer`'s loss, its backward pass and Adam.
"""

import tempfile
import time
from statistics import median

import numpy as np
import torch
from runs import print_table

from hf_divbias import DiversityConfig, DiversityTrainer, MultiHeadModel
from hf_divbias.training.tokens import TokenBatches

SHAPES = {"DINOv2 small": (257, 384, 6), "ResNet-18": (49, 512, 7), "MiniLM, 64 tokens": (64, 384, 2)}
ROWS, BATCH, REPEATS = 256, 64, 15


def seconds(length: int, width: int, classes: int, heads: int) -> list[float]:
    """Return the median times without and with the penalty, which take turns."""
    rng, found = np.random.default_rng(0), {0: [], "auto": []}
    records = np.ones(ROWS, [("tokens", "f2", (length, width)), ("mask", "?", (length,))])
    records["tokens"] = rng.standard_normal(records["tokens"].shape, np.float32)
    batches = TokenBatches(records, {"labels": np.arange(ROWS) % classes})
    model = MultiHeadModel.from_backbone(None, labels=[*"abcdefg"][:classes], num_heads=heads, pixel_shape=(1, 8, 8))
    model._add_token_heads(width, -1)
    with tempfile.TemporaryDirectory() as scratch:
        how = {"diversity_space": "tokens", "use_cpu": True}
        trainers = {
            one: DiversityTrainer(model, DiversityConfig(scratch, diversity_weight=one, **how)) for one in found
        }
        optimizer = torch.optim.AdamW(model.token_heads.parameters(), 3e-3, fused=True)
        for weight in [*found] * REPEATS:
            trainers[weight]._log_prior, began = torch.zeros(classes), time.process_time()
            optimizer.zero_grad()
            trainers[weight].compute_loss(model, batches.__getitems__(rng.permutation(ROWS)[:BATCH])).backward()
            optimizer.step()
            found[weight].append(time.process_time() - began)
    return [median(times) for times in found.values()]


def main() -> None:
    """Print the table."""
    torch.set_num_threads(1)
    table = []
    for name, shape in SHAPES.items():
        for heads in (8, 64):
            plain, diverse = seconds(*shape, heads)
            times = {"No penalty, ms": f"{1000 * plain:.1f}", "Penalty, ms": f"{1000 * diverse:.1f}"}
            table.append({"Tokens of": name, "Heads": str(heads), **times, "Ratio": f"{diverse / plain:.2f}"})
    print_table(table)


if __name__ == "__main__":
    main()
