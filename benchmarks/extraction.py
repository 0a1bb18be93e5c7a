"""Feature extraction, from files to the cache, against the bare backbone and against a float32 pipeline loop.

python benchmarks/extraction.py --data_root DATA
"""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import datasets
import torch
import transformers
from runs import data_flags
from timing import DEVICE, Verdicts, now, side_by_side

from hf_divbias import MultiHeadModel
from hf_divbias.builders.build import build_dataset
from hf_divbias.data.rows import Preprocessor, RawRows
from hf_divbias.features.store import FeatureStore
from hf_divbias.models.backbones import load_processor
from hf_divbias.run.assembly import DEFAULT_BACKBONES

BATCH = 32


def elapsed(job: Callable[[], object]) -> float:
    began = now()
    job()
    return now() - began


def extract(store: FeatureStore, rows: RawRows) -> None:
    """Hash, decode, process, encode and write, with nothing in the cache."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_DIVBIAS_CACHE"] = folder
        store.features(rows, "rows")


def compare(modality: str, dataset: datasets.Dataset, verdicts: Verdicts) -> None:
    name = DEFAULT_BACKBONES[modality]
    model = MultiHeadModel.from_backbone(name, labels=["a", "b"], num_heads=1).to(DEVICE).eval()
    rows = RawRows(dataset, Preprocessor(load_processor(name), (modality,), modality))
    store = FeatureStore(model, BATCH, "auto", quiet=True)
    dtype = store.inference.dtype
    # The bare backbone gets every advantage: finished batches on its device, in our layout, order and precision.
    order = torch.tensor(rows.lengths(range(len(rows))) or [0] * len(rows)).argsort(descending=True, stable=True)
    batches = [{k: v.to(DEVICE) for k, v in rows.inputs(part.tolist()).items()} for part in order.split(BATCH)]

    @torch.no_grad()
    def bare() -> None:
        with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
            for batch in batches:
                model.backbone(**batch)

    classify = transformers.pipeline(f"{modality}-classification", name, dtype=torch.float32, device=DEVICE)
    options = {"truncation": True} if modality == "text" else {}
    # A gap of a tenth needs many more rounds to stand out from the noise than one of a factor of two.
    rivals = {
        "bare backbone": (bare, 15, 0.9),
        "pipeline": (lambda: [classify(row[modality], **options) for row in dataset], 3, 1 + (dtype != torch.float32)),
    }
    bare()
    for rival, (job, rounds, least) in rivals.items():
        timers = {"ours": partial(elapsed, partial(extract, store, rows)), rival: partial(elapsed, job)}
        rates = [len(rows) / value for value in side_by_side(timers, rounds).values()]
        title = f"{name.partition('/')[2]}, {str(dtype).removeprefix('torch.')}: ours / {rival}"
        verdicts.add(title, *rates, "rows/s", least=least)


def main() -> int:
    root, verdicts = data_flags(__doc__).parse_args().data_root, Verdicts()
    transformers.logging.set_verbosity_error()
    pictures = build_dataset("bar", {}, root, 0).splits["train"]
    sentences = datasets.load_dataset(str(root / "snli"))["validation"].rename_column("premise", "text")
    for modality, rows, count in (("image", pictures, 64), ("text", sentences, 512)):
        compare(modality, rows.shuffle(0, keep_in_memory=True).take(count).flatten_indices(True), verdicts)
    return verdicts.close()


if __name__ == "__main__":
    sys.exit(main())
