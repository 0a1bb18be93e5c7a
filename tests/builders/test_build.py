from typing import Literal

import pytest

from hf_divbias.builders.build import build_dataset
from hf_divbias.coercion import coerce
from hf_divbias.errors import UserError

SMALL = {"size": 40, "validation_size": 12, "test_size": 8}


def train_rows(options, seed):
    return build_dataset("toy", {**SMALL, **options}, None, seed).splits["train"].to_dict()


def test_the_option_seed_overrides_the_run_seed():
    assert train_rows({"seed": 1}, 2) == train_rows({}, 1) != train_rows({}, 2)


def test_loose_values_are_converted():
    assert train_rows({"size": "4e1", "strengths": 0.5}, 0) == train_rows({"strengths": [0.5]}, 0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("toi", {}, "Did you mean 'toy'"),
        ("toy", {"strenghts": 1}, "Did you mean 'strengths'"),
        ("toy", {"size": 2.5}, "size of toy is 2.5, but must be a whole number"),
        ("biased-snli", {"hard_tests": "perhaps"}, "hard_tests of biased-snli is 'perhaps'"),
        ("toy", ["size"], "must be a mapping"),
    ],
)
def test_bad_requests(name, options, message):
    with pytest.raises(UserError, match=message):
        build_dataset(name, options, None, 0)


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        ("1e-3", float, 0.001),
        ("False", bool, False),
        ("null", int | None, None),
        (None, list[float] | None, None),
        (["1", 2], tuple[int, ...], (1, 2)),
        ("4", Literal[2, 4], 4),
    ],
)
def test_coerce(value, annotation, expected):
    assert repr(coerce("x", value, annotation)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        (True, int),
        ("nan", float),
        (None, float),
        ("maybe", bool),
        (3, str),
        ([1], tuple[int, int]),
        ("c", Literal["a"]),
    ],
)
def test_coerce_refuses(value, annotation):
    with pytest.raises(UserError, match="but must be"):
        coerce("x", value, annotation)
