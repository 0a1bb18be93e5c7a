import numpy as np
import pytest

from hf_divbias.metrics.functions import accuracy_interval, gain_interval, gain_intervals, score_intervals


def test_accuracy_has_wilsons_interval_by_hand():
    """At 90%: (7 + 1.353) / 12.706, give or take 1.645 × √(2.1 + 0.676) / 12.706."""
    assert accuracy_interval(0.7, 10) == pytest.approx((0.6574 - 0.2157, 0.6574 + 0.2157), abs=1e-4)


def test_a_gain_by_hand():
    """With a half added to each cell: 10 / 100, give or take 1.645 × √(21 − 1) / 100."""
    assert gain_interval(15, 5, 98) == pytest.approx((0.1 - 0.07356, 0.1 + 0.07356), abs=1e-4)


def test_one_row_gained_proves_nothing_and_equal_answers_are_no_gain():
    truth = np.arange(200) % 2
    other = np.where(np.arange(200) == 0, 1, truth)
    assert all(low < 0 < high for low, high in gain_intervals(truth, other, truth, truth).values())
    assert set(gain_intervals(other, other, truth, truth).values()) == {(0, 0)}


def test_a_perfect_score_on_few_rows_has_a_wide_interval():
    truth = np.arange(10) % 2
    assert all(0.5 < low < 0.85 for low, _ in score_intervals(truth, truth, truth).values())


def test_the_intervals_of_balanced_accuracy_hold_nine_times_in_ten():
    rng, truth, held = np.random.default_rng(0), np.repeat([0, 1, 2], [120, 40, 20]), []
    for _ in range(200):
        own, other = (np.where(rng.random(180) < share, truth, (truth + 1) % 3) for share in (0.8, 0.7))
        score, gain = score_intervals(own, truth, truth), gain_intervals(own, other, truth, truth)
        held.append(
            [
                low < value < high
                for (low, high), value in zip(
                    (score["balanced_accuracy"], gain["balanced_accuracy"]), (0.8, 0.1), strict=True
                )
            ]
        )
    assert np.mean(held, 0) == pytest.approx(0.9, abs=0.045)  # Two standard errors.
