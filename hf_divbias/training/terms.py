"""Log the named terms of the loss, and stop training when one of them is not finite."""

import math
from collections import Counter
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from hf_divbias import processes
from hf_divbias.errors import UserError

MOST_UNREAD = 100

_ADVICE = "Lower learning_rate or the penalty's weight, or use bf16 in place of fp16."


class TermLog:
    """Leaves each batch's terms on the device until they are needed, since reading one makes the host wait for it.

    Args:
        on_batch: Is given the terms of each batch, in order, once they are read.
    """

    def __init__(self, on_batch: Callable[[Mapping[str, float]], None]) -> None:
        self.on_batch = on_batch
        self._unread: list[tuple[int, tuple[str, ...], Tensor]] = []
        self._sums: Counter[str] = Counter()
        self._batches = 0

    @torch.no_grad()
    def add(self, step: int, terms: Mapping[str, Tensor]) -> None:
        """Note one batch's scalars. A run that has diverged goes on for `MOST_UNREAD` batches at most."""
        self._unread.append((step, tuple(terms), torch.stack(list(terms.values()))))
        if len(self._unread) >= MOST_UNREAD:
            self.read()

    def read(self) -> None:
        """Fetch the unread terms in one transfer, and name the first non-finite one. Every process must call this."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        totals = iter(processes.summed(torch.cat([values for _, _, values in unread])).tolist())
        for step, names, _ in unread:
            terms = {name: next(totals) / processes.world_size() for name in names}
            for name, value in terms.items():
                if not math.isfinite(value):
                    raise _divergence(f"The {name} became {value} at step {step}.")
            self._sums.update(terms)
            self._batches += 1
            self.on_batch(terms)

    def take_means(self) -> dict[str, float]:
        """Return each term's mean over the batches that were read since the last call."""
        means = {name: total / self._batches for name, total in self._sums.items()}
        self._sums, self._batches = Counter(), 0
        return means


def require_finite_weights(model: nn.Module, step: int) -> None:
    """Catch an update that broke the weights, which the loss would show only at the next step."""
    if not all(weight.isfinite().all() for weight in model.parameters() if weight.requires_grad):
        raise _divergence(f"The weights became non-finite at step {step}.")


def _divergence(finding: str) -> UserError:
    return UserError(f"{finding} {_ADVICE} Checkpoints from before that step are intact.")
