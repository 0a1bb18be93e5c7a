"""What the benchmarks of accuracy share: their flags, runs that are kept, and choosing again without training."""

import argparse
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import datasets
import numpy as np
import torch
import transformers

from hf_divbias import Run
from hf_divbias.heads.kind import Candidate, Provenance
from hf_divbias.heads.pool import Pool
from hf_divbias.models.bank import Head, apply_head
from hf_divbias.models.multi_head import MultiHeadConfig, MultiHeadModel
from hf_divbias.objectives.diversity import NEGATIVE_SLOPE
from hf_divbias.run.state import RunState
from hf_divbias.storage.migration import open_folder
from hf_divbias.storage.rows import Split

SENTENCES = {"model_name_or_path": "sentence-transformers/all-MiniLM-L6-v2", "max_length": 64}
RESNET = {"model_name_or_path": "timm/resnet18.a1_in1k"}


def data_flags(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with --data_root, and quieten the libraries."""
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    parser, root = argparse.ArgumentParser(description=description), os.environ.get("HF_DIVBIAS_DATA")
    parser.add_argument("--data_root", type=Path, default=root, required=not root)
    return parser


def flags(description: str | None) -> argparse.ArgumentParser:
    """Like `data_flags`, with the flags of a benchmark that trains."""
    parser = data_flags(description)
    parser.add_argument("--output_dir", type=Path, required=True, help="Finished runs in it are kept.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    return parser


def finished(folder: Path, splits: Callable[[], datasets.DatasetDict] | None, **settings: Any) -> Path:
    """Train, unless that is done already. `splits` makes the data, if it is not built in."""
    if not (folder / "results.json").exists():
        with tempfile.TemporaryDirectory() as scratch:
            if splits:
                splits().save_to_disk(scratch)
            Run.train(
                **{"dataset": scratch, "output_dir": folder, "disable_tqdm": True, "save_strategy": "no"} | settings
            )
    return folder


def opened(folder: Path) -> RunState:
    """Return a finished run's heads and rows."""
    return RunState.load(open_folder(folder))


def bare_pool(run: RunState, keep: Callable[[Provenance], bool] = lambda provenance: True) -> Pool:
    """Return the control, and those of a run's heads that pass `keep` and saw no selection label."""
    config = run.pool.model.config
    shape = {name: getattr(config, name) for name in ("num_features", "head_hidden_sizes", "id2label")}
    model = MultiHeadModel(MultiHeadConfig(num_heads=0, pixel_shape=[1, 1, config.num_features], **shape))
    model.bank = type(model.bank).of([run.pool.head("control")], config.negative_slope, torch.device("cpu"))
    pool, kinds = Pool(model, run.results.candidates), defaultdict(dict)
    for name, provenance in list(run.pool.provenance.items())[1:]:
        if not provenance.fitted_on and keep(provenance):
            kinds[provenance.kind][name] = Candidate(run.pool.head(name), provenance.details)
    for kind, candidates in kinds.items():
        pool.add(kind, candidates)
    return pool


@torch.no_grad()
def accuracy(head: Head, split: Split) -> float:
    """Return a head's accuracy on a split."""
    head = [(weight.cpu(), bias.cpu()) for weight, bias in head]
    return float(
        np.mean(apply_head(head, torch.tensor(split.values), NEGATIVE_SLOPE).argmax(1).numpy() == split.labels)
    )


def spread(fractions: Iterable[float]) -> str:
    """Return the mean and the standard deviation, in percent."""
    values = [100 * fraction for fraction in fractions]
    return f"{fmean(values):.1f} ± {pstdev(values):.1f}"


def print_table(rows: list[dict[str, str]]) -> None:
    """Print rows with the same keys as Markdown."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)] if rows else []
    print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n", flush=True)
