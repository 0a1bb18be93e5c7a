"""Small stand-ins for the inference sources and for a pretrained encoder, written into a folder."""

import numpy as np
from datasets import ClassLabel, Dataset, DatasetDict
from transformers import BertConfig, BertModel, BertTokenizer, set_seed

NAMES = ["entailment", "neutral", "contradiction"]
HINTS = ["outdoors", "perhaps", "nobody"]


def pairs(size, tag, seed=0):
    """Rows with unique premises. Most hypotheses hold a word that tends to go with their label."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=size)
    hints = np.where(rng.random(size) < 0.75, labels, rng.integers(3, size=size))
    words = [
        HINTS[hint] if present else "something" for hint, present in zip(hints, rng.random(size) < 0.6, strict=True)
    ]
    return {
        "premise": [f"a dog runs {tag}{row}" for row in range(size)],
        "hypothesis": [f"a dog {word}" for word in words],
        "label": labels.tolist(),
    }


def save(folder, names=NAMES, **splits):
    tables = {name: Dataset.from_dict(columns) for name, columns in splits.items()}
    DatasetDict(tables).cast_column("label", ClassLabel(names=names)).save_to_disk(folder)


def save_snli(root, train=600, validation=240, test=150):
    splits = {"train": pairs(train, "t"), "validation": pairs(validation, "v", 1), "test": pairs(test, "x", 2)}
    save(root / "snli", **splits)
    return splits


def save_encoder(folder, seed=0):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dog", "runs", "something", *HINTS]
    BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)
    set_seed(seed)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=len(words), initializer_range=0.2, **sizes)).save_pretrained(folder)
    return str(folder)
