"""Store tiny runs and exports as a release writes them, with the logits that they give.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/frozen/freeze.py tests/frozen/version-N.tar.xz

version-1.tar.xz is from commit 12c9965, version-2-labels.tar.xz from commit d807fde, and each other one from the commit
that added it. An archive whose name ends in -labels, -teacher or -months holds the runs of that writer.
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


def command(line):
    from hf_divbias.cli import main

    assert main(line.split()) == 0


def write_labelled_runs(root):
    """Write runs with labels, on texts with capitals. wanted.json has their predictions, and the page's answers."""
    import pandas as pd

    from hf_divbias import Run, __version__
    from tests import tiny

    tiny.save_model("sentence", root / "sentence")
    for split in ("train", "target", "selection", "test"):
        rows = pd.read_csv(f"{split}.csv").drop_duplicates("text")
        rows.assign(text=rows.text.str.capitalize()).to_csv(f"{split}.csv", index=False)
    text = (
        "train --train_file train.csv --test_file test.csv --target_file target.csv --disable_tqdm --save_strategy no"
    )
    text += " --max_steps 30 --learning_rate 0.03 --audit false"
    command(f"{text} --model_name_or_path bert --method erm --learning_rate 0.003 --output_dir plain")
    runs = {
        "page": "--model_name_or_path sentence",
        "own": "--model_name_or_path plain/model",
        "blind": "--model_name_or_path bert --ignore_words north south",
    }
    if __version__ == "0.3.0":  # Later releases have neither.
        runs["posterior"] = "--model_name_or_path bert --selection_rule posterior"
        command(f"{text} --model_name_or_path bert --method self_debias --backbone_training frozen --output_dir weak")
    for name, flags in runs.items():
        command(f"{text} {flags} --num_heads 3 --output_dir {name}")
        run = Run.open(name)
        asked = run.ask(4)
        run.select("selection.csv", asked.assign(label=[tiny.CLASSES["great" in text] for text in asked.text]))
    labelling, answers = Run.open("page").label()._labelling, {}
    for skip in (False, True, False):  # The page is then killed.
        (shown,) = labelling.inputs()
        answers[shown] = -1 if skip else int("great" in shown)
        labelling.answer(labelling.current, answers[shown])
    names = [path.parent.name for path in root.glob("*/results.json")]
    predicted = {name: list(Run.open(name).predict("test.csv").probability_good) for name in names}
    rows = {name: Run.open(name).results.choice.rows for name in runs}
    (root / "wanted.json").write_text(json.dumps({"probabilities": predicted, "labels": rows, "page": answers}))


def write_teacher_run(root):
    """Write a run on a user's own classifier, with its teacher and labels. wanted.json has the teacher's estimate."""
    from hf_divbias import Run
    from tests import tiny

    tiny.save_model("sentence", root / "sentence")
    text = "train --train_file train.csv --test_file test.csv --disable_tqdm --save_strategy no --audit false"
    command(f"{text} --model_name_or_path bert --method erm --max_steps 30 --control false --output_dir plain")
    command(f"{text} --model_name_or_path plain/model --teacher sentence --target_file target.csv --output_dir own")
    teaching = Run.open("own").select("target.csv", fine_tune=False).results.choice.teaching
    (root / "wanted.json").write_text(json.dumps({"teacher": teaching.estimate.value}))
    for name in ("bert", "sentence", "plain", "train", "target", "selection", "test"):  # The run must need none.
        shutil.rmtree(name)


def write_months_run(root):
    """Write a run with three targets, a new class and three versions. wanted.json has their hashes."""
    import hashlib

    import pandas as pd

    from hf_divbias import Run
    from tests import tiny

    files = "--train_file train.csv --target_file target.csv --selection_file selection.csv"
    command(f"train {files} --model_name_or_path bert --disable_tqdm --audit false --output_dir months")
    run, april = Run.open("months"), pd.read_csv("test.csv").text

    def state():
        weights = hashlib.sha256((root / "months/model/model.safetensors").read_bytes()).hexdigest()
        return {"weights": weights, "probabilities": list(run.predict("test.csv").probability_good)}

    wanted = [state()]
    for rows in (april, "fraud fraud " + april):
        asked = run.ask(8, target=pd.concat([april, rows]).drop_duplicates().to_frame())
        labels = ["fraud" if "fraud" in text else tiny.CLASSES["great" in text] for text in asked.text]
        run.select(asked.assign(label=labels), new_classes=["fraud"] * ("fraud" in labels))
        wanted.append(state())
    (root / "wanted.json").write_text(json.dumps(wanted))
    for name in ("bert", "train", "target", "selection", "test"):
        shutil.rmtree(name)


def write_runs(root):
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
    (root / "logits.json").write_text(json.dumps({name: logits(root, path) for name, path in EXPORTS.items()}))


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
        writers = {"labels": write_labelled_runs, "teacher": write_teacher_run, "months": write_months_run}
        writers.get(archive.name.removesuffix(".tar.xz").rpartition("-")[2], write_runs)(root)
        for path in (*root.rglob("*.yaml"), *root.rglob("*.json")):
            path.write_text(path.read_text().replace(str(root), ROOT_MARK))
        with tarfile.open(archive, "w:xz") as packed:
            for path in sorted(root.iterdir()):
                packed.add(path, path.name, filter=anonymous)
