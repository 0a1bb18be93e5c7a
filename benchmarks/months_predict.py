"""`predict` on a large Parquet file, in one process and in two, and how often the gate of `evaluate` stops a model."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import transformers
from pyarrow import parquet
from runs import data_flags, print_table

from hf_divbias.metrics.difference import is_worse
from hf_divbias.metrics.scores import against_control

SIZES = (100_000, 1_000_000)

_WORDS = [f"word{number}" for number in range(2000)]
_CPU_CONFIG = Path(__file__).parents[1] / "trainers/accelerate/multi_cpu.yaml"
_GATE_DRAWS = 60  # For each draw that is asked for, since they are cheap.


def report(data_root: Path, output_dir: Path, draws: int) -> None:
    """Print the tables. The rows are made up, so `data_root` is not read."""
    folder = output_dir / "predict"
    _prepare(folder)
    lines, least = [], 0.0
    for ending in ("parquet", "csv"):
        for rows in SIZES:
            found = _measured(folder, rows, ending)
            least = found["megabytes"] if rows == SIZES[0] else least
            memory = {"Peak memory, MB": f"{found['megabytes']:,.0f}", "Ratio": f"{found['megabytes'] / least:.2f}"}
            lines.append({"Output": ending, "Rows": f"{rows:,}", **memory, "CPU seconds": f"{found['seconds']:.0f}"})
    print_table(lines)
    print_table([{"Rows": f"{SIZES[0]:,}", "Two processes write the bytes of one": str(_two_agree(folder, SIZES[0]))}])
    print_table([_gate(rows, loss, _GATE_DRAWS * draws) for rows in (200, 2000) for loss in (-0.03, 0, 0.02, 0.05)])


def _prepare(folder: Path) -> None:
    """Write a BERT of one narrow layer with random weights, and files of short texts, each in one row group."""
    if not (folder / "model/config.json").exists():
        torch.manual_seed(0)
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS]
        transformers.BertTokenizer(vocab={word: n for n, word in enumerate(tokens)}).save_pretrained(folder / "model")
        shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=len(tokens), num_labels=4, initializer_range=0.3, **shape)
        transformers.BertForSequenceClassification(config).save_pretrained(folder / "model")
    for rows in (rows for rows in SIZES if not (folder / f"{rows}.parquet").exists()):
        rng = np.random.default_rng(0)
        drawn = zip(rng.integers(len(_WORDS), size=(rows, 12)), rng.integers(4, 13, size=rows), strict=True)
        texts = [" ".join(_WORDS[n] for n in words[:length].tolist()) for words, length in drawn]
        parquet.write_table(pa.table({"id": np.arange(rows), "text": texts}), folder / f"{rows}.parquet")


def _command(folder: Path, rows: int, output: Path, launcher: Sequence[object] = ()) -> list[str]:
    files = ["--target_file", folder / f"{rows}.parquet", "--output_file", output, "--overwrite", "--use_cpu"]
    return list(map(str, [sys.executable, *launcher, "-m", "hf_divbias", "predict", folder / "model", *files]))


def _measured(folder: Path, rows: int, ending: str) -> dict[str, float]:
    """Return the peak resident memory and the CPU time of the command.

    A small process starts it, since on Linux a child's peak begins at the size of its parent.
    """
    if not (kept := folder / f"{rows}-{ending}.json").exists():
        starter = (
            "import json, resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr); "
            "print(json.dumps(resource.getrusage(resource.RUSAGE_CHILDREN)))"
        )
        command = [sys.executable, "-c", starter, *_command(folder, rows, folder / f"{rows}-one.{ending}")]
        user, system, peak, *_ = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        unit = 1 if sys.platform == "darwin" else 1024
        kept.write_text(json.dumps({"megabytes": peak * unit / 1e6, "seconds": user + system}))
    return json.loads(kept.read_text())


def _two_agree(folder: Path, rows: int) -> bool:
    if not (output := folder / f"{rows}-two.parquet").exists():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        launcher = ["-m", "accelerate.commands.launch", "--config_file", _CPU_CONFIG, "--main_process_port", port]
        loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        subprocess.run(_command(folder, rows, output, launcher), check=True, stdout=sys.stderr, env=loopback)
    return output.read_bytes() == (folder / f"{rows}-one.parquet").read_bytes()


def _gate(rows: int, loss: float, draws: int) -> dict[str, str]:
    """Simulate two models of four classes, of which just one is right on 8% of the rows."""
    rng, clear, failed = np.random.default_rng(0), 0, 0
    for _ in range(draws):
        labels, kinds = (
            rng.integers(4, size=rows),
            rng.choice(4, rows, p=[0.84, 0.08, 0.04 + loss / 2, 0.04 - loss / 2]),
        )
        new, old = ((labels + np.isin(kinds, wrong)) % 4 for wrong in ((1, 2), (1, 3)))
        found = against_control(new, old, labels, labels)
        clear += found.gain_intervals["balanced_accuracy"][1] < 0
        failed += is_worse(found, "balanced_accuracy")
    shares = {"Interval below 0": f"{clear / draws:.0%}", "`--fail_on worse` fails": f"{failed / draws:.0%}"}
    return {"Test rows": f"{rows:,}", "True gain, points": f"{-100 * loss:+z.0f}", **shares}


if __name__ == "__main__":
    parser = data_flags(__doc__)
    parser.add_argument("--output_dir", type=Path, required=True, help="Finished measurements in it are kept.")
    parser.add_argument("--draws", type=int, default=5)
    given = parser.parse_args()
    report(given.data_root, given.output_dir, given.draws)
