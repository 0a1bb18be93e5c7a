"""The diversity paper's transfer check: the head chosen on PACS's paintings, scored on VLCS with no more training.

python benchmarks/vlcs.py --data_root DATA --output_dir runs/vlcs

The figure is that of `evaluate --shared_classes`, on a sample of the collections that the data folder holds. The
backbone is that of trainers/recipes/pacs.yaml, and comes from the cache if that has run.
"""

from pathlib import Path

import numpy as np
import torch
from datasets import concatenate_datasets
from runs import finished, flags, opened, print_table, spread
from sklearn.metrics import roc_auc_score

from hf_divbias.builders.build import build_dataset
from hf_divbias.data.rows import RawRows, sample_indices
from hf_divbias.features.store import FeatureStore
from hf_divbias.metrics.scores import log_odds
from hf_divbias.settings.resolve import read_recipe

RECIPE = read_recipe(Path(__file__).parents[1] / "trainers/recipes/pacs.yaml")
HEADS = {"num_heads": 64, "learning_rate": 1e-3, "max_steps": 1000, "dataset_options": {"test_domain": "art_painting"}}
PENALTIES = {
    "plain": {"diversity_weight": 0},
    "diverse, overlap": {"diversity_weight": 1},
}
ROWS, SHARED = 1500, ("dog", "person")


def main() -> None:
    """Run what is missing, and print the table."""
    given, table = flags(__doc__).parse_args(), []
    splits = build_dataset("vlcs", {}, given.data_root, 0).splits
    rows = concatenate_datasets([splits[name] for name in ("train", "validation", "test")])
    rows = rows.select(sample_indices(len(rows), ROWS))
    names = np.array(rows.features["label"].int2str(rows["label"][:]))
    for name, penalty in PENALTIES.items():
        found: dict[str, list[float]] = {"chosen head": [], "mean head": [], "chosen head's accuracy on art": []}
        for seed in given.seeds:
            settings = RECIPE | HEADS | penalty | {"seed": seed, "data_root": str(given.data_root)}
            run = opened(finished(given.output_dir / f"{name}-{seed}", None, **settings))
            logits = torch.cat(
                list(
                    run.pool.logits(
                        FeatureStore(run.pool.model, 32, "auto", False).features(
                            RawRows(rows, run.preprocessor), "VLCS"
                        )
                    )
                )
            )
            columns = {own: run.results.classes.index(own) for own in SHARED}
            areas = [
                np.mean([roc_auc_score(names == own, odds[:, column]) for own, column in columns.items()])
                for odds in map(log_odds, logits.unbind(1))
            ]
            found["chosen head"].append(areas[run.pool.ids.index(run.results.head)])
            found["mean head"].append(np.mean(areas[1:]))
            found["chosen head's accuracy on art"].append(run.results.splits["test_shifted"].accuracy)
        table.append(
            {"AUC on " + ", ".join(sorted(set(rows["environment"][:]))): name}
            | {k: spread(v) for k, v in found.items()}
        )
    print_table(table)


if __name__ == "__main__":
    main()
