"""Why diverse heads do not lift the ensemble on BAR. This explains a result on `test`, and chooses nothing.

python benchmarks/bar_causes.py --data_root DATA --output_dir runs/bar-causes

Eight linear heads train on the original ResNet-50's features, at the rate 1e-3 with batches of 64.
"""

from itertools import product

import torch
from runs import finished, flags, print_table, spread
from torch import Tensor

from hf_divbias.models.bank import HeadBank
from hf_divbias.objectives import diversity_penalty
from hf_divbias.storage.rows import StoredRows

HEADS = 8
FEATURES = {
    "dataset": "bar",
    "model_name_or_path": "timm/resnet50.tv_in1k",
    "num_heads": 1,
    "max_steps": 1,
    "audit": False,
}
TRAININGS = {"raw, 100 updates": (False, 100), "raw, 300 updates": (False, 300), "centred, 500 updates": (True, 500)}


def trained(features: Tensor, labels: Tensor, centred: bool, steps: int, penalised: bool, seed: int) -> HeadBank:
    """Return the heads."""
    torch.manual_seed(seed)
    bank = HeadBank(HEADS, [features.shape[1], int(labels.max()) + 1], 0.01)
    bank.reset_parameters()
    if centred:
        bank.set_statistics(features.mean(0), features.var(0).mean())
    optimizer = torch.optim.Adam(bank.parameters(), 1e-3, fused=True)
    for rows in torch.randint(len(labels), (steps, 64)):
        outputs = bank(features[rows])
        loss = torch.nn.functional.cross_entropy(outputs[-1].mT, labels[rows].expand(HEADS, -1))
        optimizer.zero_grad()
        (loss + diversity_penalty(list(bank.weights), outputs) if penalised else loss).backward()
        optimizer.step()
    return bank


def main() -> None:
    """Print the table."""
    given, table = flags(__doc__).parse_args(), []
    run = finished(given.output_dir / "features", None, data_root=str(given.data_root), **FEATURES)
    splits = StoredRows.load(run / "rows").splits
    train, (test, truth) = ((torch.tensor(splits[n].values), torch.tensor(splits[n].labels)) for n in ("train", "test"))
    for (name, how), penalised in product(TRAININGS.items(), (False, True)):
        logits = [trained(*train, *how, penalised, seed)(test)[-1] for seed in given.seeds]
        right = [(one.argmax(-1) == truth, one.sum(0).argmax(-1) == truth) for one in logits]
        table.append(
            {
                "features": name,
                "heads": "overlap" if penalised else "plain",
                "mean": spread(each.float().mean().item() for each, _ in right),
                "ensemble": spread(together.float().mean().item() for _, together in right),
                "its errors that every head makes": spread(
                    (~each.any(0))[~together].float().mean().item() for each, together in right
                ),
            }
        )
    print_table(table)


if __name__ == "__main__":
    main()
