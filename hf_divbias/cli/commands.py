"""The commands that make or change a run. Each is its flags, one call, and printing."""

import os
import shlex
import signal
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from itertools import count
from pathlib import Path

from hf_divbias.cli.common import FILE, RUN, TABLE, import_run, open_run, summarise, with_reading
from hf_divbias.cli.flags import add_flags, add_setting_flags, parse
from hf_divbias.coercion import require_range, setting
from hf_divbias.errors import UserError

_CURRENT = "New ones become the current target. Default: the current one."


@dataclass
class _Repair:
    fine_tune: bool = setting(True, "Fine-tune it where that clearly beats a new last layer. It can take minutes.")


def train(parser: ArgumentParser, argv: list[str]) -> None:
    """Fit a model to your rows, adapt it to any target rows, score it, and export it. Flags override the recipe."""
    parser.usage = (
        "%(prog)s [RECIPE.yaml] (--train_file FILE | --dataset NAME | --target_file FILE) --output_dir DIR [FLAGS]"
    )
    parser.add_argument("recipe", nargs="?", help="A YAML file with the flags' names as keys.")
    add_setting_flags(parser, argv)
    flags = parse(parser, argv)
    summarise(import_run().train(**flags))


def ask(parser: ArgumentParser, argv: list[str]) -> None:
    """Write the rows that are most worth labelling (active learning), with an empty column label."""
    add = parser.add_argument
    add("run", type=Path, help=RUN)
    add("--target_file", help=f"Rows from where the model will be used: {FILE}. {_CURRENT}")
    add("--rows", type=int, default=32, help="How many to ask for. Default: 32.")
    add("--output_file", type=Path, help=f"{TABLE} Default: RUN/questions.csv, then questions-2.csv and so on.")
    add("--overwrite", action="store_true", help="Replace that file, unless it holds labels that the run lacks.")
    flags = with_reading(parser, argv)
    run = open_run(flags)
    if not flags["output_file"] and not os.access(run.path, os.W_OK):
        raise UserError(f"{run.path} is read-only. Name a file elsewhere with --output_file.")
    names = (run.path / f"questions{f'-{number}' * (number > 1)}.csv" for number in count(1))
    free = next(path for path in names if flags["overwrite"] or not any(path.parent.glob(f"{path.stem}.[cp]*")))
    flags["output_file"] = output = flags["output_file"] or free
    run.ask(target=flags.pop("target_file"), **flags)
    print(f"The rows are in {output}, the most useful first.")
    classes = ", ".join(run._classes()[:50])
    print(f"Write one of these into the column label, for as many rows as you can: {classes}.")
    print("For a row that fits none, write a new name, and give that to select with --new_classes.")
    print("Then run:\n ", shlex.join(["hf-divbias", "select", str(run.path), "--selection_file", str(output)]))


def select(parser: ArgumentParser, argv: list[str]) -> None:
    """Adapt a run's model with labelled rows, export it to model/ and renew the report."""
    add = parser.add_argument
    add("run", type=Path, help=RUN)
    text = f"Labelled rows from where the model will be used: {FILE}. They add to the run's."
    add("--selection_file", nargs="+", action="extend", default=[], help=text)
    add("--new_classes", nargs="+", action="extend", default=[], metavar="NAME", help="Add these classes to the model.")
    add("--target_file", help="The unlabelled rows that the labels are about, if ask has not been given them.")
    add("--version", type=int, metavar="N", help="Bring back this version of the model. history lists them.")
    add("--forget_labels", action="store_true", help="Drop the earlier labels, rather than add to them.")
    add("--metric", help="balanced_accuracy, accuracy, macro_f1 or worst_group, from now on. Default: the run's.")
    add("--head", metavar="ID", help="Take this head, such as control or diverse-7.")
    text = "adapt, accuracy, likelihood, worst_group or worst_class. Default: the run's."
    add("--rule", "--selection_rule", help=text)
    add_flags(parser, "your own classifier", fields(_Repair))
    flags = with_reading(parser, argv)
    summarise(open_run(flags).select(*flags.pop("selection_file"), target=flags.pop("target_file"), **flags))


def label(parser: ArgumentParser, argv: list[str]) -> None:
    """Label target rows on a local page. The model is refitted and exported after each round."""
    add = parser.add_argument
    add("run", type=Path, help=RUN)
    add("--target_file", help=f"Rows from where the model will be used: {FILE}. {_CURRENT}")
    add("--rows", type=int, default=32, help="The page pauses after so many labels. Default: 32.")
    add("--round_size", type=int, default=8, help="Answers between two refits. Default: 8.")
    add("--port", type=int, help="Default: the first free one from 7860.")
    add_flags(parser, "your own classifier", fields(_Repair))
    flags = with_reading(parser, argv)
    if flags["port"] is not None:
        require_range("port", flags["port"], 0, 65535)
    run = open_run(flags)
    page = run.label(target=flags.pop("target_file"), **flags)
    print(f"Open {page.url} and label the rows. Each answer is stored at once. Finish there, or with Ctrl-C.")
    print(page.advice, flush=True)
    page.wait()
    summarise(run)


def sweep(parser: ArgumentParser, argv: list[str], main: Callable[[Sequence[str]], int]) -> None:
    """Train for each point of a grid and each seed, and give the mean and spread. A flag holds for every cell."""
    parser.usage, add = "%(prog)s SWEEP.yaml --output_dir OUT [--jobs N] [FLAGS]", parser.add_argument
    add("sweep_file", type=Path, metavar="SWEEP.yaml", help="The recipe, the settings to vary and the seeds.")
    add("--output_dir", type=Path, required=True, metavar="OUT", help="Give the same one again to go on.")
    add("--jobs", type=int, default=1, metavar="N", help="Cells to run at once, dividing the cores. Default: 1.")
    add_setting_flags(parser, argv, leave_out=("output_dir", "resume_from_checkpoint"))
    flags = parse(parser, argv)
    sweep_file, output_dir, jobs = map(flags.pop, ("sweep_file", "output_dir", "jobs"))
    import_run()
    from hf_divbias.sweeps.plan import read_plan
    from hf_divbias.sweeps.sweep import run_sweep

    plan = read_plan(sweep_file, flags)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the cells are stopped too.
    try:
        problems = run_sweep(plan, output_dir.expanduser(), main, jobs)
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(f"The results are in {output_dir}.")
    if problems:
        raise UserError("\n".join([*problems, "The same command tries again, and keeps the finished cells."]))


def push(parser: ArgumentParser, argv: list[str]) -> None:
    """Upload a finished run's model, processor and card. The token comes from HF_TOKEN or your login."""
    add = parser.add_argument
    add("run", type=Path, help=RUN)
    add("--hub_model_id", dest="repo_id", required=True, help="The repository, as namespace/name.")
    add("--split", help="Upload model_X/, the choice of the split selection_X, in place of model/.")
    add("--hub_private_repo", dest="private", action="store_true", default=None, help="Make a new repository private.")
    add("--hub_revision", dest="revision", help="The branch, which is made if it is missing.")
    add("--push_heads", dest="include_heads", action="store_true", help="Upload all heads too, under heads/.")
    flags = parse(parser, argv)
    print(f"Uploaded: {import_run().open(flags.pop('run')).push_to_hub(**flags)}")
