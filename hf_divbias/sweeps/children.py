"""Run a command in a child process that has done the slow imports already, where that is safe."""

import gc
import multiprocessing
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import IO, Any

import torch

Command = Callable[[list[str]], int]
"""A function that other processes can import. It takes a command line and returns the exit status."""


def start(command: Command, words: list[str], log: IO[bytes]) -> BaseProcess:
    """Start `command` with its output in `log`. The child keeps that file open, and with it any lock on it."""
    # An accelerator's driver, which an import may start, does not survive a fork. Nor do macOS's frameworks.
    forks = sys.platform == "linux" and not torch.accelerator.is_available()
    context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
    if forks:
        context.set_forkserver_preload(["hf_divbias.run.train"])
    # A connection is the one kind of open file that multiprocessing hands over.
    held = None if sys.platform == "win32" else Connection(os.dup(log.fileno()), readable=False)
    child = context.Process(target=_run, args=(command, words, dict(os.environ), log.name, held))
    child.start()
    if held:
        held.close()
    return child


def _run(command: Command, words: list[str], environment: dict[str, str], log: str, held: Connection | None) -> None:
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    sys.exit(command(words))
