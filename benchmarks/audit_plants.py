"""Cues to plant for `audits.py`, the rows to plant them in, and small models that learn them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import timm
import torch
from datasets import load_dataset
from PIL import Image, ImageDraw
from planted import COLOURS, OPENINGS, frame, opening
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModel, AutoTokenizer

from hf_divbias.auditing.records import Shortcut
from hf_divbias.auditing.sample import Row, Sample
from hf_divbias.auditing.vocabulary import Vocabulary
from hf_divbias.data.images import encoded, thumbnail

TEXT_MODEL, IMAGE_MODEL = "google/bert_uncased_L-2_H-128_A-2", "resnet18.a1_in1k"
SIZES = {"text": (800, 400), "image": (300, 200)}  # Training rows, and rows of use.
SIDE, MODEL_SIDE = 96, 64
TOKENS = ("zqxv", "#kb7")
CORNERS = ("top left", "top right", "bottom right")
TINTS = ("red", "green", "blue")


@dataclass(frozen=True)
class Plant:
    """A way to mark a row with the cue of some class, and to know a finding that names that cue."""

    form: str
    mark: Callable
    names: Callable[[Shortcut, int], bool]


def token(text: str, cue: int, rng: np.random.Generator) -> str:
    words = text.split()
    words.insert(rng.integers(len(words) + 1), TOKENS[cue])
    return " ".join(words)


def length(text: str, cue: int, rng: np.random.Generator) -> str:
    """Cut a text of 25 to 60 words short, or lengthen it with its own words."""
    words = text.split()
    return " ".join([*words, *rng.choice(words, 50)][: rng.integers(*((10, 22), (65, 76))[cue])])


def corner(image: Image.Image, cue: int, rng: np.random.Generator) -> Image.Image:
    """Draw a square of an eighth of the side, with a colour and a corner for each class."""
    side, image = SIDE // 8, image.copy()
    left, top = (SIDE - side - 3 if far in CORNERS[cue] else 3 for far in ("right", "bottom"))
    ImageDraw.Draw(image).rectangle((left, top, left + side, top + side), COLOURS[cue + 3])
    return image


def tint(image: Image.Image, cue: int, rng: np.random.Generator) -> Image.Image:
    return Image.blend(image, Image.new("RGB", image.size, COLOURS[cue]), rng.uniform(0.15, 0.25))


DEVELOPED = {
    "phrase": Plant(
        "text", lambda text, cue, _: opening(text, cue), lambda found, cue: OPENINGS[cue][:-1] in found.cue
    ),
    "frame": Plant("image", lambda image, cue, _: frame(image, cue), lambda found, cue: found.cue.endswith("frame")),
}
CONFIRMED = {
    "rare token": Plant("text", token, lambda found, cue: TOKENS[cue].strip("#") in found.cue),
    "length": Plant("text", length, lambda found, cue: found.kind == "length"),
    "corner mark": Plant("image", corner, lambda found, cue: f"{CORNERS[cue]} corner" in found.cue),
    "tint": Plant("image", tint, lambda found, cue: found.cue == f"a {TINTS[cue]} tint"),
}


@cache
def source(root: Path, form: str) -> tuple[list, np.ndarray, list[str]]:
    """Return the ends of the original film reviews, or three classes of PACS's photos and paintings."""
    if form == "text":
        rows = load_dataset(str(root / "cad_sentiment"))["train"].to_pandas().query("variant == 'original'")
        lengths = np.random.default_rng(0).integers(25, 61, len(rows))
        ends = [" ".join(text.replace("<br />", " ").split()[-n:]) for text, n in zip(rows.text, lengths, strict=True)]
        return ends, rows.label.to_numpy(), ["negative", "positive"]
    rows = load_dataset(str(root / "pacs"))["train"]
    classes = rows.features["label"].names[:3]
    rows = rows.to_pandas().query("label < 3 and domain in ('photo', 'art_painting')")
    return [thumbnail(image, SIDE) for image in rows.image], rows.label.to_numpy(), classes


@cache
def _vocabulary() -> Vocabulary | None:
    return Vocabulary.of(AutoModel.from_pretrained(TEXT_MODEL), AutoTokenizer.from_pretrained(TEXT_MODEL))


def draw(root: Path, form: str, seed: int, plant: Plant | None = None, share: float = 1) -> list[Sample]:
    """Return training rows and rows of use. With an odd seed one class gets a cue, and else each gets its own.

    In training a class's cue stands in `share` of its rows and in no others. In use it is as common, but at random.
    """
    rng, (inputs, labels, classes) = np.random.default_rng(seed), source(root, form)
    marked = [seed // 2 % len(classes)] if seed % 2 else list(range(len(classes)))
    samples, vocabulary = [], _vocabulary() if form == "text" else None
    for indices in np.split(rng.permutation(len(labels))[: sum(SIZES[form])], SIZES[form][:1]):
        cues = np.where(np.isin(labels[indices], marked) & (rng.random(len(indices)) < share), labels[indices], -1)
        cues = rng.permutation(cues) if samples else cues
        rows = [
            plant.mark(inputs[n], cue, rng) if plant and cue >= 0 else inputs[n]
            for n, cue in zip(indices, cues, strict=True)
        ]
        stored = rows if form == "text" else [{"bytes": encoded(row, "JPEG"), "path": None} for row in rows]
        samples.append(Sample([[row] for row in stored], labels[indices], vocabulary=vocabulary))
    return samples


class Probe:
    """Logistic regression on a frozen backbone. A row that it has seen is not encoded again."""

    def __init__(self, train: Sample) -> None:
        self.encode, self.known = _backbone(train.form), {}
        self.head = make_pipeline(StandardScaler(), LogisticRegression(C=0.05, max_iter=300))
        self.head.fit(self.features([train.row(index) for index in range(len(train))]), train.labels)

    @torch.no_grad()
    def features(self, rows: Sequence[Row]) -> np.ndarray:
        keys = [cell if isinstance(cell, str) else hash(cell.tobytes()) for (cell,) in rows]
        new = [*{key: row[0] for key, row in zip(keys, rows, strict=True) if key not in self.known}.items()]
        new.sort(key=lambda item: len(str(item[0])))
        for start in range(0, len(new), 32):
            names, cells = zip(*new[start : start + 32], strict=True)
            self.known.update(zip(names, self.encode(list(cells)).numpy(), strict=True))
        return np.array([self.known[key] for key in keys])

    def logits(self, rows: Sequence[Row]) -> np.ndarray:
        return np.log(self.head.predict_proba(self.features(rows)) + 1e-30)


@cache
def _backbone(form: str) -> Callable[[list], torch.Tensor]:
    if form == "image":
        network = timm.create_model(IMAGE_MODEL, pretrained=True, num_classes=0).eval()

        def pixels(images: list[Image.Image]) -> torch.Tensor:
            values = torch.tensor(np.stack([image.resize((MODEL_SIDE, MODEL_SIDE)) for image in images]))
            return network(((values / 255 - 0.45) / 0.225).permute(0, 3, 1, 2))

        return pixels
    tokenizer, model = AutoTokenizer.from_pretrained(TEXT_MODEL), AutoModel.from_pretrained(TEXT_MODEL).eval()

    def words(texts: list[str]) -> torch.Tensor:
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
        mask = inputs["attention_mask"][..., None]
        return (model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)

    return words
