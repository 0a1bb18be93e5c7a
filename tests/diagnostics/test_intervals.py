import pytest
from scipy.stats import binomtest

from hf_divbias.diagnostics.intervals import accuracy_interval, gain_interval


@pytest.mark.parametrize(("right", "rows"), [(0, 5), (7, 10), (990, 1000), (3, 3)])
def test_accuracy_has_wilsons_interval(right, rows):
    wanted = binomtest(right, rows).proportion_ci(method="wilson")
    assert accuracy_interval(right / rows, rows) == pytest.approx(tuple(wanted), abs=1e-6)


def test_a_gain_by_hand():
    """With a half added to each cell: 10 / 100, give or take 1.96 × √(21 − 1) / 100."""
    assert gain_interval(15, 5, 98) == pytest.approx((0.1 - 0.08765, 0.1 + 0.08765), abs=1e-4)
