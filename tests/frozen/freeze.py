"""Store tiny runs and exports as a release writes them, with the logits that they give.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/frozen/freeze.py tests/frozen/version-N.tar.xz

version-1.tar.xz is from commit 12c9965, and each later one from the commit that added it.
An archive is never made again: a new format gets one of its own.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
import transformers
from PIL import Image

ROOT_MARK = "@ROOT@"
EXPORTS = {
    "text": "text/model",
    "text-selected": "text-selected/model",
    "pixels": "pixels/model",
    "pixels-selected": "pixels-selected/model",
    "irm": "irm/model",
    "toy": "toy/model",
}


def logits(root, export):
    """Return the class of an export, and its logits on fixed inputs."""
    import hf_divbias.auto  # noqa: F401

    folder = root / export
    if export.startswith("pixels"):
        inputs = transformers.AutoImageProcessor.from_pretrained(folder)(
            [Image.open(root / f"test/{name}.png") for name in ("bad/0", "good/1")], return_tensors="pt"
        )
        model = transformers.AutoModelForImageClassification.from_pretrained(folder)
    else:
        texts = [["ac", "bd"], ["a", "a"]] if export.startswith("toy") else [["north the film great", "south awful"]]
        inputs = transformers.AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    with torch.no_grad():
        return type(model).__name__, model.eval()(**inputs).logits.tolist()


def write_data(root):
    from tests import tiny

    tiny.save_model("bert", root / "bert")
    for seed, (split, count) in enumerate({"train": 100, "target": 40, "selection": 16, "test": 20}.items()):
        rows = tiny.text_rows(count, seed, shifted=seed > 0).to_pandas()
        rows.assign(label=[tiny.CLASSES[n] for n in rows.label]).to_csv(root / f"{split}.csv", index=False)
        for number, row in enumerate(tiny.image_rows(count // 4, seed)):
            path = root / split / tiny.CLASSES[row["label"]] / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            row["image"].resize((4, 4)).save(path)


def write_runs(root):
    from hf_divbias.cli import main

    def command(line):
        assert main(line.split()) == 0

    quick = "--max_steps 30 --learning_rate 0.03 --logging_steps 10 --disable_tqdm --save_strategy no"
    text = f"--train_file train.csv --test_file test.csv --model_name_or_path bert {quick}"
    pixels = "--train_file train --test_file test --model_name_or_path none --head_hidden_sizes 3"
    command(f"train {text} --target_file target.csv --num_heads 3 --output_dir text")
    command(f"train {pixels} {quick} --target_file target --num_heads 3 --output_dir pixels")
    for name, answers in (("text", "selection.csv"), ("pixels", "selection")):
        shutil.copytree(name, f"{name}-selected")
        command(f"select {name}-selected --selection_file {answers}")
    command(f"train {text} --ignore_words north south --num_heads 3 --output_dir blind")
    command(f"train {text} --method irm --learning_rate 0.003 --output_dir irm")
    command(f"train --dataset toy --dataset_options size=40 --method irm {quick} --output_dir toy")
    command(
        f"train {text} --method irm --learning_rate 0.003 --save_strategy steps --save_steps 20 --output_dir stopped"
    )
    for path in (root / "stopped").iterdir():  # What a kill after step 20 leaves.
        if path.name not in ("run.yaml", "checkpoint-20"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def anonymous(entry):
    entry.uid, entry.gid, entry.uname, entry.gname, entry.mtime = 0, 0, "", "", 0
    return None if entry.name.endswith(".lock") else entry


if __name__ == "__main__":
    archive = Path(sys.argv[1]).absolute()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache:
        root, os.environ["HF_DIVBIAS_CACHE"] = Path(scratch).resolve(), cache
        os.environ.pop("HF_DIVBIAS_DATA", None)
        os.chdir(root)
        write_data(root)
        write_runs(root)
        (root / "logits.json").write_text(json.dumps({name: logits(root, path) for name, path in EXPORTS.items()}))
        for path in (*root.rglob("*.yaml"), *root.rglob("*.json")):
            path.write_text(path.read_text().replace(str(root), ROOT_MARK))
        with tarfile.open(archive, "w:xz") as packed:
            for path in sorted(root.iterdir()):
                packed.add(path, path.name, filter=anonymous)
