import json
import re
from dataclasses import replace

import numpy as np
import pytest

from hf_divbias.builders.quotas import Counts, Request, plan_environments
from hf_divbias.errors import UserError

SUPPLY = Counts(aligned=(200, 90), misaligned=(40, 60), unbiased=101)


def plan(supply=SUPPLY, **request):
    return plan_environments({"train": supply}, Request(**{"strengths": [0.7, 0.9], **request}))["train"]


def test_the_main_experiment_worked_out_by_hand():
    # Halves are (100, 20) and (45, 30). At 0.7: 20 * 7/3 -> 47 and 45 * 3/7 -> 20. At 0.9: 100/9 -> 12 and 45/9 = 5.
    # That is 132 and 162 biased rows; 30 unbiased ones level them, and the other 71 give 35 each.
    assert plan() == [Counts((47, 45), (20, 20), 65), Counts((100, 45), (12, 5), 35)]


def test_an_analysis_worked_out_by_hand():
    supply = Counts(aligned=(1600, 800), misaligned=(900, 900), unbiased=500)
    expected = [Counts((140, 70), (60, 30), 100), Counts((180, 90), (20, 10), 100)]
    assert plan(supply, prevalence=0.75, size=800) == expected


def test_the_extreme_strengths_need_only_one_kind_of_row():
    assert plan(Counts((10,), (0,), 0), strengths=[1, 1]) == [Counts((5,), (0,))] * 2
    assert plan(Counts((0,), (10,), 0), strengths=[0, 0], prevalence=1) == [Counts((0,), (5,))] * 2


def test_a_size_alone_keeps_the_prevalence_of_the_main_experiment():
    assert [(counts.biased, counts.total) for counts in plan(size=200)] == [(75, 100)] * 2  # 294 of 394.


@pytest.mark.parametrize(
    ("supply", "wanted", "message"),
    [
        (SUPPLY, {"prevalence": 0.5, "size": 300}, r"size is 300.*size=201; or prevalence=0\.67"),
        (replace(SUPPLY, unbiased=29), {}, "too few unbiased rows"),
        (replace(SUPPLY, misaligned=(40, 1)), {}, r"class 1 has too few misaligned.*strengths=\[1\.0, 1\.0\]"),
        (Counts((0, 0), (0, 0), 50), {}, "no biased rows.*other thresholds"),
    ],
)
def test_a_shortfall_is_explained(supply, wanted, message):
    with pytest.raises(UserError, match=message):
        plan(supply, **wanted)


def random_case(seed):
    rng = np.random.default_rng(seed)
    classes = rng.integers(2, 4)

    def supply(most):
        aligned, misaligned = (tuple(rng.integers(5, top, classes).tolist()) for top in (most, most // 3))
        return Counts(aligned, misaligned, int(rng.integers(most)))

    request = Request(
        (rng.integers(3, 11, rng.integers(1, 4)) / 10).tolist(),
        prevalence=None if seed % 3 == 0 else int(rng.integers(1, 11)) / 10,
        size=int(rng.integers(50, 3000)) if seed % 2 else None,
        validation_size=int(rng.integers(50, 300)) if seed % 5 == 0 else None,
    )
    return {"train": supply(1500), "validation": supply(300)}, request


def check(pools, request):
    plans = plan_environments(pools, request)
    for split, size in (("train", request.size), ("validation", request.validation_size)):
        supply, totals = pools[split], [counts.total for counts in plans[split]]
        drawn = np.array([[*counts.aligned, *counts.misaligned, counts.unbiased] for counts in plans[split]])
        assert drawn.min() >= 0
        assert np.all(drawn.sum(0) <= [*supply.aligned, *supply.misaligned, supply.unbiased])
        assert np.ptp(totals) <= 1 and size in (None, sum(totals))
        for counts, strength in zip(plans[split], request.strengths, strict=True):
            for aligned, misaligned in zip(counts.aligned, counts.misaligned, strict=True):
                assert abs(aligned - strength * (aligned + misaligned)) <= 1
            assert request.prevalence is None or abs(counts.biased - request.prevalence * counts.total) <= 0.501


def test_any_request_is_met_or_every_suggestion_is():
    refused = 0
    for pools, request in map(random_case, range(150)):
        try:
            check(pools, request)
        except UserError as refusal:
            refused += 1
            for advice in str(refusal).split("that work are: ")[1].removesuffix(".").split("; or "):
                change = {name: json.loads(value) for name, value in re.findall(r"(\w+)=(\[.*\]|\S+)", advice)}
                check(pools, replace(request, **change))
    assert 15 < refused < 135
