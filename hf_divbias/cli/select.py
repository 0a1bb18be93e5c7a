"""`hf-divbias select`."""

import argparse
from pathlib import Path

from hf_divbias.cli.reading import FILE, parse_with_reading
from hf_divbias.evaluation.selection import RULES
from hf_divbias.reporting.summary import print_summary
from hf_divbias.workflows.select import select


def main(argv: list[str]) -> None:
    """Choose, and print the results."""
    parser = argparse.ArgumentParser(
        prog="hf-divbias select",
        description="Choose a run's head, export it to model/ and renew the report. The backbone is not trained.",
    )
    parser.add_argument("run", type=Path, help="The run's output_dir.")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--selection_file",
        nargs="+",
        action="extend",
        default=[],
        help=f"Labelled rows from where the model will be used: {FILE}. Default: those that the run holds.",
    )
    source.add_argument("--head", metavar="ID", help="Take this head, such as control or diverse-7.")
    parser.add_argument(
        "--rule",
        "--selection_rule",
        type=lambda word: word.replace("-", "_"),
        choices=RULES,
        default=RULES[0],
        help=f"What the head is chosen by. Default: {RULES[0]}.",
    )
    given, reading = parse_with_reading(parser, argv)
    run = select(given.run, given.selection_file, given.head, given.rule, reading)
    print_summary(run.results, run.folder.path)
