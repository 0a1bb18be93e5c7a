"""`hf-divbias select`."""

import argparse
from functools import partial
from pathlib import Path

from hf_divbias.cli.reading import FILE, parse_with_reading
from hf_divbias.coercion import coerce
from hf_divbias.reporting.summary import print_summary
from hf_divbias.run.select import select
from hf_divbias.selection.rules import POSTERIOR, RULES

_PARTS = {"label_heads": "Add heads that are fitted with the labels.", "average_heads": "Average the best few heads."}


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
        choices=(POSTERIOR, *RULES),
        dest="selection_rule",
        help=f"What the head is chosen by. Default: the run's, which is {POSTERIOR} unless it set a diversity_weight.",
    )
    for name, text in _PARTS.items():
        kind = partial(coerce, f"--{name}", annotation=bool)
        parser.add_argument(
            f"--{name}", nargs="?", const=True, type=kind, metavar="BOOL", help=f"{text} Default: the run's."
        )
    given, reading = parse_with_reading(parser, argv)
    changes = {name: value for name in ("selection_rule", *_PARTS) if (value := getattr(given, name)) is not None}
    run = select(given.run, given.selection_file, given.head, changes, reading)
    print_summary(run.results, run.folder.path)
