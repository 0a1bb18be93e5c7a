"""The cost of the diversity penalty, and of DiversityTrainer around it: 256 features, width 16, batch 256.

With --compile it also times the step under torch.compile, which takes minutes and needs a C++ compiler.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations

import torch
from timing import DEVICE, QUIET, Verdicts, seconds, side_by_side, trainer_step_seconds
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from hf_divbias import DiversityConfig, DiversityTrainer, MultiHeadModel
from hf_divbias.models.bank import HeadBank
from hf_divbias.objectives import diversity_penalty

FEATURES, WIDTH, BATCH, ROWS, STEPS = 256, 16, 256, 8192, 60


def new_bank(heads: int, sizes: Sequence[int] = (FEATURES, WIDTH, 2)) -> HeadBank:
    bank = HeadBank(heads, list(sizes), negative_slope=0.01)
    bank.reset_parameters()
    return bank.to(DEVICE)


def stacked_loss(bank: HeadBank, features: Tensor, labels: Tensor, penalised: bool = True) -> Tensor:
    outputs = bank(features)
    risk = cross_entropy(outputs[-1].mT, labels.expand(len(outputs[-1]), -1))
    return risk + diversity_penalty(list(bank.weights), outputs) if penalised else risk


def separate_heads(bank: HeadBank) -> nn.ModuleList:
    heads = nn.ModuleList()
    for index in range(len(bank.weights[0])):
        layers = [nn.Linear(FEATURES, WIDTH), nn.Linear(WIDTH, 2)]
        for layer, values in zip(layers, bank.head(index), strict=True):
            layer.weight, layer.bias = map(nn.Parameter, values)
        heads.append(nn.Sequential(layers[0], nn.LeakyReLU(), layers[1]))
    return heads


def literal_loss(heads: nn.ModuleList, features: Tensor, labels: Tensor) -> Tensor:
    """Head by head and pair by pair. It is spared what it can be: each pair, and each magnitude, is formed once."""
    features, risks, magnitudes = features.clone().requires_grad_(), [], []
    for head in heads:
        logits = head(features)
        risks.append(cross_entropy(logits, labels))
        margin = (logits[:, 0] - logits[:, 1]).abs().sum()
        magnitudes.append(torch.autograd.grad(margin, features, create_graph=True)[0].abs())
    pairs = [(first * second).sum() for first, second in combinations(magnitudes, 2)]
    return torch.stack(risks).mean() + torch.stack(pairs).mean() / len(labels)


def new_batch(features: int = FEATURES, classes: int = 2, rows: int = BATCH) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, features).to(DEVICE), torch.randint(classes, (rows,)).to(DEVICE)


def step_timer(loss: Callable[..., Tensor], heads: nn.Module, *inputs: object, calls: int = 20) -> Callable[[], float]:
    """Return a timer of the forward and backward passes, in milliseconds."""
    return lambda: 1000 * seconds(lambda: (heads.zero_grad(), loss(heads, *inputs).backward()), calls)


def compare_penalties(heads: int, verdicts: Verdicts, least: float, compiled: bool) -> None:
    bank, batch = new_bank(heads), new_batch()
    separate = separate_heads(bank)
    torch.testing.assert_close(stacked_loss(bank, *batch), literal_loss(separate, *batch), atol=1e-4, rtol=1e-3)
    timers = {
        "literal": step_timer(literal_loss, separate, *batch, calls=3),
        "ours": step_timer(stacked_loss, bank, *batch),
        "plain": step_timer(stacked_loss, bank, *batch, False),
    }
    if compiled:
        timers["compiled"] = step_timer(torch.compile(stacked_loss, dynamic=False), bank, *batch)
    ms = side_by_side(timers, 5)
    verdicts.add(f"{heads} heads: literal autograd / ours", ms["literal"], ms["ours"], "ms", least=least)
    verdicts.add(f"{heads} heads: ours / no penalty", ms["ours"], ms["plain"], "ms", most=2.8)
    if compiled:
        verdicts.add(f"{heads} heads: compiled / no penalty", ms["compiled"], ms["plain"], "ms", most=3)


def compare_linear(features: int, classes: int, verdicts: Verdicts) -> None:
    """The default on a backbone: 64 linear heads, and batches of 64."""
    bank, batch = new_bank(64, (features, classes)), new_batch(features, classes, 64)
    timers = {"ours": step_timer(stacked_loss, bank, *batch), "plain": step_timer(stacked_loss, bank, *batch, False)}
    ms = side_by_side(timers, 5)
    verdicts.add(f"Linear heads, {features} × {classes}: ours / no penalty", ms["ours"], ms["plain"], "ms", most=3)


def bare_step_seconds(features: Tensor, labels: Tensor) -> float:
    """The same loss and optimiser, on tensors in memory. It has 32 heads, and the trainer has the control too."""
    bank, features, labels = new_bank(32), features.to(DEVICE), labels.to(DEVICE)
    optimizer = torch.optim.AdamW(bank.parameters(), lr=1e-3, weight_decay=0, fused=True)

    def step() -> None:
        rows = torch.randint(ROWS, (BATCH,))
        optimizer.zero_grad()
        stacked_loss(bank, features[rows], labels[rows]).backward()
        optimizer.step()

    return seconds(step, STEPS)


def our_step_seconds(features: Tensor, labels: Tensor, folder: str) -> float:
    rows = [{"pixel_values": row.view(1, 16, 16), "labels": y} for row, y in zip(features, labels, strict=True)]
    shape = {"num_heads": 32, "head_hidden_sizes": [WIDTH], "pixel_shape": (1, 16, 16)}
    model = MultiHeadModel.from_backbone(None, labels=["a", "b"], **shape)
    args = DiversityConfig(folder, diversity_weight=1.0, max_steps=STEPS, per_device_train_batch_size=BATCH, **QUIET)
    return trainer_step_seconds(DiversityTrainer(model, args, train_dataset=rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true")
    compiled, verdicts = parser.parse_args().compile, Verdicts()
    torch.manual_seed(0)
    compare_penalties(32, verdicts, 6, compiled)
    compare_penalties(96, verdicts, 12, compiled)
    compare_linear(768, 2, verdicts)
    compare_linear(2048, 6, verdicts)
    data = torch.randn(ROWS, FEATURES), torch.randint(2, (ROWS,))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_DIVBIAS_CACHE"] = folder
        timers = {"ours": partial(our_step_seconds, *data, folder), "bare": partial(bare_step_seconds, *data)}
        times = side_by_side(timers, 7)
    verdicts.add("DiversityTrainer step / bare loop", 1000 * times["ours"], 1000 * times["bare"], "ms", most=1.3)
    return verdicts.close()


if __name__ == "__main__":
    sys.exit(main())
