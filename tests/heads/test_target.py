"""Made-up features: a weak true signal and strong shortcuts, each spread over all dimensions."""

from itertools import islice

import numpy as np
import pytest
import torch

from hf_divbias.heads.linear import Moments
from hf_divbias.heads.split import splits
from hf_divbias.heads.target import blind_discriminant, target_heads
from hf_divbias.models.bank import apply_head


def world(classes, strengths, seed):
    """Return a function that draws rows. The first of the signals is the true one."""
    rng = np.random.default_rng(seed)
    directions = np.linalg.qr(rng.normal(size=(40, 40)))[0]
    signals = [size * directions[n * classes : (n + 1) * classes] for n, size in enumerate(strengths)]

    def draw(count, tied):
        labels = np.arange(count) % classes
        cues = [labels if tied or not n else rng.integers(classes, size=count) for n in range(len(signals))]
        rows = sum(signal[cue] for signal, cue in zip(signals, cues, strict=True)) + rng.normal(size=(count, 40))
        return (rows + 3).astype(np.float32), labels

    return draw, signals


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("classes", "strengths"), [(2, (3, 6)), (5, (4, 7)), (4, (4, 4)), (2, (3, 9, 6)), (3, (4, 8, 6))]
)
def test_one_head_reads_the_true_signal(classes, strengths, seed):
    draw, _ = world(classes, strengths, seed)
    train, (target, _), (test, labels) = Moments.of(*draw(600, True), classes), draw(600, False), draw(1000, False)

    def control(rows):
        return torch.cdist(train.scaled(rows), train.means).argmin(1)

    heads = target_heads(train, target, control(target)).values()
    best = max((apply_head(one.head, torch.tensor(test), 0).argmax(1).numpy() == labels).mean() for one in heads)
    assert (control(test).numpy() == labels).mean() < 0.7 < 0.93 < best


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("tied", [True, False])
def test_the_signal_is_said_to_come_apart_only_where_it_does(tied, seed):
    draw, _ = world(2, (3, 6), seed)
    train, (target, labels) = Moments.of(*draw(600, True), 2), draw(2000, tied)
    assert target_heads(train, target, torch.tensor(labels))["target-2"].details["apart"] is not tied


def test_the_split_finds_the_planted_means():
    draw, signals = world(3, (4, 6), 0)
    wanted = [torch.tensor(signal - signal.mean(0)).float() for signal in signals]
    rows = torch.tensor(draw(3000, False)[0])
    _, found = islice(splits(sum(wanted), torch.full((3,), 1 / 3), rows - rows.mean(0), torch.arange(3000) % 2), 2)
    for part, planted in zip(sorted(found.means, key=torch.norm), wanted, strict=True):
        torch.testing.assert_close(part - part.mean(0), planted, atol=0.15, rtol=0)


def test_a_blind_discriminant_by_hand():
    means, others = torch.tensor([[2.0, 1], [-2, -1]]), torch.tensor([[0.0, 3], [0, -3]])
    weight, bias = blind_discriminant(means, others, torch.tensor([1.0, 7]), torch.ones(2))
    assert (weight.tolist(), bias.tolist()) == ([[2, 0], [-2, 0]], [-4, 0])


@pytest.mark.parametrize("rows", [1, 5])
def test_constant_features_a_missing_class_and_few_rows_give_finite_heads(rows):
    train = Moments.of(np.ones((6, 3), np.float32), np.arange(6) % 2, 3)
    heads = target_heads(train, np.ones((rows, 3), np.float32), torch.zeros(rows, dtype=torch.long))
    assert all(part.isfinite().all() for one in heads.values() for part in one.head[0])
