"""The diversity paper's transfer check: the head chosen on PACS's paintings, scored on VLCS with no more training.

python benchmarks/vlcs.py --data_root DATA --output_dir runs/vlcs [--space tokens]

The figure is that of `evaluate --shared_classes`, on a sample of the collections that the data folder holds. The
backbone is that of trainers/recipes/pacs.yaml, and comes from the cache if that has run.
"""

from pathlib import Path

import numpy as np
import tokens
import torch
from datasets import concatenate_datasets
from runs import finished, flags, opened, print_table, spread
from sklearn.metrics import roc_auc_score

from hf_divbias.builders.build import build_dataset
from hf_divbias.data.rows import RawRows, sample_indices
from hf_divbias.features.store import FeatureStore
from hf_divbias.features.tokens import TokenStore
from hf_divbias.metrics.scores import log_odds
from hf_divbias.run.state import RunState
from hf_divbias.settings.resolve import read_recipe

RECIPE = read_recipe(Path(__file__).parents[1] / "trainers/recipes/pacs.yaml")
HEADS = {"num_heads": 64, "learning_rate": 1e-3, "max_steps": 1000, "dataset_options": {"test_domain": "art_painting"}}
PENALTIES = {
    "plain": {"diversity_weight": 0},
    "diverse, overlap": {"diversity_weight": 1},
}
ROWS, SHARED = 1500, ("dog", "person")


def pooled(name: str, seed: int, root: Path, output: Path) -> tuple[RunState, str]:
    """Return a run of heads on the pooled features, and the head that it chose."""
    settings = RECIPE | HEADS | PENALTIES[name] | {"seed": seed, "data_root": str(root)}
    run = opened(finished(output / f"{name}-{seed}", None, **settings))
    return run, run.results.head


def over_tokens(name: str, seed: int, root: Path, output: Path) -> tuple[RunState, str]:
    """Return a run of tokens.py, and its most accurate diverse head on as many paintings."""
    run = opened(tokens.trained("pacs-art_painting", name, seed, root, output))
    tokens.label_some(run)
    rows = run.rows.splits["selection"]
    accuracies = (run.pool.predict(rows.values).heads == rows.labels).mean(1)[1 : 1 + run.pool.num_diverse]
    return run, run.pool.ids[1 + accuracies.argmax()]


def main() -> None:
    """Run what is missing, and print the table."""
    parser = flags(__doc__)
    parser.add_argument("--space", choices=["features", "tokens"], default="features")
    given, table = parser.parse_args(), []
    splits = build_dataset("vlcs", {}, given.data_root, 0).splits
    rows = concatenate_datasets([splits[name] for name in ("train", "validation", "test")])
    rows = rows.select(sample_indices(len(rows), ROWS))
    names = np.array(rows.features["label"].int2str(rows["label"][:]))
    variants, train = (PENALTIES, pooled) if given.space == "features" else (tokens.VARIANTS, over_tokens)
    for name in variants:
        found: dict[str, list[float]] = {"control": [], "chosen head": [], "mean head": []}
        for seed in given.seeds:
            run, head = train(name, seed, given.data_root, given.output_dir)
            store = FeatureStore(run.pool.model, 32, "auto", False)
            store = TokenStore(store) if given.space == "tokens" else store
            logits = torch.cat(list(run.pool.logits(store.features(RawRows(rows, run.preprocessor), "VLCS"))))
            columns = {own: run.results.classes.index(own) for own in SHARED}
            areas = [
                np.mean([roc_auc_score(names == own, odds[:, column]) for own, column in columns.items()])
                for odds in map(log_odds, logits.unbind(1))
            ]
            found["control"].append(areas[0])
            found["chosen head"].append(areas[run.pool.ids.index(head)])
            found["mean head"].append(np.mean(areas[1 : 1 + run.pool.num_diverse]))
        title = "AUC on " + ", ".join(sorted(set(rows["environment"][:])))
        table.append({title: name} | {key: spread(values) for key, values in found.items()})
    print_table(table)


if __name__ == "__main__":
    main()
