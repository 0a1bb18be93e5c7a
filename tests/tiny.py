"""Tiny models and data sets, made on the spot."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from datasets import ClassLabel, Dataset, DatasetDict
from PIL import Image
from safetensors.torch import load_file

ROOT = Path(__file__).parents[1]
CLASSES = ["bad", "good"]
FILLERS = ["the", "film", "plot", "was", "very", "and", "secretword"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "awful", "great", "north", "south", *FILLERS]

_TEXT = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT |= {"max_position_embeddings": 64, "pad_token_id": 0, "initializer_range": 0.3}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_CONFIGS = {
    "bert": ("bert", {**_TEXT, "intermediate_size": 32, **_NO_DROPOUT}),
    "dropout-bert": ("bert", {**_TEXT, "intermediate_size": 32}),
    "sentence": ("bert", {**_TEXT, "intermediate_size": 32}),
    "distilbert": ("distilbert", {**_TEXT, "hidden_dim": 32}),
    "roberta": ("roberta", {**_TEXT, "intermediate_size": 32}),
    "gpt2": ("gpt2", {**_TEXT, "bos_token_id": 2, "eos_token_id": 3}),
    "vit": ("vit", {**_TEXT, "intermediate_size": 32, "image_size": 32, "patch_size": 16}),
    "dinov2": ("dinov2", {**_TEXT, "num_hidden_layers": 2, "image_size": 32, "patch_size": 16}),
}


def save_model(kind, folder):
    torch.manual_seed(0)
    if kind == "timm":
        import timm

        model = timm.create_model("test_resnet")
        model.pretrained_cfg = {**model.pretrained_cfg, "input_size": (3, 32, 32), "test_input_size": (3, 32, 32)}
        timm.models.save_for_hf(model, folder, safe_serialization=True)
        return
    model_type, settings = _CONFIGS[kind]
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **settings)).save_pretrained(
        folder
    )
    if kind in ("vit", "dinov2"):
        transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
        return
    inputs = ["input_ids", *["token_type_ids"] * (model_type == "bert"), "attention_mask"]
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary, model_input_names=inputs).save_pretrained(folder)
    if kind == "sentence":
        (folder / "modules.json").write_text("[]")


def text_rows(count, seed=0, shifted=False):
    """Reviews with one telling word, and an opening word that gives the label away unless they are shifted."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(count) % 2
    cues = rng.integers(2, size=count) if shifted else labels
    sentences = [
        " ".join([("north", "south")[cue], *rng.choice(FILLERS, rng.integers(2, 9)), ("awful", "great")[label]])
        for cue, label in zip(cues, labels, strict=True)
    ]
    sites = ["large" if index % 3 else "small" for index in range(count)]
    rows = Dataset.from_dict({"text": sentences, "label": labels, "environment": sites})
    return rows.cast_column("label", ClassLabel(names=CLASSES))


def text_splits():
    shifted = {name: text_rows(21, seed, True) for seed, name in enumerate(["target", "selection", "test"], 2)}
    return DatasetDict(train=text_rows(60), validation=text_rows(21, 1), **shifted)


def image_rows(count, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 2
    pictures = [
        Image.fromarray(rng.integers(128, size=(12, 12, 3), dtype=np.uint8) + np.uint8(100 * n)) for n in labels
    ]
    rows = Dataset.from_dict({"image": pictures, "label": labels, "environment": np.arange(count) // 2 % 2})
    return rows.cast_column("label", ClassLabel(names=CLASSES))


def image_splits():
    return DatasetDict(train=image_rows(24), selection=image_rows(8, 1), test=image_rows(9, 2))


def flags(**settings):
    words = []
    for name, value in {"disable_tqdm": True, **settings}.items():
        words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


def results(run):
    return json.loads((run / "results.json").read_text())


def weights(folder):
    return load_file(folder / "model.safetensors")


def curve(history, name="loss"):
    return [entry[name] for entry in history if "loss" in entry]
