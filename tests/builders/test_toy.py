from collections import Counter

import numpy as np
import pytest

from hf_divbias.builders.base import Context
from hf_divbias.builders.toy import ToyOptions, build
from hf_divbias.errors import UserError


@pytest.fixture(scope="module")
def toy():
    return build(ToyOptions(), Context())


def rule_accuracy(rows):
    return np.mean([(row["premise"] == row["hypothesis"][0]) == row["label"] for row in rows.to_list()])


def test_sizes_are_the_studys(toy):
    assert toy.splits.num_rows == {"train": 20_000, "validation": 2_000, "validation_p00": 1_000, "test": 1_000}
    assert Counter(toy.splits["train"].to_dict()["environment"]) == {"p80": 10_000, "p90": 10_000}


@pytest.mark.parametrize(("environment", "tenths"), [("p80", 8), ("p90", 9)])
def test_bias_follows_the_noisy_label_in_exact_numbers(toy, environment, tenths):
    rows = toy.splits["train"].to_list()
    found = Counter((row["label"], row["hypothesis"][1]) for row in rows if row["environment"] == environment)
    for label, own in enumerate("cd"):
        assert found[label, own] == (found[label, "c"] + found[label, "d"]) * tenths // 10
    assert toy.facts["train"][f"p ({environment})"] == (found[0, "c"] + found[1, "d"]) / 10_000


def test_the_rule_is_noisy_in_training_and_alone_right_in_test(toy):
    assert rule_accuracy(toy.splits["train"]) == pytest.approx(0.75, abs=0.01)
    assert rule_accuracy(toy.splits["test"]) == 1
    assert all(row["hypothesis"][1] == "dc"[row["label"]] for row in toy.splits["test"].to_list())


def test_rows_outside_the_quota_get_no_character():
    built = build(ToyOptions(strengths=[0.5, 0.5, 1], prevalence=0.4, size=300), Context())
    lengths = Counter((row["environment"], len(row["hypothesis"])) for row in built.splits["train"].to_list())
    assert lengths == {(name, n): rows for name in ("p50_1", "p50_2", "p100_3") for n, rows in [(1, 60), (2, 40)]}
    assert built.facts["train"]["alpha"] == 0.4
    assert built.facts["test"] == {"p": 0, "alpha": 1}


def test_the_seed_decides_the_rows():
    first, again, other = (build(ToyOptions(size=50), Context(seed=seed)).splits["train"][:] for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    "options", [{"strengths": []}, {"strengths": [0.5, 1.2]}, {"label_noise": -1}, {"size": 1}, {"test_size": 0}]
)
def test_bad_options_are_named(options):
    with pytest.raises(UserError, match=next(iter(options))):
        ToyOptions(**options)
