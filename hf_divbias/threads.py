"""Use several CPU threads only for work that is large enough to gain from them.

An operation on several threads ends when its slowest thread does. If another program is using one of the cores, each
small operation waits for the scheduler, and a loop of them runs tens of times slower than it would on one thread.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401 (It loads the BLAS libraries of NumPy and SciPy, so that `_pools` finds them.)
import torch
from threadpoolctl import ThreadpoolController

from hf_divbias.processes import share_of_cores

_FEWEST_PARALLEL_WEIGHTS = 250_000

# The most threads that each pool may use, as the outermost `use_threads` found them.
_LIMITS: ContextVar[list[int] | None] = ContextVar("thread_limits", default=None)


@contextmanager
def use_threads(parallel: bool, limit: int | None = None) -> Iterator[None]:
    """Set the threads of torch and of BLAS for a block or a function, and restore them afterwards.

    Args:
        parallel: Whether to use all the threads that are allowed, or one.
        limit: How many are allowed, here and in nested blocks. Default: as many as the calling program had set.
    """
    before = [pool.get_num_threads() for pool in _pools()]
    limit = limit or (None if _LIMITS.get() else _share_under_launcher())
    limits = [limit] * len(before) if limit else _LIMITS.get() or before
    token = _LIMITS.set(limits)
    try:
        _set_threads(limits if parallel else [1] * len(limits))
        yield
    finally:
        _set_threads(before)
        _LIMITS.reset(token)


def threads_for(module: torch.nn.Module | None) -> AbstractContextManager[None]:
    """Return `use_threads` for running `module`: in parallel only if it is large."""
    weights = 0 if module is None else sum(weight.numel() for weight in module.parameters())
    return use_threads(parallel=weights >= _FEWEST_PARALLEL_WEIGHTS)


@cache
def _pools() -> list[Any]:
    """Return objects with `get_num_threads` and `set_num_threads`."""
    return [*ThreadpoolController().select(user_api="blas").lib_controllers, torch]


def _set_threads(counts: list[int]) -> None:
    for pool, count in zip(_pools(), counts, strict=True):
        if pool.get_num_threads() != count:  # Torch drops its cached kernels whenever it is set.
            pool.set_num_threads(count)


def _share_under_launcher() -> int | None:
    """Launchers set one thread without being asked to. Each process then gets its share of the cores."""
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "LOCAL_RANK" in os.environ
    if launched and os.environ.get("OMP_NUM_THREADS") == "1" and torch.get_num_threads() == 1:
        return share_of_cores(int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    return None
