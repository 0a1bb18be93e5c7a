"""The ten shifts under the defaults of release 0.1.0, as its README runs them: train, ask for 32 labels, select.

    PYTHONPATH=CHECKOUT_OF_0.1.0 python benchmarks/shifts_release.py DATA runs/shifts

It writes release.json, which shifts.py shows as a column. That release's `ask` has no randomness, so there is one draw.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from shift_tasks import TASKS, load_task

from hf_divbias import MultiHeadModel
from hf_divbias.cli import main as command


def calibration_error(run: Path, labels: np.ndarray) -> float:
    """Return the selected head's expected calibration error on the test rows, over ten bins of confidence."""
    features = torch.from_numpy(np.fromfile(run / "rows/test.f32", np.float32).reshape(len(labels), -1))
    with torch.no_grad():
        confidence, predicted = (
            MultiHeadModel.from_pretrained(run / "heads")(features=features).logits.softmax(1).max(1)
        )
    gaps = confidence.numpy() - (predicted.numpy() == labels)
    return float(np.abs(np.bincount((10 * confidence).long().clamp_max(9), gaps)).sum() / len(labels))


def measure(task: str, root: Path, folder: Path) -> dict[str, float]:
    """Run one task."""
    splits, run = load_task(task, root), folder / "run"
    splits.save_to_disk(folder / "data")
    words = ["--dataset", f"{folder}/data", "--output_dir", str(run), "--save_strategy", "no", "--disable_tqdm"]
    assert command(["train", *words, "--resume_from_checkpoint"]) == command(["ask", str(run), "--overwrite"]) == 0
    classes, rows = json.loads((run / "results.json").read_text())["classes"], pd.read_csv(run / "questions.csv")
    rows["label"] = [classes[splits["target"][number - 1]["label"]] for number in rows["asked_row"]]
    rows.to_csv(run / "questions.csv", index=False)
    assert command(["select", str(run), "--selection_file", str(run / "questions.csv")]) == 0
    test = json.loads((run / "results.json").read_text())["splits"]["test"]
    error = calibration_error(run, np.array(splits["test"]["label"][:]))
    return {"control": test["control"]["balanced_accuracy"], "selected": test["balanced_accuracy"], "error": error}


if __name__ == "__main__":
    root, output = map(Path, sys.argv[1:])
    found = json.loads(path.read_text()) if (path := output / "release.json").exists() else {}
    for task in TASKS:
        if task not in found:
            found[task] = measure(task, root, output / "release" / task)
            path.write_text(json.dumps(found, indent=1))
