"""What changes when several processes share one run."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, lru_cache
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from hf_divbias.errors import UserError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PATIENCE = timedelta(days=21)  # In milliseconds, it still fits into 32 bits.


def world_size() -> int:
    """Return the number of processes that work together."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    """Return this process's number. Process 0 is the one that writes."""
    return dist.get_rank() if world_size() > 1 else 0


@contextmanager
def joined(use_cpu: bool) -> Iterator[None]:
    """Join the processes that a launcher started, if it did, for work without a `Trainer`. Each takes its own GPU."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or world_size() > 1:
        yield
        return
    from accelerate import PartialState

    state = PartialState(cpu=use_cpu or not torch.accelerator.is_available())
    yield
    barrier()
    state.destroy_process_group()


def refuse_sharding(asked_by: Iterable[str]) -> None:
    """Refuse to split a model over processes, whether some settings, `asked_by`, or `accelerate launch` ask for it."""
    variables = [f"ACCELERATE_USE_{name}" for name in ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG")]
    launcher = [f"accelerate launch ({name})" for name in variables if os.environ.get(name, "").lower() == "true"]
    if causes := [*asked_by, *launcher]:
        raise UserError(
            f"FSDP, DeepSpeed and other sharded training are not supported, but {causes[0]} asks for it. Heads are "
            "fitted and models exported by one process, which needs all the weights. Turn it off. To use several "
            "GPUs, start with: accelerate launch --multi_gpu"
        )


def refuse_independent_copies(joined: int) -> None:
    """Refuse a launch of more processes than `Trainer` has joined, as happens when several are started without GPUs."""
    launched = max(int(os.environ.get("WORLD_SIZE", "1")), world_size())
    if launched > joined:
        raise UserError(
            f"{launched} processes were launched but found no GPUs to join up on, so each would train its own copy "
            "into the same folder. Launch one process, or add --use_cpu to let them share the work on CPUs."
        )


@cache
def note_idle_gpus(visible: int) -> None:
    """Say once how to use the GPUs that a lone process leaves idle."""
    if visible > 1:
        logger.warning(f"Using one of {visible} GPUs. To use them all, start with: accelerate launch --multi_gpu")


def share_of_cores(processes: int) -> int:
    """Return the threads for each of so many processes on this machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // processes)


def on_main(job: Callable[[], T]) -> T:
    """Run `job` in process 0 alone. Every process waits, and gets its result or its foreseeable error."""
    if world_size() == 1:
        return job()
    group = _waiting_group(dist.group.WORLD)
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = job()
        except (UserError, OSError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, group=group)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def barrier() -> None:
    """Wait until every process is here."""
    summed(torch.zeros(()))


def summed(tensor: Tensor) -> Tensor:
    """Return the sum of `tensor` over the processes, on the CPU. A tensor that lies there is changed in place."""
    tensor = tensor.cpu()
    if world_size() > 1:
        dist.all_reduce(tensor, group=_waiting_group(dist.group.WORLD))
    return tensor


def pooled(tensor: Tensor) -> Tensor:
    """Join the processes' equally long batches, in order of rank.

    A loss of the pooled batch gets the gradient that one process would find: only this process's rows carry one, and
    it is multiplied by the number of processes, since data-parallel training then takes the mean.
    """
    size = world_size()
    if size == 1:
        return tensor
    fixed = tensor.detach().contiguous()
    parts = [torch.empty_like(fixed) for _ in range(size)]
    dist.all_gather(parts, fixed)
    if tensor.requires_grad:
        parts[rank()] = fixed + size * (tensor - fixed)
    return torch.cat(parts)


@lru_cache(maxsize=1)
def _waiting_group(world: dist.ProcessGroup) -> dist.ProcessGroup:
    """Return a twin of `world` for all but the training step, as one process may work alone for hours.

    `world` gives up after `ddp_timeout`, which suits a step. Gloo waits without using a GPU, and fails at once when
    another process dies.
    """
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=_PATIENCE))
