"""Progress bars are for terminals and notebooks. A log file gets a plain line now and then."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import datasets
from transformers import TrainerCallback
from transformers.utils import is_in_notebook
from transformers.utils.logging import set_tqdm_hook

logger = logging.getLogger(__name__)

Progress = Callable[[float, float], None]
"""It is given the share of the work that is done, and the seconds that are left."""

_SECONDS_BETWEEN_LINES = 60


def can_show_bars() -> bool:
    """Say whether the output can redraw a progress bar."""
    return sys.stderr.isatty() or is_in_notebook()


@contextmanager
def library_bars(hidden: bool = False) -> Iterator[None]:
    """Within a block or a function, hide the bars of datasets and transformers if asked to, or if none can be shown."""
    with ExitStack() as undo:
        if hidden or not can_show_bars():
            usual = set_tqdm_hook(lambda make, arguments, named: make(*arguments, **named | {"disable": True}))
            undo.callback(set_tqdm_hook, usual)
            if datasets.is_progress_bar_enabled():
                datasets.disable_progress_bars()
                undo.callback(datasets.enable_progress_bars)
        yield


class ProgressLines(TrainerCallback):
    """Logs the step once a minute, for training that shows no bar."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self.last_line = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if time.monotonic() - self.last_line >= _SECONDS_BETWEEN_LINES:
            self.last_line = time.monotonic()
            logger.info(f"Step {state.global_step:,} of {state.max_steps:,}.")
