"""The `hf-divbias` command. A subcommand's libraries are imported only when it runs."""

import argparse
import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from hf_divbias import __version__
from hf_divbias.cli.guard import run_guarded

COMMANDS = {
    "train": "train diverse heads, IRM or a baseline, and export the model",
    "ask": "write the rows whose labels would best tell a run's heads apart",
    "select": "choose a run's head with those labels, and export it",
    "evaluate": "score a classifier on your files, group by group",
    "predict": "write a classifier's predictions for your file",
    "sweep": "run a grid of settings and seeds, and tabulate it",
    "push": "upload a finished run's model to the Hub",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="hf-divbias",
        description="Train classifiers past their shortcuts.",
        epilog="Try: hf-divbias train --dataset digits --output_dir runs/digits",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, text in COMMANDS.items():
        commands.add_parser(name, help=text)
    command = parser.parse_args(words[:1]).command
    return run_guarded(lambda: _load(f"{__name__}.{command}").main(words[1:]))


def _load(name: str) -> ModuleType:
    """Import a subcommand, and spare the garbage collector the libraries' objects, which stay for good.

    It would walk them all again and again, which costs about a third of the start-up.
    """
    if "torch" in sys.modules or not gc.isenabled():  # Another program has called `main`, and the collector is its own.
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
