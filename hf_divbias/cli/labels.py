"""The command that hands a run's labels back."""

from argparse import ArgumentParser
from pathlib import Path

from hf_divbias.cli.common import RUN, TABLE, open_run
from hf_divbias.cli.flags import parse

_MOST_CLASSES = 20


def labels(parser: ArgumentParser, argv: list[str]) -> None:
    """Write the labels that count, with their rows, to a table that train and select read."""
    add = parser.add_argument
    add("run", type=Path, help=RUN)
    add("--output_file", type=Path, help=f"{TABLE} Default: RUN/labels.csv.")
    add("--overwrite", action="store_true", help="Replace that file if it exists.")
    flags = parse(parser, argv)
    run = open_run(flags)
    output = flags["output_file"] or run.path / "labels.csv"
    counts = run.labels(output, flags["overwrite"])["label"].value_counts()
    if counts.empty:
        print(f"The run has no labels yet, so {output} holds only a header. Give some with ask and select, or label.")
        return
    listed = [f"{name} {count:,}" for name, count in counts.head(_MOST_CLASSES).items()]
    more = [f"and {len(counts) - _MOST_CLASSES:,} more classes"] * (len(counts) > _MOST_CLASSES)
    print(f"{output} holds {counts.sum():,} label{'s' if counts.sum() > 1 else ''}: {', '.join(listed + more)}.")
    print("train reads it as --train_file or --selection_file, and select as --selection_file.")
