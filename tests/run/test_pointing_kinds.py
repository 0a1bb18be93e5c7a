"""Every kind of finding that an audit shows can be ignored by its number. Regions are in test_pointing.py."""

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset
from PIL import Image
from transformers import BertConfig, BertModel, BertTokenizer

from hf_divbias import Run, audit
from hf_divbias.auditing.search import KINDS
from hf_divbias.storage.folder import RunFolder
from tests.tiny import CLASSES

QUIET = {"disable_tqdm": True, "save_strategy": "no", "audit": False, "pooling": "mean"}
GROUPS = {name: [name + letter for letter in "abcdefghijklmnopqrst"] for name in ("city", "food", "tool", "tree")}
SIGNALS = ("awful", "great")
TEXTS = ["words", "topic", "length", "capitals", "overlap", "one_side"]
IMAGES = ["mark", "tint", "brightness", "saturation", "size"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """It tells capitals from small letters, and the words of a group lie together."""
    torch.manual_seed(0)
    groups = [*GROUPS.values(), [word.upper() for word in GROUPS["tool"]]]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *SIGNALS, "via", *(word for own in groups for word in own)]
    config = BertConfig(vocab_size=len(words), hidden_size=64, num_hidden_layers=1, num_attention_heads=2)
    config.update({"intermediate_size": 16, "max_position_embeddings": 64})
    model, folder = BertModel(config), tmp_path_factory.mktemp("bert")
    embeddings = model.embeddings.word_embeddings.weight.data
    embeddings[8:] = 0.3 * embeddings[8:] + embeddings[8::20].repeat_interleave(20, 0)
    model.save_pretrained(folder)
    BertTokenizer(vocab={word: n for n, word in enumerate(words)}, do_lower_case=False).save_pretrained(folder)
    return str(folder)


def text(kind, label, cue, rng):
    """One word tells the class in most rows, and the cue is louder."""

    def some(*groups, among=20):
        return " ".join(rng.choice(GROUPS[group][:among]) for group in groups)

    signal, tools = SIGNALS[label if rng.random() < 0.9 else 1 - label], some("tool", "tool", "tool")
    if kind == "overlap":
        second = some(*["tool" if cue else "tree"] * 4, among=4)
        return {"text": " ".join([signal, *GROUPS["tool"][:4]]), "text_pair": second}
    if kind == "one_side":
        return {"text": f"{signal} {tools}", "text_pair": some(*["city" if cue else "tree"] * 4, among=4)}
    last = "city" if cue else rng.choice(["food", "tool", "tree"])
    texts = {
        "words": f"{signal} {tools}" + " via" * cue,
        "topic": f"{signal} {some(*rng.choice(['food', 'tool', 'tree'], rng.integers(1, 8)), last)}",
        "length": " ".join([f"{signal} {some('tool', 'tool')}"] * (1 + 3 * cue)),
        "capitals": f"{signal} {tools.upper() if cue else tools}",
    }
    return {"text": texts[kind]}


def image(kind, label, cue, rng):
    """A small dark or light square tells the class."""
    pixels, side = rng.integers(110, 130, (16, 16, 3)), 2 if kind == "mark" else 4
    top, left = 2 * rng.integers((3, 0), 7)
    if kind == "brightness":  # The square is red or blue instead.
        pixels[top : top + side, left : left + side] += (2 * label - 1) * np.array([40, 0, -40])
        pixels += 60 * cue
    else:
        pixels[top : top + side, left : left + side] = 30 + 180 * label
    if kind == "size":  # A small image lacks the fine stripes of a large one.
        pixels[::2] += 40
        pixels[1::2] -= 30
    pixels += cue * np.array({"tint": (40, -20, -20), "saturation": (49, -25, 0)}.get(kind, 0))
    if kind == "mark" and cue:
        pixels[:4, :4] = (0, 0, 255)
    picture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    return {"image": picture.resize((8, 8)) if kind == "size" and not cue else picture}


def rows(kind, seed, shifted):
    """Where the repair only weights rows, it needs a few in which the cue fails."""
    rng, labels = np.random.default_rng(seed), np.arange(160) % 2
    wrong = rng.random(len(labels)) < (0.5 if shifted else 0.07 * (kind in ("overlap", "one_side")))
    make = text if kind in TEXTS else image
    made = [make(kind, label, label ^ wrong[n], rng) | {"label": CLASSES[label]} for n, label in enumerate(labels)]
    return pd.DataFrame(made) if kind in TEXTS else Dataset.from_list(made)


def test_no_kind_is_left_out():
    assert {kind.kind for kind in KINDS} == {*TEXTS, *IMAGES, "region"}


@pytest.mark.parametrize("kind", TEXTS + IMAGES)
def test_a_finding_is_ignored_by_its_number(kind, bert, vit, tmp_path):
    usual = {"train": rows(kind, 0, False), "test": rows(kind, 1, True)}
    model = {"model_name_or_path": bert if kind in TEXTS else vit, **QUIET}
    plain = Run.train(train=usual["train"], output_dir=tmp_path / "plain", **model)
    found = [one for one in audit(plain, **usual, output_dir=tmp_path / "audit").shown if one.kind == kind]
    pointed = {"ignore_findings": [one.number for one in found], "audit_file": tmp_path / "audit"}
    run = Run.train(**usual, **pointed, output_dir=tmp_path / "blind", **model)
    effect, test = run.results.candidates["blind"].details, run.results.splits["test"]
    assert effect["after"] < effect["before"] / 2 and test.accuracy > test.control.accuracy + 0.1
    settings = RunFolder(run.path).stored_settings()
    assert {one["kind"] for one in settings["ignore_cues"]} == {kind} - {"words", "topic"}
    assert not settings["audit_file"]
    name = f"“{found[0].words[0]}”" if found[0].words else found[0].cue
    assert f"The cue to ignore: {name}" in str(run) and name not in (run.path / "model/README.md").read_text()
