"""The `hf-divbias` command. It parses and prints, and reports progress and failure."""

import argparse
import errno
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence

from hf_divbias import __version__
from hf_divbias.cli import auditing, commands, history, labels, scoring
from hf_divbias.errors import Failure, UserError, WriteError

COMMANDS = {
    "audit": "name a classifier's shortcuts, or say whether a run needs new labels",
    "train": "train diverse heads, IRM or a baseline, and export the model",
    "ask": "write the rows that are most worth labelling",
    "select": "adapt a run's model with those labels, and export it",
    "label": "do both on a page, one row at a time",
    "labels": "write a run's labels to a table",
    "history": "list the versions of a run's model",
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
    choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, text in COMMANDS.items():
        choices.add_parser(name, help=text)
    name = parser.parse_args(words[:1]).command
    command = next(
        getattr(module, name) for module in (auditing, scoring, history, labels, commands) if hasattr(module, name)
    )
    # Of the settings' many names, too many begin alike.
    short = command not in (commands.train, commands.sweep)
    own = argparse.ArgumentParser(f"hf-divbias {words[0]}", description=command.__doc__, allow_abbrev=short)
    return run_guarded(lambda: command(own, words[1:], *[main] * (command is commands.sweep)))


def run_guarded(command: Callable[[], object]) -> int:
    """Run a command and return its exit status: 2, with a message and no traceback, if the user can mend the cause."""
    logger = logging.getLogger("hf_divbias")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal's encoding may lack the letters of a class's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        outcome = command()
    except KeyboardInterrupt as error:
        return _report("Interrupted.", error, 130)
    except Exception as error:
        if full := _full_disk(error):
            return _report(
                f"The disk is full, it seems ({full}). What was finished is intact; free some space.", error, 2
            )
        if isinstance(error, UserError | PermissionError | FileExistsError | NotADirectoryError):
            return _report(str(error), error, 2)
        raise
    return outcome if isinstance(outcome, Failure) else 0


def _full_disk(error: BaseException | None) -> BaseException | None:
    """Return the failure to write among an error's causes, if there is one."""
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return (
        error
        if error is None or full or isinstance(error, WriteError)
        else _full_disk(error.__cause__ or error.__context__)
    )


def _report(message: str, error: BaseException, status: int) -> Failure:
    print("\n".join([f"error: {message}", *getattr(error, "__notes__", [])]), file=sys.stderr)
    failure = Failure(status)
    failure.message = message
    return failure
