"""Groups of related words, and words in scripts without spaces."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import BertTokenizer, PreTrainedTokenizerFast

from hf_divbias.auditing.named import word_pattern
from hf_divbias.auditing.sample import Sample
from hf_divbias.auditing.search import find_shortcuts
from hf_divbias.auditing.vocabulary import Vocabulary

GROUPS = {name: [f"{name}{letter}" for letter in "abcdefghijklmnopqrst"] for name in ("city", "food", "tool", "tree")}
WORDS = [word for group in GROUPS.values() for word in group]


@pytest.fixture(scope="module")
def vocabulary():
    rng, special = np.random.default_rng(0), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vectors = np.repeat(rng.normal(size=(4, 64)), 20, axis=0) + 0.3 * rng.normal(size=(80, 64))
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(special + WORDS)})
    return Vocabulary(tokenizer, torch.nn.Embedding.from_pretrained(torch.tensor(np.vstack([vectors[:5], vectors]))))


def texts(seed, tied, vocabulary=None):
    """Half of the rows name one of twenty cities, so that each city is too rare to be found alone."""
    rng, labels = np.random.default_rng(seed), np.arange(120) % 2
    cues = labels if tied else rng.integers(2, size=120)
    rows = [[" ".join([*rng.choice(WORDS[20:], 2), rng.choice(WORDS[:20] if cue else WORDS[20:])])] for cue in cues]
    return Sample(rows, labels, vocabulary=vocabulary)


def model(rows):
    return np.array([[0, 3 * ("city" in text)] for (text,) in rows])


def test_a_topic_is_shown_where_none_of_its_words_is(vocabulary):
    (found,) = find_shortcuts(texts(0, True, vocabulary), ["no", "yes"], model, test=texts(1, False)).shortcuts
    assert (found.kind, found.status, found.class_name) == ("topic", "shown", "yes")
    assert len(found.words) > 12 and {*found.words} <= {*GROUPS["city"]}
    assert found.examples[0].texts[0][1] in found.words
    assert not find_shortcuts(texts(0, True), ["no", "yes"], model, test=texts(1, False)).shortcuts


@pytest.mark.parametrize("seed", range(3))
def test_no_topic_is_found_where_none_goes_with_a_class(vocabulary, seed):
    assert not find_shortcuts(texts(seed, False, vocabulary), ["no", "yes"], model).shortcuts


@pytest.mark.parametrize("with_tokenizer", [True, False])
def test_a_word_is_found_in_a_script_without_spaces(with_tokenizer):
    words, cue = ["映画", "音楽", "物語", "俳優", "時間", "とても", "ภาพ"], "アプリ"
    pieces = [("<unk>", 0.0), *((word, -1.0) for word in (*words, cue))]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.Unigram(pieces, 0)), unk_token="<unk>")
    rng, labels = np.random.default_rng(0), np.arange(80) % 2
    rows = [["".join(rng.permutation([*rng.choice(words, 5), *[cue] * label]))] for label in labels]
    train = Sample(rows, labels, vocabulary=Vocabulary(tokenizer, None) if with_tokenizer else None)
    found = find_shortcuts(train, ["no", "yes"], lambda given: np.array([[0, 3 * (cue in text)] for (text,) in given]))
    assert [one.cue for one in found.shortcuts if one.kind == "words"] == [cue]
    assert ({*train.words[0][1]} <= {*words, cue}) == with_tokenizer
    assert word_pattern([cue, "app"]).findall("映画アプリ音楽app映画 apple") == [cue, "app"]
