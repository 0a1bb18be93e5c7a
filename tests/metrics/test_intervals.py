import pytest

from hf_divbias.metrics.functions import accuracy_interval, gain_interval


def test_accuracy_has_wilsons_interval_by_hand():
    """(7 + 1.92) / 13.84, give or take 1.96 × √(2.1 + 0.96) / 13.84."""
    assert accuracy_interval(0.7, 10) == pytest.approx((0.6445 - 0.2477, 0.6445 + 0.2477), abs=1e-4)


def test_a_gain_by_hand():
    """With a half added to each cell: 10 / 100, give or take 1.96 × √(21 − 1) / 100."""
    assert gain_interval(15, 5, 98) == pytest.approx((0.1 - 0.08765, 0.1 + 0.08765), abs=1e-4)
