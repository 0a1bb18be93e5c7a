"""What the benchmarks share: timing side by side, and a table of ratios against their targets."""

import time
from collections.abc import Callable, Mapping
from itertools import pairwise
from statistics import median

import torch
from rich.console import Console
from rich.table import Table
from transformers import Trainer, TrainerCallback

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
QUIET = {"disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no", "report_to": []}


def now() -> float:
    """Return the time, once the device has caught up."""
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def seconds(job: Callable[[], object], calls: int) -> float:
    """Return the median time of a call, after one to warm up."""
    job()
    marks = [now()]
    for _ in range(calls):
        job()
        marks.append(now())
    return _median_gap(marks)


def trainer_step_seconds(trainer: Trainer) -> float:
    """Train, and return the median time from one step's end to the next, which includes fetching the batch."""
    marks: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *arguments: object, **named: object) -> None:
            marks.append(now())

    trainer.add_callback(Clock())
    trainer.log = lambda *arguments: None
    trainer.train()
    return _median_gap(marks)


def side_by_side(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Run the timers in turn, so that a change in the machine's load falls on all, and return each one's median."""
    times = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: median(found[name] for found in times) for name in timers}


class Verdicts:
    """Ratios beside their targets."""

    def __init__(self) -> None:
        self.table = Table(
            "Ratio", "From", "Value", "Target", "Met", title=f"{DEVICE}, {torch.get_num_threads()} thread(s)"
        )
        self.missed = False

    def add(
        self, name: str, top: float, bottom: float, unit: str, least: float = 0, most: float = float("inf")
    ) -> None:
        """Judge top / bottom."""
        met = least <= top / bottom <= most
        self.missed |= not met
        target = f"≥ {least}" if least else f"≤ {most}"
        self.table.add_row(
            name, f"{top:.1f} / {bottom:.1f} {unit}", f"{top / bottom:.2f}", target, "yes" if met else "NO"
        )

    def close(self) -> int:
        """Print the table, and return the exit status."""
        Console(width=110).print(self.table)
        return int(self.missed)


def _median_gap(marks: list[float]) -> float:
    return median(later - earlier for earlier, later in pairwise(marks))
