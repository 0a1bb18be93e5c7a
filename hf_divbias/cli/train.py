"""`hf-divbias train`."""

import argparse

import transformers

from hf_divbias import processes
from hf_divbias.cli.flags import add_setting_flags, parse_flags
from hf_divbias.reporting.summary import print_summary
from hf_divbias.run.run import read_results
from hf_divbias.run.settings import merge, read_recipe
from hf_divbias.run.train import train


def main(argv: list[str]) -> None:
    """Run the job that a recipe and flags describe, and print its results."""
    parser = argparse.ArgumentParser(
        prog="hf-divbias train",
        usage="%(prog)s [RECIPE.yaml] (--train_file FILE | --dataset NAME) --output_dir DIR [FLAGS]",
        description="Train, select on the selection rows, score, and export. Flags override the recipe.",
        allow_abbrev=False,
    )
    parser.add_argument("recipe", nargs="?", help="A YAML file with the flags' names as keys.")
    add_setting_flags(parser)
    flags = parse_flags(parser, argv)
    recipe = flags.pop("recipe")
    transformers.logging.disable_progress_bar()  # Those of loading and saving weights; training keeps its own.
    folder = train(merge(read_recipe(recipe) if recipe else {}, flags))
    if processes.rank() == 0:
        print_summary(read_results(folder), folder.path)
