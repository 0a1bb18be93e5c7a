import numpy as np
import pytest
import torch

from hf_divbias.builders.overlap_features import best_matches, is_constituent, overlap_features, word_features
from hf_divbias.builders.rows import strings, take
from tests.builders.nli_sources import save_encoder

PARSE = "( ( The dog ) ( ( saw ( a cat ) ) . ) )"


@pytest.mark.parametrize(
    ("hypothesis", "expected"),
    [
        ("The cat saw the dog !", (True, 1, False)),
        ("saw THE cat", (True, 3 / 4, True)),
        ("the cat.", (False, 1 / 4, False)),
        ("he do", (False, 0, True)),
    ],
)
def test_word_features(hypothesis, expected):
    assert word_features("The dog saw the cat .", hypothesis) == expected


@pytest.mark.parametrize(
    ("hypothesis", "expected"), [("Saw a cat.", True), ("the dog saw a cat!", True), ("dog saw", False), ("cat", False)]
)
def test_constituents(hypothesis, expected):
    assert is_constituent(PARSE, hypothesis) is expected


def test_padding_counts_on_neither_side():
    premise = torch.tensor([[[2.0, 0], [0, 1], [3, 4]]])
    hypothesis = torch.tensor([[[3.0, 4], [-4, 3], [1, 0], [-1, -1]]])
    masks = torch.tensor([[True, True, False]]), torch.tensor([[True, True, False, False]])
    assert best_matches(premise, masks[0], hypothesis, masks[1])[0].tolist() == pytest.approx([0.6, 0.7, 0.8])


def test_a_pairs_features_do_not_depend_on_its_batch(tmp_path):
    encoder, cpu = save_encoder(tmp_path), torch.device("cpu")
    rows = {
        "premise": strings(["a dog runs outdoors perhaps", "a dog", "nobody runs"]),
        "hypothesis": strings(["a dog", "a dog", "perhaps a dog runs outdoors"]),
        "premise_binary_parse": strings(
            ["( a ( dog ( runs ( outdoors perhaps ) ) ) )", "( a dog )", "( nobody runs )"]
        ),
    }
    together = overlap_features(rows, encoder, cpu)
    assert together[:, 3].tolist() == [0, 1, 0]
    assert together[1] == pytest.approx(np.ones(7), abs=1e-5)
    del rows["premise_binary_parse"]
    alone = overlap_features(take(rows, slice(1)), encoder, cpu)
    assert alone[0] == pytest.approx(np.delete(together[0], 3), abs=1e-5)
