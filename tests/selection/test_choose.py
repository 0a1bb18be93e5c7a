"""Selection over many heads with few labels."""

import numpy as np
import pytest
import torch

from hf_divbias import MultiHeadModel
from hf_divbias.heads.average import weighted_sum
from hf_divbias.heads.kind import Candidate, LabelledRows
from hf_divbias.heads.pool import Pool
from hf_divbias.heads.trained import Plain
from hf_divbias.models.bank import HeadBank, apply_head
from hf_divbias.selection import choose as choosing
from hf_divbias.selection.adapting import Background
from hf_divbias.selection.choose import Selecting
from hf_divbias.selection.posterior import weigh_heads

WIDTH = 60


def reader(*features):
    weight = torch.zeros(2, WIDTH)
    weight[1, list(features)] = 1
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
    return features, labels


def choose(model, seed, signal, how, split="selection"):
    train = LabelledRows(*rows(99, 99, signal), 2)
    return choosing.choose(model, split, LabelledRows(*rows(32, seed, signal), 2), Background(lambda: train), how)


@pytest.mark.parametrize("hidden", [(), (3,), (3, 4)])
def test_a_weighted_sum_of_heads_is_one_head(hidden):
    torch.manual_seed(0)
    bank, features = HeadBank(3, [5, *hidden, 2], 0.1), torch.randn(7, 5)
    bank.reset_parameters()
    joined = weighted_sum([bank.head(n) for n in range(3)], [0.5, 2.0, 3.0])
    wanted = torch.einsum("h,hrc->rc", torch.tensor([0.5, 2.0, 3.0]), bank(features)[-1])
    torch.testing.assert_close(apply_head(joined, features, 0.1), wanted)


def test_the_weights_heed_neither_a_heads_scale_nor_its_copies_and_held_out_rows_heed_no_own_label():
    torch.manual_seed(0)
    logits, labels = torch.randn(12, 2, 3), np.arange(12) % 3

    def weigh(blocks, labels, copies=1):
        prior = (heads := pool(reader(0), [reader(1)] * copies)).prior(heads.ids)
        return weigh_heads(lambda: blocks, labels, prior, torch.zeros(len(prior)), [1] * len(prior), 8)

    first, crowd = weigh(logits.split(5), labels), weigh([50 * logits[:, [0, 1, 1, 1]]], labels, 3)
    assert crowd.weights[0].item() == pytest.approx(first.weights[0].item(), abs=1e-5)
    changed = weigh([logits], np.concatenate([[1], labels[1:]]))
    torch.testing.assert_close(changed.held_out[0], first.held_out[0], atol=1e-4, rtol=0)
    assert not torch.allclose(changed.held_out[1], first.held_out[1], atol=1e-3)


def test_of_two_mediocre_heads_the_one_that_was_perfect_in_training_is_refuted():
    features, labels = rows(32, 0, 0.4)
    logits = torch.nn.functional.pad(torch.tensor(features[:, [0, 0], None]), (1, 0))
    found = weigh_heads(lambda: [logits], labels, torch.ones(2), torch.tensor([10, 0.5]).log(), [1, 1], 1)
    assert found.weights[1] > 0.85


def test_two_good_heads_are_found_among_noise_and_averaged():
    model = pool(reader(59), [reader(n) for n in range(59)])
    choice = choose(model, 1, 1.2, Selecting("posterior", False, True))
    assert (choice.head, choice.chance_better > 0.95) == ("average", True)
    assert set(list(model.provenance["average"].details["of"])[:2]) <= {"refit-0", "refit-1"}


def test_lucky_noise_seldom_displaces_a_fair_control():
    model = pool(reader(0), [reader(n) for n in range(2, WIDTH)])
    kept = {
        rule: sum(choose(model, seed, 0.6, Selecting(rule, False, False)).best == "control" for seed in range(40))
        for rule in ("posterior", "accuracy")
    }
    assert kept["posterior"] >= max(30, kept["accuracy"] + 5)


@pytest.mark.parametrize("rule", ["posterior", "accuracy"])
def test_a_head_that_learns_its_rows_by_heart_gains_nothing(rule):
    model = pool(reader(0), [])
    choices = [choose(model, seed, 0, Selecting(rule, True, True)) for seed in range(20)]
    features, labels = rows(32, 19, 0)
    assert (apply_head(model.head("dfr"), torch.tensor(features), 0).argmax(1).numpy() == labels).mean() > 0.95
    assert np.mean([choice.right for choice in choices]) < 20


def test_heads_fitted_on_one_split_do_not_compete_on_another_and_are_replaced_on_their_own():
    model = pool(reader(59), [])
    assert choose(model, 0, 3, Selecting("accuracy", True, False), "selection_a").head.endswith("_a")
    assert choose(model, 0, 3, Selecting("accuracy", False, False), "selection_b").head == "control"
    choose(model, 0, 3, Selecting("accuracy", False, False), "selection_a")
    assert model.ids == ["control"]


@pytest.mark.parametrize(
    ("apart", "wrong", "head"), [(False, 1, "control"), (True, 1, "target-1"), (True, 0, "control")]
)
def test_a_tie_goes_to_the_control_unless_the_target_rows_doubt_it(apart, wrong, head):
    model, (features, labels) = pool(reader(0), []), rows(32, 0, 9)
    features[:wrong] *= -1
    model.add("target", {"target-1": Candidate(reader(1), {"apart": apart})})
    train, how = LabelledRows(*rows(99, 1, 9), 2), Selecting("posterior", False, False)
    assert (
        choosing.choose(model, "selection", LabelledRows(features, labels, 2), Background(lambda: train), how).head
        == head
    )
