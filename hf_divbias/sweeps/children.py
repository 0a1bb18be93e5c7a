"""Run a command in a child process that has done the slow imports already, where that is safe."""

import gc
import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import IO, Any

import torch

from hf_divbias.errors import Failure

_FAILURE = "error.txt"

Command = Callable[[list[str]], int]
"""A function that other processes can import. It takes a command line and returns the exit status."""


def start(command: Command, words: list[str], log: IO[bytes]) -> BaseProcess:
    """Start `command` with its output in `log`. The child keeps that file open, and with it any lock on it."""
    # An accelerator's driver, which an import may start, does not survive a fork. Nor do macOS's frameworks.
    forks = sys.platform == "linux" and not torch.accelerator.is_available()
    context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
    if forks:
        context.set_forkserver_preload(["hf_divbias.run.run"])
    # A connection is the one kind of open file that multiprocessing hands over.
    held = None if sys.platform == "win32" else Connection(os.dup(log.fileno()), readable=False)
    child = context.Process(target=_run, args=(command, words, dict(os.environ), log.name, held))
    child.start()
    if held:
        held.close()
    return child


def failure_of(log: Path) -> str:
    """Return the message with which a child failed or, if it crashed, the last line of its output."""
    if log.with_name(_FAILURE).exists():
        return log.with_name(_FAILURE).read_text(encoding="utf-8")
    return log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]


def _run(command: Command, words: list[str], environment: dict[str, str], log: str, held: Connection | None) -> None:
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    Path(log).with_name(_FAILURE).unlink(missing_ok=True)
    status = command(words)
    if isinstance(status, Failure):
        with suppress(OSError):  # The disk may be full.
            Path(log).with_name(_FAILURE).write_text(status.message, encoding="utf-8")
    sys.exit(status)
