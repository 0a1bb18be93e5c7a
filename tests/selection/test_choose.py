"""Choosing among a pool's heads with few labels."""

import numpy as np
import pytest
import torch

from hf_divbias import MultiHeadModel
from hf_divbias.heads.kind import Candidate, LabelledRows
from hf_divbias.heads.pool import Pool
from hf_divbias.heads.trained import Plain
from hf_divbias.models.bank import HeadBank
from hf_divbias.selection.choose import Selecting, Selector

WIDTH = 60


def reader(*features):
    weight = torch.zeros(2, WIDTH)
    weight[1, list(features)] = 2
    return [(weight, torch.zeros(2))]


def pool(control, others):
    model = MultiHeadModel.from_backbone(None, labels=["a", "b"], num_heads=0, pixel_shape=(1, 1, WIDTH))
    model.bank = HeadBank.of([control], 0.01, torch.device("cpu"))
    heads = Pool(model, {"control": Plain.provenance()})
    heads.add("refit", {f"refit-{n}": Candidate(head, {}) for n, head in enumerate(others)})
    return heads


def rows(count, seed, signal):
    """Features 0 and 1 each tell the label with this strength; the others are noise."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    features = rng.normal(size=(count, WIDTH)).astype(np.float32)
    features[:, :2] += signal * (2 * labels[:, None] - 1)
    return LabelledRows(features, labels, 2)


def choose(heads, seed, signal, rule="adapt", split="selection"):
    return Selector(heads, lambda: rows(99, 99, signal)).choose(split, rows(32, seed, signal), Selecting(rule))


def test_a_good_candidate_is_found_among_noise():
    heads = pool(reader(59), [reader(n) for n in range(59)])
    choice = choose(heads, 1, 1.5)
    assert (choice.head, choice.chance_better > 0.95) == ("adapted", True)
    assert next(iter(heads.provenance["adapted"].details["of"])) in {"refit-0", "refit-1"}


def test_heads_fitted_on_one_split_do_not_compete_on_another_and_are_replaced_on_their_own():
    heads = pool(reader(59), [])
    assert choose(heads, 0, 3, split="selection_a").head == "adapted_a"
    assert choose(heads, 0, 3, "accuracy", "selection_b").head == "control"
    choose(heads, 0, 3, "accuracy", "selection_a")
    assert heads.ids == ["control"]


@pytest.mark.parametrize("rule", ["adapt", "accuracy", "likelihood"])
def test_no_rule_goes_back_to_a_head_that_sees_a_named_cue(rule):
    heads = pool(reader(0, 1), [reader(0, 1)])
    heads.add("blind", {"blind": Candidate(reader(0), {})})
    head = choose(heads, 0, 1, rule).head
    assert head == "blind" or heads.provenance[head].details["base"] == "blind"
    assert "refit-0" not in heads.provenance[head].details.get("of", {})
