"""Write splits as Parquet files that stand alone."""

import hashlib
from pathlib import Path

from datasets import Dataset, DatasetDict, Features, Image
from datasets.table import embed_table_storage

from hf_divbias.errors import UserError

SHARD_BYTES = 500_000_000


def write_splits(splits: DatasetDict, folder: Path) -> dict[str, list[str]]:
    """Write each split into the new `folder`, and return its files' names."""
    features = _shared_features(splits)
    folder.mkdir()
    names = {}
    for split, rows in splits.items():
        rows = _with_features(rows, features)
        shards = min(len(rows), rows._estimate_nbytes() // SHARD_BYTES + 1)
        names[split] = [
            _write(rows.shard(shards, index), folder / f"{split}-{index:05d}-of-{shards:05d}")
            for index in range(shards)
        ]
    return names


def _shared_features(splits: DatasetDict) -> Features:
    """`load_dataset` opens a config only if its splits all have rows, and the same columns."""
    features = Features()
    for split, rows in splits.items():
        if not len(rows):
            raise UserError(f"The split {split} has no rows, and `load_dataset` could not open it. Change the options.")
        for name, feature in rows.features.items():
            if features.setdefault(name, feature) != feature:
                raise UserError(f"The column {name!r} is {feature} in {split}, but {features[name]} in other splits.")
    return features


def _with_features(rows: Dataset, features: Features) -> Dataset:
    for name in features:
        if name not in rows.column_names:
            rows = rows.add_column(name, [None] * len(rows), feature=features[name])
    return rows.select_columns(list(features))


def _write(rows: Dataset, draft: Path) -> str:
    """Name the file after its content, which `load_dataset` would otherwise not tell from what it has cached."""
    if any(isinstance(feature, Image) for feature in rows.features.values()):  # They may be mere local paths.
        rows = rows.with_format("arrow").map(embed_table_storage, batched=True, keep_in_memory=True)
    digest = hashlib.sha256()
    with draft.open("w+b") as file:
        rows.to_parquet(file)
        file.seek(0)
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return draft.rename(f"{draft}-{digest.hexdigest()[:16]}.parquet").name
