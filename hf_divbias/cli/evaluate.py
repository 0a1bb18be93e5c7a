"""`hf-divbias evaluate`."""

import argparse
import json
from pathlib import Path

from rich.console import Console

from hf_divbias.cli.reading import FILE, add_model_arguments, parse_with_reading
from hf_divbias.errors import UserError
from hf_divbias.reporting.summary import auc_table, group_table
from hf_divbias.run.classifier import Classifier
from hf_divbias.storage import write_text


def main(argv: list[str]) -> None:
    """Print a classifier's scores, and write them if asked to."""
    parser = argparse.ArgumentParser(
        prog="hf-divbias evaluate", description="Score a classifier, overall and for each label × group_column."
    )
    add_model_arguments(parser)
    parser.add_argument("--test_file", nargs="+", action="extend", required=True, help=f"Labelled rows: {FILE}.")
    parser.add_argument(
        "--shared_classes",
        action="store_true",
        help="The files have other classes than the model: give the AUC of each class that both know by one name.",
    )
    parser.add_argument("--output_file", type=Path, help="A .json file for the scores, as fractions.")
    parser.add_argument("--overwrite", action="store_true", help="Replace that file.")
    given, reading = parse_with_reading(parser, argv)
    if given.output_file and given.output_file.exists() and not given.overwrite:
        raise UserError(f"{given.output_file} exists already. Name another --output_file, or add --overwrite.")
    classifier = Classifier(given.model, reading, given.class_names)
    splits = (classifier.transfer if given.shared_classes else classifier.evaluate)(given.test_file)
    for name, scores in splits.items():
        Console().print((auc_table if given.shared_classes else group_table)(name, scores))
    if given.output_file:
        write_text(given.output_file, json.dumps({"splits": splits}, indent=1) + "\n")
