"""Put the names of classes where a backbone puts the rows: by itself for text, and by its text tower for images."""

import re
from collections.abc import Mapping

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from hf_divbias.errors import UserError
from hf_divbias.models.checkpoints import TWO_TOWERS, config_of, loading

_TEMPLATES = {
    "text": ("{}", "This is about {}.", "I have a question about {}", "topic: {}", "This text is {}."),
    "image": ("this is a photo of {}.",),
}
_BATCH = 64


def class_texts(classes: Mapping[str, str], modality: str) -> list[str]:
    """Return a text for each class in each template in turn, given the descriptions by name.

    `lostCard` and `LOST_CARD` read "lost card".
    """
    texts = []
    for name, description in classes.items():
        words = " ".join(re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", name).lower().split())
        texts.append(": ".join(filter(None, [words if has_meaning(name) or not description else "", description])))
    return [template.format(text) for template in _TEMPLATES[modality] for text in texts]


def has_meaning(name: str) -> bool:
    """Say whether a name may tell a backbone anything, as `3`, `B` and `LABEL_0` do not."""
    return not re.fullmatch(r"(label|class)?[\W_]*[a-z]?[\W\d_]*", name.lower())


def require_text_tower(name: str) -> None:
    """Refuse a backbone for images that cannot read the names."""
    if config_of(name).model_type not in TWO_TOWERS:
        raise UserError(
            f"The model {name} cannot match images with the names of classes. Leave out --model_name_or_path, or name "
            "a SigLIP or CLIP model that has both of its towers."
        )


@torch.no_grad()
def text_tower_features(name: str, texts: list[str]) -> np.ndarray:
    """Return vectors, (texts, features), whose products with the image tower's pooled output rank the texts."""
    with loading(name):
        model = AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False).eval()
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # SigLIP pools the last position, and was trained on lower-case texts that are padded to its full length.
    length, parts = model.config.text_config.max_position_embeddings, []
    for start in range(0, len(texts), _BATCH):
        batch = [text.lower() for text in texts[start : start + _BATCH]]
        tokens = tokenizer(batch, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        parts.append(model.get_text_features(input_ids=tokens["input_ids"]).pooler_output)
    vectors = torch.nn.functional.normalize(torch.cat(parts))
    return (vectors @ model.visual_projection.weight if hasattr(model, "visual_projection") else vectors).numpy()
