"""Why the published formula fails on collages, and why `overlap` fails on pretrained features.

python benchmarks/diversity_causes.py --data_root DATA

It trains 32 heads as trainers/recipes/collages.yaml does, and scores selection rows of a seed that no other table
reports. Rotating the pixels loses nothing, but spreads each block over all features, as a backbone spreads a cue.
"""

from dataclasses import dataclass

import numpy as np
import torch
from datasets import Dataset
from runs import data_flags, print_table
from torch import Tensor

from hf_divbias.builders.build import build_dataset
from hf_divbias.models.bank import HeadBank
from hf_divbias.objectives import diversity_penalty

HEADS, STEPS, BATCH, RATE, SEED = 32, 3000, 64, 3e-3, 100
BLOCKS = ("mnist", "svhn", "fashion", "cifar")
Rows = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Variant:
    """A form of the penalty, and of the data."""

    weight: float
    similarity: str = "dot"
    score: str = "margin"
    rotated: bool = False


VARIANTS = {
    "plain": Variant(0),
    "dot of logits, as published": Variant(0.01, score="logit"),
    "dot of margins": Variant(3),
    "dot of probabilities": Variant(30, score="probability"),
    "absolute": Variant(20, "absolute"),
    "overlap": Variant(0.6, "overlap"),
    "overlap, rotated pixels": Variant(0.6, "overlap", rotated=True),
}


def as_tensors(rows: Dataset) -> Rows:
    """Return the pixels, (rows, 256), and the labels."""
    return torch.tensor(np.stack(rows["image"][:])).flatten(1) / 255, torch.tensor(rows["label"][:])


def measure(variant: Variant, train: Rows, judged: list[Rows]) -> dict[str, str]:
    """Train, and return the best head's accuracy on each block, the weights' size and the last penalty."""
    torch.manual_seed(SEED)
    (pixels, labels), width = train, train[0].shape[1]
    bank = HeadBank(HEADS, [width, 16, 16, 2], 0.01)
    bank.reset_parameters()
    turn = torch.linalg.qr(torch.randn(width, width))[0] if variant.rotated else torch.eye(width)
    pixels = pixels @ turn
    bank.set_statistics(pixels.mean(0), 1.0)
    optimizer, penalty = torch.optim.Adam(bank.parameters(), RATE, fused=True), torch.zeros(())
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for rows in torch.randint(len(labels), (STEPS, BATCH)):
        outputs = bank(pixels[rows])
        risk = torch.nn.functional.cross_entropy(outputs[-1].mT, labels[rows].expand(HEADS, -1))
        if variant.weight:
            penalty = diversity_penalty(list(bank.weights), outputs, variant.score, variant.similarity)
        optimizer.zero_grad()
        (risk + variant.weight * penalty).backward()
        optimizer.step()
        schedule.step()
    best = [(bank(own @ turn)[-1].argmax(-1) == truth).float().mean(1).max().item() for own, truth in judged]
    found = {name: f"{100 * value:.1f}" for name, value in zip((*BLOCKS, "mean"), (*best, np.mean(best)), strict=True)}
    return found | {
        "first layer's norm": f"{bank.weights[0].norm():.0f}",
        "penalty": f"{penalty:.2g}",
        "risk": f"{risk:.2g}",
    }


def main() -> None:
    """Print the table."""
    root = data_flags(__doc__).parse_args().data_root
    splits = build_dataset("collages", {"selection_size": 1024}, root, SEED).splits
    train, judged = as_tensors(splits["train"]), [as_tensors(splits[f"selection_{block}"]) for block in BLOCKS]
    print_table([{"penalty form": name} | measure(one, train, judged) for name, one in VARIANTS.items()])


if __name__ == "__main__":
    main()
