"""Small grey pictures as a data set."""

import io
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from datasets import ClassLabel, Dataset, Features, Image
from PIL.Image import fromarray


def picture_rows(pictures: Iterable[np.ndarray], labels: Mapping[str, tuple[np.ndarray, Sequence[str]]]) -> Dataset:
    """Store (height, width) bytes as PNG. `labels` gives each further column's class indices and class names."""
    columns = {"image": [{"bytes": _png(picture), "path": None} for picture in pictures]}
    features = {name: ClassLabel(names=list(names)) for name, (_, names) in labels.items()}
    columns |= {name: values.tolist() for name, (values, _) in labels.items()}
    return Dataset.from_dict(columns, features=Features(image=Image(), **features))


def independent_bits(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return random zeros and ones, in equal numbers within each label so that they tell nothing of it."""
    bits = np.zeros_like(labels)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        bits[rows] = rng.permutation(np.arange(len(rows)) + rng.integers(2)) % 2
    return bits


def _png(picture: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    fromarray(picture).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
