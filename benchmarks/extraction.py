"""Feature extraction, from files to the cache, against the bare backbone and against a float32 pipeline loop.

python benchmarks/extraction.py --data_root DATA [--cases photos] [--rounds 3] [--photos 8] [--cpu_time]
"""

import argparse
import io
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import datasets
import numpy as np
import torch
import transformers
from PIL import Image
from runs import data_flags
from timing import DEVICE, Verdicts, now, side_by_side

from hf_divbias import MultiHeadModel
from hf_divbias.builders.build import build_dataset
from hf_divbias.data.rows import Preprocessor, RawRows
from hf_divbias.features.store import FeatureStore
from hf_divbias.models.checkpoints import load_processor, modality_of
from hf_divbias.run.backbones import DEFAULT_BACKBONES

BATCH = 32
CASES = ("images", "photos", "texts")
PHOTO_SIZES = ((1600, 1200), (4000, 3000))


def elapsed(clock: Callable[[], float], job: Callable[[], object]) -> float:
    began = clock()
    job()
    return clock() - began


def extract(store: FeatureStore, rows: RawRows) -> None:
    """Hash, decode, process, encode and write, with nothing in the cache."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_DIVBIAS_CACHE"] = folder
        store.features(RawRows(rows.dataset, rows.preprocessor), "rows")


def photos(pictures: datasets.Dataset, size: tuple[int, int]) -> datasets.Dataset:
    """Enlarge pictures, and add a camera's noise, which gives their files a camera's 1.5 bits to a pixel."""
    noise, files = np.random.default_rng(0).normal(0, 4, (*size[::-1], 1)).astype(np.int16), []
    for row in pictures:
        values = np.asarray(row["image"].convert("RGB").resize(size)) + noise
        Image.fromarray(values.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=90)
        files.append({"bytes": file.getvalue(), "path": None})
    return datasets.Dataset.from_dict({"image": files}).cast_column("image", datasets.Image())


def compare(name: str, case: str, dataset: datasets.Dataset, flags: argparse.Namespace, verdicts: Verdicts) -> None:
    modality, rounds = modality_of(name), flags.rounds
    timed = partial(elapsed, time.process_time if flags.cpu_time else now)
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
        "bare backbone": (bare, rounds, 0.9),
        "pipeline": (
            lambda: [classify(row[modality], **options) for row in dataset],
            -(-rounds // 5),
            1 + (dtype != torch.float32),
        ),
    }
    bare()
    for rival, (job, count, least) in rivals.items():
        timers = {"ours": partial(timed, partial(extract, store, rows)), rival: partial(timed, job)}
        rates = [len(rows) / value for value in side_by_side(timers, count).values()]
        title = f"{name.partition('/')[2]}, {case}, {str(dtype).removeprefix('torch.')}: ours / {rival}"
        verdicts.add(title, *rates, "rows/s", least=least)


def sample(rows: datasets.Dataset, count: int) -> datasets.Dataset:
    return rows.shuffle(0, keep_in_memory=True).take(count).flatten_indices(True)


def main() -> int:
    parser, verdicts = data_flags(__doc__), Verdicts()
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--image_model", default=DEFAULT_BACKBONES["image"])
    parser.add_argument("--photos", type=int, default=BATCH, help="How many of each size.")
    parser.add_argument("--cpu_time", action="store_true", help="For a busy machine. Use it with one thread.")
    flags = parser.parse_args()
    transformers.logging.set_verbosity_error()
    pictures = sample(build_dataset("bar", {}, flags.data_root, 0).splits["train"], 2 * BATCH)
    if "images" in flags.cases:
        compare(flags.image_model, "BAR", pictures, flags, verdicts)
    for size in PHOTO_SIZES if "photos" in flags.cases else ():
        compare(flags.image_model, "{} × {}".format(*size), photos(pictures.take(flags.photos), size), flags, verdicts)
    if "texts" in flags.cases:
        sentences = datasets.load_dataset(str(flags.data_root / "snli"))["validation"].rename_column("premise", "text")
        compare(DEFAULT_BACKBONES["text"], "SNLI", sample(sentences, 512), flags, verdicts)
    return verdicts.close()


if __name__ == "__main__":
    sys.exit(main())
