"""`hf-divbias sweep`: train over a grid of settings and seeds."""

import signal
from argparse import ArgumentParser
from pathlib import Path

from rich.console import Console

from hf_divbias import cli
from hf_divbias.cli.flags import add_setting_flags, parse_flags
from hf_divbias.errors import UserError
from hf_divbias.sweeps.plan import SET_PER_RUN, read_plan
from hf_divbias.sweeps.sweep import run_sweep
from hf_divbias.sweeps.tables import console_table


def main(argv: list[str]) -> None:
    """Run the sweep and print its table. Failed cells are raised at the end, as one `UserError`."""
    flags = parse_flags(_parser(), argv)
    sweep_file, output_dir, jobs = (flags.pop(name) for name in ("sweep_file", "output_dir", "jobs"))
    plan = read_plan(sweep_file, flags)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the cells are stopped too.
    try:
        outcome = run_sweep(plan, output_dir.expanduser(), cli.main, jobs)
    finally:
        signal.signal(signal.SIGTERM, previous)
    Console().print(console_table(outcome.rows, outcome.figures))
    print(f"The results are in {output_dir}.")
    if outcome.problems:
        raise UserError("\n".join([*outcome.problems, "The same command tries again, and keeps the finished cells."]))


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="hf-divbias sweep",
        usage="%(prog)s SWEEP.yaml --output_dir OUT [--jobs N] [FLAGS]",
        description="Train once for each point of a grid and each seed, and report the mean and spread over seeds. "
        "A setting given as a flag holds for every cell.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("sweep_file", type=Path, metavar="SWEEP.yaml", help="The recipe, the settings to vary and the seeds.")
    add("--output_dir", type=Path, required=True, metavar="OUT", help="Give the same one again to go on.")
    add("--jobs", type=int, default=1, metavar="N", help="Cells to run at once, dividing the cores. Default: 1.")
    add_setting_flags(parser, leave_out=SET_PER_RUN)
    return parser
