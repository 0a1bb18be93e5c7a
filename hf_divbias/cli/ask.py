"""`hf-divbias ask`."""

import argparse
import shlex
from pathlib import Path

from hf_divbias.cli.reading import FILE, parse_with_reading
from hf_divbias.run.questions import ask


def main(argv: list[str]) -> None:
    """Write the questions, and say how to go on."""
    parser = argparse.ArgumentParser(
        prog="hf-divbias ask",
        description="Write the rows whose labels would best tell a run's heads apart, with an empty column label.",
    )
    parser.add_argument("run", type=Path, help="The run's output_dir.")
    parser.add_argument("--target_file", help=f"Rows from where the model will be used: {FILE}. Default: the run's.")
    parser.add_argument("--rows", type=int, default=32, help="How many to ask for. Default: 32.")
    parser.add_argument("--output_file", type=Path, help="A .csv, .xlsx or other table. Default: RUN/questions.csv.")
    parser.add_argument("--overwrite", action="store_true", help="Replace that file, and any labels in it.")
    given, reading = parse_with_reading(parser, argv)
    output = (given.output_file or given.run / "questions.csv").expanduser()
    table, *sheets = ask(given.run, given.target_file, given.rows, output, given.overwrite, reading)
    print(f"The rows are in {table}, the most telling first.", *(f"{sheet} shows them by number." for sheet in sheets))
    print(
        "Fill it in, and then run:\n ",
        shlex.join(["hf-divbias", "select", str(given.run), "--selection_file", str(table)]),
    )
