"""The whole command at 20,000 and 200,000 texts: its time, and its memory that is not mapped from disk. Linux only."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from datasets import Dataset, DatasetDict
from timing import Verdicts
from transformers import BertConfig, BertModel, BertTokenizer

SIZES = (20_000, 200_000)
WORDS = [f"w{number}" for number in range(2000)]
IMPORTS = "import time, hf_divbias.cli.train; from transformers import BertModel; time.sleep(0.2)"


def save_backbone(folder: Path) -> None:
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    BertTokenizer(vocab={word: number for number, word in enumerate(vocabulary)}).save_pretrained(folder)
    sizes = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
    BertModel(BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(folder)


def save_texts(folder: Path, count: int) -> None:
    rng = np.random.default_rng(0)

    def rows(size: int) -> Dataset:
        texts = [" ".join(WORDS[n] for n in rng.integers(2000, size=length)) for length in rng.integers(8, 40, size)]
        return Dataset.from_dict({"text": texts, "label": rng.integers(2, size=size)})

    DatasetDict(train=rows(count), selection=rows(64), test=rows(count // 10)).save_to_disk(folder)


def measure(words: list[str], scratch: Path) -> tuple[float, float]:
    """Run Python, and return its seconds and the peak of its anonymous memory in MB."""
    began, peak = time.perf_counter(), 0
    env = os.environ | {"HF_DIVBIAS_CACHE": tempfile.mkdtemp(dir=scratch)}
    with subprocess.Popen([sys.executable, *words], env=env, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
            peak = max(peak, int(found[1]) if found else 0)
            time.sleep(0.01)
    if child.returncode:
        raise SystemExit(f"The run failed with status {child.returncode}.")
    return time.perf_counter() - began, peak / 1024


def main() -> int:
    verdicts = Verdicts()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        save_backbone(scratch / "backbone")
        for size in SIZES:
            save_texts(scratch / f"data-{size}", size)
        start_up, imports = measure(["-c", IMPORTS], scratch)
        found = []
        for size in SIZES:
            flags = {"dataset": f"data-{size}", "model_name_or_path": "backbone", "output_dir": f"run-{size}"}
            words = [f"--{flag}={scratch / value}" for flag, value in flags.items()]
            found.append(
                measure(["-m", "hf_divbias", "train", *words, "--num_train_epochs=1", "--disable_tqdm"], scratch)
            )
    (short, small), (long, large) = found
    verdicts.add("time", long, short, "s", most=11)
    verdicts.add("time, less that of the imports", long - start_up, short - start_up, "s", most=11)
    verdicts.add("memory, less that of the imports", large - imports, small - imports, "MB", most=2)
    return verdicts.close()


if __name__ == "__main__":
    sys.exit(main())
