import numpy as np
import pytest

from hf_divbias.training.sampler import StreamSampler


def epochs(sampler, count):
    order = []
    for epoch in range(count):
        sampler.set_epoch(epoch)
        order.append(list(sampler))
    return np.array(order)


@pytest.mark.parametrize("seed", range(20))
def test_batches_are_full_and_balanced_and_rows_are_used_equally(seed):
    rng = np.random.default_rng(seed)
    count, batch = rng.integers(1, 5), rng.integers(4, 12)
    strata = rng.permutation(np.repeat(np.arange(count), rng.integers(1, 40, size=count)))
    order = epochs(StreamSampler(strata, batch, seed), 4)
    assert set(order[0]) == set(range(len(strata)))
    for rows in order.reshape(-1, batch):
        assert np.ptp(np.bincount(strata[rows], minlength=count)) <= 1
    uses = np.bincount(order.flatten())
    assert all(np.ptp(uses[strata == stratum]) <= 1 for stratum in range(count))


def test_the_order_depends_on_seed_and_epoch_alone():
    strata = np.arange(40) % 2
    order = epochs(StreamSampler(strata, 8, 0), 3)
    late = StreamSampler(strata, 8, 0)
    late.set_epoch(2)
    assert list(late) == list(order[2]) != list(order[0])
    assert list(StreamSampler(strata, 8, 1)) != list(order[0])


def test_rows_that_are_held_out_are_never_drawn():
    assert set(StreamSampler(np.array([0, -1, 1, 0, -1, 1, 1]), 2, seed=0)) == {0, 2, 3, 5, 6}
