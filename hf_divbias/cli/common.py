"""What the commands share. The large libraries are imported once the flags are sound."""

import gc
import logging
import sys
from argparse import ArgumentParser
from dataclasses import fields
from importlib import import_module
from typing import TYPE_CHECKING

from hf_divbias.cli.flags import add_flags, parse
from hf_divbias.settings.declarations import Machine, Reading

if TYPE_CHECKING:
    from hf_divbias.run.run import Run

FILE = "CSV, TSV, xlsx, JSON, JSON Lines, Parquet or a folder of images"
RUN, TABLE = "The run's output_dir.", "A .csv, .xlsx or other table."


def with_reading(parser: ArgumentParser, argv: list[str]) -> dict:
    add_flags(parser, "reading files", fields(Reading))
    add_flags(parser, "the machine", fields(Machine))
    return parse(parser, argv)


def with_model(parser: ArgumentParser, argv: list[str], thresholds: bool = True) -> dict:
    add = parser.add_argument
    add("--overwrite", action="store_true", help="Replace the output if it exists.")
    add("model", help="A run's output_dir, a model's folder, or a Hub id.")
    add("--class_names", nargs="+", metavar="NAME", help="Your names for the model's classes, in the model's order.")
    if thresholds:
        add("--positive_class", metavar="NAME", help="The class that a threshold is for.")
    add("--max_length", type=int, help="Tokens kept of each row. Default: as many as the model takes.")
    return with_reading(parser, argv)


def machine_flags(flags: dict) -> dict:
    return {found.name: flags.pop(found.name) for found in fields(Machine) if found.name in flags}


def open_run(flags: dict) -> "Run":
    return import_run().open(flags.pop("run"), **machine_flags(flags))


def import_run() -> type["Run"]:
    """Import the libraries. The garbage collector is spared their objects, or it would take a third of the start-up."""
    ours = (
        "torch" not in sys.modules and gc.isenabled()
    )  # Or another program has called `main`, with its own collector.
    if ours:
        gc.disable()
    module = import_module("hf_divbias.run.run")
    if ours:
        gc.freeze()
        gc.enable()
    import_module("transformers").logging.disable_progress_bar()  # Those of loading and saving weights.
    # Trainer copies the special tokens into our wrapper's config, where nothing reads them, and warns of that.
    logging.getLogger("transformers.trainer_utils").addFilter(lambda record: "PAD/BOS/EOS" not in record.getMessage())
    return module.Run


def summarise(run: "Run") -> None:
    from hf_divbias import processes
    from hf_divbias.reporting.summary import print_summary

    if processes.rank() == 0:
        print_summary(run.results, run.path)
