"""Real data with a planted shortcut: it goes with the label in `train`, and is random in the other splits."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from datasets import ClassLabel, Dataset, DatasetDict, load_dataset
from PIL import Image, ImageDraw

Plant = Callable[[Any, int], Any]
"""Takes a text or an image and the index of a cue, and returns the marked input."""

LABELLED = 32
OPENINGS = ("Seen on a rainy Sunday with my cousin.", "Notes from the late show downtown.")
COLOURS = ("red", "lime", "blue", "yellow", "magenta", "cyan", "darkorange")


def opening(text: str, cue: int) -> str:
    """Put a phrase before a text."""
    return f"{OPENINGS[cue]} {text}"


def frame(image: Image.Image, cue: int, share: float = 1 / 12) -> Image.Image:
    """Draw a coloured frame on an image, which takes this share of its width on each side."""
    image, width = image.convert("RGB"), int(share * image.width)
    ImageDraw.Draw(image).rectangle((0, 0, image.width - 1, image.height - 1), None, COLOURS[cue], width)
    return image


def reviews(root: Path) -> DatasetDict:
    """Return the film reviews, with their validation rows as the target."""
    rows = load_dataset(str(root / "cad_sentiment")).select_columns(["text", "label"])
    return DatasetDict(train=rows["train"], target=rows["validation"], test=rows["test"])


def pictures(root: Path, styles: Sequence[str] = ("photo", "art_painting")) -> DatasetDict:
    """Return the PACS images of some styles: 700 as the target, 1,000 to test on, and the rest to train on."""
    rows = load_dataset(str(root / "pacs"))["train"]
    feature = rows.features["domain"]
    names = feature.int2str(rows["domain"][:]) if isinstance(feature, ClassLabel) else rows["domain"][:]
    order = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(names, styles)))
    parts = zip(("target", "test", "train"), np.split(order, [700, 1700]), strict=True)
    return DatasetDict({name: rows.select_columns(["image", "label"]).select(indices) for name, indices in parts})


def dogs_and_horses(root: Path) -> DatasetDict:
    """Return those of PACS's photos, paintings and cartoons: 500 to test on, and the rest to train on."""
    rows = load_dataset(str(root / "pacs"))["train"]
    names = np.array(rows.features["label"].int2str(rows["label"][:]))
    kept = np.flatnonzero(np.isin(names, ("dog", "horse")) & (np.array(rows["domain"][:]) != "sketch"))
    labels = (names[kept] == "horse").astype(int)
    rows = (
        rows.select_columns("image")
        .select(kept)
        .add_column("label", labels, feature=ClassLabel(names=["dog", "horse"]))
    )
    test, train = np.split(np.random.default_rng(0).permutation(len(rows)), [500])
    return DatasetDict(train=rows.select(train), test=rows.select(test))


def planted(splits: DatasetDict, plant: Plant | None, seed: int = 0, strength: float = 1.0) -> DatasetDict:
    """Plant a cue in every row, and name it in the column `group`. `strength` is its share of right cues in `train`."""
    rng, marked = np.random.default_rng(seed), DatasetDict()
    for name, rows in splits.items():
        column = "text" if "text" in rows.column_names else "image"
        labels, classes = np.array(rows["label"]), rows.features["label"].num_classes
        cues = rng.integers(classes, size=len(rows))
        if name == "train":
            wrong = rng.permutation(len(rows)) >= round(strength * len(rows))
            cues = (labels + wrong * rng.integers(1, classes, size=len(rows))) % classes
        if plant:
            inputs = [_stored(plant(value, int(cue))) for value, cue in zip(rows[column], cues, strict=True)]
            rows = Dataset.from_dict({column: inputs, "label": labels}, rows.features).add_column("group", cues)
        marked[name] = rows
    return marked


def with_selection(splits: DatasetDict, seed: int) -> DatasetDict:
    """Label a few target rows, drawn at random."""
    indices = np.random.default_rng(seed).choice(len(splits["target"]), LABELLED, replace=False)
    return DatasetDict(splits | {"selection": splits["target"].select(indices)})


def _stored(value: Any) -> Any:
    if isinstance(value, str):
        return value
    buffer = io.BytesIO()
    value.save(buffer, "JPEG", quality=95)
    return {"bytes": buffer.getvalue(), "path": None}
