"""`hf-divbias predict`."""

import argparse
from pathlib import Path

from hf_divbias.cli.reading import FILE, add_model_arguments, parse_with_reading
from hf_divbias.run.classifier import Classifier


def main(argv: list[str]) -> None:
    """Write a classifier's predictions."""
    parser = argparse.ArgumentParser(
        prog="hf-divbias predict", description="Write a file's rows with the columns prediction and confidence added."
    )
    add_model_arguments(parser)
    parser.add_argument("--target_file", "--input_file", "--test_file", required=True, help=f"The rows: {FILE}.")
    parser.add_argument("--output_file", type=Path, required=True, help="A .csv, .xlsx or other table.")
    parser.add_argument("--overwrite", action="store_true", help="Replace that file.")
    given, reading = parse_with_reading(parser, argv)
    count = Classifier(given.model, reading, given.class_names).predict(
        given.target_file, given.output_file, given.overwrite
    )
    print(f"Wrote {count:,} predictions to {given.output_file}.")
