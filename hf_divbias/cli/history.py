"""The command `history`."""

import shlex
from argparse import ArgumentParser
from pathlib import Path

from hf_divbias.cli.common import RUN, open_run
from hf_divbias.cli.flags import parse


def history(parser: ArgumentParser, argv: list[str]) -> None:
    """List the versions of a run's model, with their labels and estimates."""
    parser.add_argument("run", type=Path, help=RUN)
    run = open_run(parse(parser, argv))
    from hf_divbias.reporting.history import print_history

    print_history(versions := run.history())
    if len(versions) > 1:
        print("To bring one back:\n ", shlex.join(["hf-divbias", "select", str(run.path), "--version", "N"]))
