"""Find a data set's columns by their role, and read a column as categories."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import ClassLabel, Dataset, Features, Image

from hf_divbias.data.spelling import column_key
from hf_divbias.errors import UserError, suggestion

_ENVIRONMENT_NAMES = ("environment", "env", "domain")
USUAL_NAMES = {
    "label": (
        *("label", "labels", "class", "category", "sentiment", "intent", "topic", "target"),
        *("gold_label", "choice"),
    ),
    "environment": _ENVIRONMENT_NAMES,
    "group": ("group", *_ENVIRONMENT_NAMES),
    "image": ("image", "img", "image_path", "path", "file", "file_name", "filename", "file_path", "filepath", "photo"),
    "text": (
        *("text", "sentence", "review", "review_text", "content", "comment", "comment_text", "body", "message"),
        *("description", "ticket_text", "tweet", "document"),
    ),
}
USUAL_PAIRS = (
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("claim", "evidence"),
    *((f"{word}{a}", f"{word}{b}") for word in ("text", "sentence") for a, b in (("_1", "_2"), ("_a", "_b"))),
    ("text1", "text2"),
)
NO_COLUMN = "none"  # What a flag for a column takes, to say that there is no such column.


def find_column(role: str, columns: Sequence[str], given: str | None = None) -> str | None:
    """Return the given column if it exists, or else the one with a usual name for this role, in any letter case."""
    if given is None:
        return next(filter(None, (named(name, columns) for name in USUAL_NAMES.get(role, ()))), None)
    found = named(given, columns)
    if found is None and role == "environment" and asks_to_infer(given):
        return find_column(role, columns)
    if found is None:
        raise UserError(
            f"{role}_column is {given!r}, but the columns are: {', '.join(columns)}.{suggestion(given, columns)}"
        )
    return found


def asks_to_infer(environment_column: str | None) -> bool:
    """Say whether the column is given as `auto`, which infers environments unless a column has that name."""
    return (environment_column or "").lower() == "auto"


def require_column(role: str, columns: Sequence[str], given: str | None = None) -> str:
    """Like `find_column`, for a column that must be there."""
    found = find_column(role, columns, given)
    if found is None:
        other = ", or have environments inferred with --environment_column auto" * (role == "environment")
        raise UserError(f"No {role} column was found among: {', '.join(columns)}. Name it with --{role}_column{other}.")
    return found


def find_inputs(
    features: Features,
    modality: str | None = None,
    text: str | None = None,
    text_pair: str | None = None,
    image: str | None = None,
) -> tuple[str, tuple[str, ...]]:
    """Return the modality (`text` or `image`), and the one or two columns that the model is to read."""
    columns = list(features)
    images = [name for name in columns if isinstance(features[name], Image)]
    if image and (text or text_pair):
        raise UserError("A model reads text or images, not both. Give --image_column or --text_column.")
    if image or (not text and modality != "text" and images):
        name = images[0] if len(images) == 1 and not image else require_column("image", columns, image)
        if name not in images:
            raise UserError(f"The column {name!r} holds no images. Cast it with cast_column({name!r}, Image()).")
        return "image", (name,)
    names = find_texts(columns, text, text_pair)
    for name in names:
        if "string" not in getattr(features[name], "dtype", ""):
            raise UserError(f"The column {name!r} holds {features[name]}, not text. Name another with --text_column.")
    return "text", names


def find_texts(columns: Sequence[str], text: str | None, text_pair: str | None) -> tuple[str, ...]:
    """Return the one or two text columns."""
    pairs = ([named(name, columns) for name in pair] for pair in USUAL_PAIRS)
    found = None if text or text_pair else next(filter(all, pairs), None)
    if not found and not find_column("text", columns, text):
        raise UserError(
            f"No text column was found among: {', '.join(columns)}. Name it with --text_column and, where the label "
            "is about two texts, the second with --text_pair_column. A column of images is named with --image_column."
        )
    second = None if text_pair == NO_COLUMN else find_column("text_pair", columns, text_pair)
    return tuple(name for name in found or [find_column("text", columns, text), second] if name)


def named(name: str, columns: Sequence[str]) -> str | None:
    """Return the column of this name, ignoring letter case, spaces, hyphens and underscores."""
    return name if name in columns else next((c for c in columns if column_key(c) == column_key(name)), None)


def column_names(dataset: Any) -> list[str]:
    """Return the columns of a `datasets.Dataset`, or the keys of any other data set's first row."""
    return list(dataset.column_names if isinstance(dataset, Dataset) else dataset[0])


def arrow_column(dataset: Any, name: str) -> pa.ChunkedArray:
    """Return a column as it is stored: undecoded, untransformed, and still on disk if it lies there."""
    if isinstance(dataset, Dataset):
        return dataset.with_format("arrow")[name]
    values = (dataset[index][name] for index in range(len(dataset)))
    return pa.chunked_array([[value.tolist() if hasattr(value, "tolist") else value for value in values]])


@dataclass(frozen=True)
class Categories:
    """A column of words or numbers.

    Attributes:
        codes: For each row, its index in `names`, or -1 where it has no value.
    """

    codes: np.ndarray
    names: tuple[str, ...]

    def crossed(self, other: "Categories | None") -> "Categories":
        """Return the combinations with `other` that occur. Rows that `other` has no value for keep their own name."""
        if other is None:
            return self
        width = len(other.names) + 1
        cells, codes = np.unique(self.codes * width + other.codes + 1, return_inverse=True)
        suffixes = ("", *(f" / {name}" for name in other.names))
        return Categories(codes, tuple(self.names[cell // width] + suffixes[cell % width] for cell in cells))

    def complete(self, column: str, where: str) -> "Categories":
        """Return itself, or stop if any row has no value."""
        missing = np.flatnonzero(self.codes < 0)
        if len(missing):
            raise UserError(
                f"The column {column!r} has no value in {len(missing):,} rows of {where}, first in row {missing[0]} "
                "(counted from 0). Fill them in, or remove those rows."
            )
        return self


def read_categories(dataset: Any, column: str) -> Categories:
    """Read a column's values in sorted order, under their class names if it has such. `1.0` is named as `1` is."""
    values = arrow_column(dataset, column)
    if pa.types.is_nested(values.type):
        raise UserError(f"The column {column!r} holds {values.type}, but must hold one word or number in each row.")
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    encoded = values.combine_chunks().dictionary_encode(null_encoding="encode")
    feature = dataset.features[column] if isinstance(dataset, Dataset) else None
    distinct = encoded.dictionary.to_pylist()
    spelled = [_spell(value, feature) for value in distinct]
    known = sorted((value, name) for value, name in zip(distinct, spelled, strict=True) if name)
    indices = {name: index for index, name in enumerate(dict.fromkeys(name for _, name in known))}
    lookup = np.array([indices.get(name, -1) for name in spelled], dtype=np.int64)
    return Categories(lookup[encoded.indices.to_numpy()], tuple(indices))


def _spell(value: Any, feature: Any) -> str:
    if value is None or value != value:
        return ""
    if isinstance(feature, ClassLabel) and value >= 0:
        return feature.int2str(value)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
