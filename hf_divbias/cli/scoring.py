"""The commands that run any classifier on a file."""

import json
from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING

from hf_divbias.cli.common import FILE, TABLE, import_run, machine_flags, with_model
from hf_divbias.errors import UserError
from hf_divbias.settings.declarations import Machine, Reading

if TYPE_CHECKING:
    from hf_divbias.prediction.classifier import Classifier


def evaluate(parser: ArgumentParser, argv: list[str]) -> None:
    """Score a classifier, overall and for each label × group_column."""
    add = parser.add_argument
    add("--test_file", nargs="+", action="extend", required=True, help=f"Labelled rows: {FILE}.")
    text = "The files have other classes than the model: give the AUC of each class that both know by one name."
    add("--shared_classes", action="store_true", help=text)
    for kind in ("recall", "precision"):
        add(
            f"--{kind}",
            type=float,
            help=f"Give the threshold at which positive_class has this {kind}.",
        )
    add("--output_file", type=Path, help="A .json file for the scores, as fractions.")
    flags = with_model(parser, argv)
    files, shared, output, overwrite = map(flags.pop, ("test_file", "shared_classes", "output_file", "overwrite"))
    if output and output.exists() and not overwrite:
        raise UserError(f"{output} exists already. Name another --output_file, or add --overwrite.")
    wanted = [*map(flags.pop, ("recall", "precision", "positive_class"))]
    classifier = _classifier(flags)
    from hf_divbias.disk import write_text
    from hf_divbias.reporting.summary import print_scores

    splits = classifier.transfer(files) if shared else classifier.evaluate({name: name for name in files}, *wanted)
    print_scores(splits)
    if output:
        write_text(
            output, json.dumps({"splits": {name: one.stored() for name, one in splits.items()}}, indent=1) + "\n"
        )


def predict(parser: ArgumentParser, argv: list[str]) -> None:
    """Write a file's rows with a classifier's predictions added."""
    parser.add_argument("--target_file", "--input_file", "--test_file", required=True, help=f"The rows: {FILE}.")
    parser.add_argument("--output_file", type=Path, required=True, help=TABLE)
    parser.add_argument("--threshold", type=float, help="The probability from which positive_class wins.")
    flags = with_model(parser, argv)
    rows, output, overwrite = map(flags.pop, ("target_file", "output_file", "overwrite"))
    threshold = [*map(flags.pop, ("threshold", "positive_class"))]
    written = _classifier(flags).predict(rows, output, overwrite, *threshold)
    print(f"Wrote {written.iloc[:, -1].count():,} predictions to {output}.")


def _classifier(flags: dict) -> "Classifier":
    import_run()
    from hf_divbias.prediction.classifier import Classifier

    model, names, max_length = map(flags.pop, ("model", "class_names", "max_length"))
    machine = Machine(**machine_flags(flags))
    return Classifier(str(model), Reading.of(flags), names, machine, max_length)
