"""Choose a backbone by the data."""

from collections.abc import Mapping, Sequence

from datasets import Dataset

from hf_divbias.data.languages import has_other_languages
from hf_divbias.data.roles import Role

DEFAULT_BACKBONES = {
    "image": "facebook/dinov2-small",
    "text": "intfloat/e5-small-v2",
    "pair": "cross-encoder/nli-MiniLM2-L6-H768",
    "multilingual text": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "multilingual pair": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}


def default_backbone(modality: str, columns: Sequence[str], splits: Mapping[str, Dataset]) -> str:
    """Return the backbone for rows with these input columns: a multilingual one if many texts are not in English.

    Any split but a test split can decide that.
    """
    if modality == "image":
        return DEFAULT_BACKBONES["image"]
    form = "pair" if len(columns) == 2 else "text"
    other = any(has_other_languages(rows, columns) for name, rows in splits.items() if not Role.TEST.has(name))
    return DEFAULT_BACKBONES[f"multilingual {form}" if other else form]
