"""The flags that say how a command reads users' files."""

import argparse

import transformers

from hf_divbias.data.layout import ROLES
from hf_divbias.run.reading import Reading

FILE = "CSV, TSV, xlsx, JSON, JSON Lines, Parquet or a folder of images"


def parse_with_reading(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[argparse.Namespace, Reading]:
    """Add the flags, and parse the command line."""
    group = parser.add_argument_group("reading files")
    for role in ROLES:
        group.add_argument(
            f"--{role}_column", metavar="NAME", help="Needed only where the usual names do not settle it."
        )
    group.add_argument(
        "--encoding", default=Reading.encoding, help="That of text files, such as cp1252. Default: utf-8."
    )
    group.add_argument("--skip_bad_rows", action="store_true", help="Leave out and list the rows that cannot be used.")
    given = parser.parse_args(argv)
    transformers.logging.disable_progress_bar()  # Those of loading and saving weights.
    return given, Reading(
        {role: getattr(given, f"{role}_column") for role in ROLES}, given.encoding, given.skip_bad_rows
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the classifier, and the names for its classes."""
    parser.add_argument("model", help="A run's output_dir, a model's folder, or a Hub id.")
    parser.add_argument(
        "--class_names", nargs="+", metavar="NAME", help="Your names for the model's classes, in the model's order."
    )
