from collections import Counter

import pytest

from hf_divbias.builders.base import Context
from hf_divbias.builders.biased_snli import BiasedSnliOptions, build
from hf_divbias.errors import UserError
from tests.builders.nli_sources import pairs, save, save_snli

TOKENS = ["<e>", "<n>", "<c>"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    save_snli(folder)
    save(folder / "snli_hard", test=pairs(30, "h"))
    return folder


def make(root, seed=0, **options):
    return build(BiasedSnliOptions(**options), Context(root, seed))


def tally(split, environment=None):
    rows = [row for row in split.to_list() if environment in (None, row["environment"])]
    return Counter((row["label"], row["hypothesis"].split()[0]) for row in rows)


def premises(split):
    return split.to_dict()["premise"]


def test_environments_share_out_the_source_at_their_exact_strengths(root):
    built = make(root, strengths=[0.5, 0.7, 0.9])
    train = built.splits["train"]
    assert sorted(premises(train)) == sorted(pairs(600, "t")["premise"])
    for tenths in (5, 7, 9):
        found = tally(train, f"p{tenths}0")
        assert found.total() == 200
        for label, own in enumerate(TOKENS):
            assert found[label, own] == sum(found[label, token] for token in TOKENS) * tenths // 10
        assert built.facts["train"][f"p (p{tenths}0)"] == sum(found[pair] for pair in enumerate(TOKENS)) / 200


def test_test_splits_hold_the_same_rows_at_three_strengths(root):
    built = make(root, prevalence=0.3)
    for name, strength in {"p80": 0.8, "p33": 1 / 3, "p00": 0}.items():
        split = built.splits[f"test_{name}"]
        assert premises(split) == pairs(150, "x")["premise"]
        measured = sum(tally(split)[pair] for pair in enumerate(TOKENS)) / 150
        assert built.facts[f"test_{name}"] == {"p": measured, "alpha": 1}
        assert strength - 0.02 < measured <= strength
        assert len(built.splits[f"test_hard_{name}"]) == 30
    assert built.facts["train"]["alpha"] == built.facts["validation"]["alpha"] == 0.3
    assert all(split.features == built.splits["train"].features for split in built.splits.values())


def test_target_and_selection_divide_the_validation_rows(root):
    built = make(root, selection_rows=90)
    target, selection = built.splits["target"], built.splits["selection"]
    assert len(selection) == 90
    assert sorted(premises(target) + premises(selection)) == sorted(pairs(240, "v")["premise"])
    assert (target.unique("label"), target.unique("group")) == ([-1], [""])
    assert built.facts["target"]["p"] == pytest.approx(1 / 3, abs=0.02)
    assert built.facts["selection"]["p"] == pytest.approx(1 / 3, abs=0.03)


def test_size_and_strength_leave_the_test_rows_alone_and_the_seed_does_not(root):
    small, large = make(root, size=101, max_test_rows=40), make(root, strengths=[0.5, 0.6], max_test_rows=40)
    assert (len(small.splits["train"]), len(small.splits["test_p00"])) == (101, 40)
    assert small.splits["test_p80"][:] == large.splits["test_p80"][:]
    assert small.splits["test_p80"][:] != make(root, 1, size=101, max_test_rows=40).splits["test_p80"][:]


def test_the_reference_models_data(root):
    plain = make(root, strengths=[1 / 3], prevalence=0)
    assert {token for _, token in tally(plain.splits["train"])} == {"a"}
    assert (plain.facts["train"], plain.facts["test_p00"]) == ({"alpha": 0}, {"p": 0, "alpha": 1})
    noise = make(root, strengths=[1 / 3])
    assert noise.facts["train"] == {"p": pytest.approx(1 / 3, abs=0.005), "alpha": 1}


def test_fixed_token_tests(root):
    splits = make(root, fixed_token_tests=True, hard_tests=False).splits
    for name, token in zip(["entailment", "neutral", "contradiction"], TOKENS, strict=True):
        assert set(tally(splits[f"test_fixed_{name}"])) == {(label, token) for label in range(3)}
    assert "test_hard_p00" not in splits


def test_unusable_rows_are_left_out_and_counted(tmp_path):
    train = pairs(40, "t")
    train["label"][:3] = [-1] * 3
    train["hypothesis"][2:5] = [" ", " ", None]
    train["premise"][5:7] = ["word " * 80, "word " * 79]
    save(tmp_path / "snli", train=train, validation=pairs(20, "v"), test=pairs(20, "x"))
    built = make(tmp_path)
    assert sorted(premises(built.splits["train"])) == sorted(train["premise"][6:])
    assert "3 without a label, 2 with an empty text, 1 with a premise of 80 words or more" in built.notes[0]
    assert "no SNLI-hard" in built.notes[-1]


def test_too_large_a_size_names_one_that_works(root):
    with pytest.raises(UserError, match=r"works is size=600\."):
        make(root, size=601)
    assert len(make(root, size=600).splits["train"]) == 600


def test_the_suggested_prevalence_suits_training_and_validation(tmp_path):
    train, validation = pairs(200, "t"), pairs(200, "v")
    train["label"], validation["label"] = [0] * 40 + [1, 2] * 80, [0] * 20 + [1, 2] * 90
    save(tmp_path / "snli", train=train, validation=validation, test=pairs(20, "x"))
    with pytest.raises(UserError, match=r"prevalence=0\.3 and"):
        make(tmp_path, prevalence=0.9)
    assert make(tmp_path, prevalence=0.3).facts["validation"]["alpha"] == 0.3


@pytest.mark.parametrize("options", [{"prevalence": 2}, {"test_strengths": [0.33, 1 / 3]}])
def test_bad_options_are_named(options):
    with pytest.raises(UserError, match=next(iter(options))):
        BiasedSnliOptions(**options)


@pytest.mark.real_data
def test_real_snli_loses_only_its_unlabelled_rows(data_root):
    built = make(data_root)
    assert (len(built.splits["validation"]), len(built.splits["test_p00"])) == (9842, 9824)
    assert built.facts["train"]["p (p70)"] == pytest.approx(0.7, abs=1e-3)
