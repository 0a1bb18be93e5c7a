"""Each command is its flags, one call, and printing. The large libraries are imported once the flags are sound."""

import gc
import json
import logging
import os
import shlex
import signal
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from hf_divbias.cli.flags import add_flags, add_setting_flags, parse
from hf_divbias.coercion import require_range, setting
from hf_divbias.errors import Failure, UserError
from hf_divbias.settings.declarations import Machine, Reading

if TYPE_CHECKING:
    from hf_divbias.prediction.classifier import Classifier
    from hf_divbias.run.run import Run

_FILE = "CSV, TSV, xlsx, JSON, JSON Lines, Parquet or a folder of images"
_RUN, _TABLE = "The run's output_dir.", "A .csv, .xlsx or other table."


@dataclass
class _Repair:
    fine_tune: bool = setting(True, "Fine-tune it where that clearly beats a new last layer. It can take minutes.")


def audit(parser: ArgumentParser, argv: list[str]) -> Failure | None:
    """Name the cues that a classifier leans on, and see whether they fail where it is used."""
    add = parser.add_argument
    add("--train_file", required=True, help=f"Labelled rows that it was trained on: {_FILE}.")
    add("--target_file", help="Rows from where it will be used. Their labels are never read.")
    add("--test_file", help="Labelled rows from there, which tell the most.")
    add("--output_dir", type=Path, required=True, help="Where report.html and audit.json go.")
    text = "Exit with status 1 if a shortcut is shown (the default), if one is at least suspected, or on a shift."
    add("--fail_on", nargs="*", choices=("shown", "suspected", "shift"), help=text)
    add("--max_rows", type=int, help="The most rows to read of each file. Default: 20,000 texts or 2,000 images.")
    add("--seed", type=int, default=0, help="Draws the rows that are changed. Default: 0.")
    flags = _with_model(parser, argv, thresholds=False)
    fail_on, rows = flags.pop("fail_on"), {split: flags.pop(f"{split}_file") for split in ("train", "target", "test")}
    _runs()
    from hf_divbias.prediction.audit import PAGE, audit
    from hf_divbias.reporting.audit import audit_summary

    found = audit(**rows, **flags)
    print(f"{audit_summary(found)}\nThe report, with what to do next: {flags['output_dir'] / PAGE}")
    happened = {"shown": found.shown, "suspected": found.shortcuts, "shift": found.shift.detected}
    if fail_on is None or not (reasons := [name for name in fail_on or ["shown"] if happened[name]]):
        return None
    failure = Failure(1)
    failure.message = f"The audit fails, as --fail_on {reasons[0]} asks."
    print(failure.message, file=sys.stderr)
    return failure


def train(parser: ArgumentParser, argv: list[str]) -> None:
    """Fit a model to your rows, adapt it to any target rows, score it, and export it. Flags override the recipe."""
    parser.usage = "%(prog)s [RECIPE.yaml] (--train_file FILE | --dataset NAME) --output_dir DIR [FLAGS]"
    parser.add_argument("recipe", nargs="?", help="A YAML file with the flags' names as keys.")
    add_setting_flags(parser, argv)
    flags = parse(parser, argv)
    _summarise(_runs().train(**flags))


def ask(parser: ArgumentParser, argv: list[str]) -> None:
    """Write the rows that are most worth labelling (active learning), with an empty column label."""
    add = parser.add_argument
    add("run", type=Path, help=_RUN)
    add("--target_file", help=f"Rows from where the model will be used: {_FILE}. Default: the run's.")
    add("--rows", type=int, default=32, help="How many to ask for. Default: 32.")
    add("--output_file", type=Path, help=f"{_TABLE} Default: RUN/questions.csv, then questions-2.csv and so on.")
    add("--overwrite", action="store_true", help="Replace that file, unless it holds labels that the run lacks.")
    flags = _with_reading(parser, argv)
    run = _open(flags)
    if not flags["output_file"] and not os.access(run.path, os.W_OK):
        raise UserError(f"{run.path} is read-only. Name a file elsewhere with --output_file.")
    names = (run.path / f"questions{f'-{number}' * (number > 1)}.csv" for number in count(1))
    free = next(path for path in names if flags["overwrite"] or not any(path.parent.glob(f"{path.stem}.[cp]*")))
    flags["output_file"] = output = flags["output_file"] or free
    run.ask(target=flags.pop("target_file"), **flags)
    print(f"The rows are in {output}, the most useful first.")
    print(
        f"Write one of these into the column label, for as many rows as you can: {', '.join(run.results.classes[:50])}."
    )
    print("Then run:\n ", shlex.join(["hf-divbias", "select", str(run.path), "--selection_file", str(output)]))


def select(parser: ArgumentParser, argv: list[str]) -> None:
    """Adapt a run's model with labelled rows, export it to model/ and renew the report."""
    add = parser.add_argument
    add("run", type=Path, help=_RUN)
    text = f"Labelled rows from where the model will be used: {_FILE}. They add to the run's."
    add("--selection_file", nargs="+", action="extend", default=[], help=text)
    add("--forget_labels", action="store_true", help="Drop the earlier labels, rather than add to them.")
    add("--metric", help="balanced_accuracy, accuracy, macro_f1 or worst_group, from now on. Default: the run's.")
    add("--head", metavar="ID", help="Take this head, such as control or diverse-7.")
    text = "adapt, accuracy, likelihood, worst_group or worst_class. Default: the run's."
    add("--rule", "--selection_rule", help=text)
    add_flags(parser, "your own classifier", fields(_Repair))
    flags = _with_reading(parser, argv)
    _summarise(_open(flags).select(*flags.pop("selection_file"), **flags))


def label(parser: ArgumentParser, argv: list[str]) -> None:
    """Label target rows on a local page. The model is refitted and exported after each round."""
    add = parser.add_argument
    add("run", type=Path, help=_RUN)
    add("--target_file", help=f"Rows from where the model will be used: {_FILE}. Default: the run's.")
    add("--rows", type=int, default=32, help="The page pauses after so many labels. Default: 32.")
    add("--round_size", type=int, default=8, help="Answers between two refits. Default: 8.")
    add("--port", type=int, help="Default: the first free one from 7860.")
    add_flags(parser, "your own classifier", fields(_Repair))
    flags = _with_reading(parser, argv)
    if flags["port"] is not None:
        require_range("port", flags["port"], 0, 65535)
    run = _open(flags)
    page = run.label(target=flags.pop("target_file"), **flags)
    print(f"Open {page.url} and label the rows. Each answer is stored at once. Finish there, or with Ctrl-C.")
    print(page.advice, flush=True)
    page.wait()
    _summarise(run)


def evaluate(parser: ArgumentParser, argv: list[str]) -> None:
    """Score a classifier, overall and for each label × group_column."""
    add = parser.add_argument
    add("--test_file", nargs="+", action="extend", required=True, help=f"Labelled rows: {_FILE}.")
    text = "The files have other classes than the model: give the AUC of each class that both know by one name."
    add("--shared_classes", action="store_true", help=text)
    for kind in ("recall", "precision"):
        add(
            f"--{kind}",
            type=float,
            help=f"Give the threshold at which positive_class has this {kind}.",
        )
    add("--output_file", type=Path, help="A .json file for the scores, as fractions.")
    flags = _with_model(parser, argv)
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
    parser.add_argument("--target_file", "--input_file", "--test_file", required=True, help=f"The rows: {_FILE}.")
    parser.add_argument("--output_file", type=Path, required=True, help=_TABLE)
    parser.add_argument("--threshold", type=float, help="The probability from which positive_class wins.")
    flags = _with_model(parser, argv)
    rows, output, overwrite = map(flags.pop, ("target_file", "output_file", "overwrite"))
    threshold = [*map(flags.pop, ("threshold", "positive_class"))]
    written = _classifier(flags).predict(rows, output, overwrite, *threshold)
    print(f"Wrote {written.iloc[:, -1].count():,} predictions to {output}.")


def sweep(parser: ArgumentParser, argv: list[str], main: Callable[[Sequence[str]], int]) -> None:
    """Train for each point of a grid and each seed, and give the mean and spread. A flag holds for every cell."""
    parser.usage, add = "%(prog)s SWEEP.yaml --output_dir OUT [--jobs N] [FLAGS]", parser.add_argument
    add("sweep_file", type=Path, metavar="SWEEP.yaml", help="The recipe, the settings to vary and the seeds.")
    add("--output_dir", type=Path, required=True, metavar="OUT", help="Give the same one again to go on.")
    add("--jobs", type=int, default=1, metavar="N", help="Cells to run at once, dividing the cores. Default: 1.")
    add_setting_flags(parser, argv, leave_out=("output_dir", "resume_from_checkpoint"))
    flags = parse(parser, argv)
    sweep_file, output_dir, jobs = map(flags.pop, ("sweep_file", "output_dir", "jobs"))
    _runs()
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
    add("run", type=Path, help=_RUN)
    add("--hub_model_id", dest="repo_id", required=True, help="The repository, as namespace/name.")
    add("--split", help="Upload model_X/, the choice of the split selection_X, in place of model/.")
    add("--hub_private_repo", dest="private", action="store_true", default=None, help="Make a new repository private.")
    add("--hub_revision", dest="revision", help="The branch, which is made if it is missing.")
    add("--push_heads", dest="include_heads", action="store_true", help="Upload all heads too, under heads/.")
    flags = parse(parser, argv)
    print(f"Uploaded: {_runs().open(flags.pop('run')).push_to_hub(**flags)}")


def _with_reading(parser: ArgumentParser, argv: list[str]) -> dict:
    add_flags(parser, "reading files", fields(Reading))
    add_flags(parser, "the machine", fields(Machine))
    return parse(parser, argv)


def _with_model(parser: ArgumentParser, argv: list[str], thresholds: bool = True) -> dict:
    add = parser.add_argument
    add("--overwrite", action="store_true", help="Replace the output if it exists.")
    add("model", help="A run's output_dir, a model's folder, or a Hub id.")
    add("--class_names", nargs="+", metavar="NAME", help="Your names for the model's classes, in the model's order.")
    if thresholds:
        add("--positive_class", metavar="NAME", help="The class that a threshold is for.")
    add("--max_length", type=int, help="Tokens kept of each row. Default: as many as the model takes.")
    return _with_reading(parser, argv)


def _machine(flags: dict) -> dict:
    return {found.name: flags.pop(found.name) for found in fields(Machine) if found.name in flags}


def _open(flags: dict) -> "Run":
    return _runs().open(flags.pop("run"), **_machine(flags))


def _classifier(flags: dict) -> "Classifier":
    _runs()
    from hf_divbias.prediction.classifier import Classifier

    model, names, max_length = map(flags.pop, ("model", "class_names", "max_length"))
    machine = Machine(**_machine(flags))
    return Classifier(str(model), Reading.of(flags), names, machine, max_length)


def _runs() -> type["Run"]:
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


def _summarise(run: "Run") -> None:
    from hf_divbias import processes
    from hf_divbias.reporting.summary import print_summary

    if processes.rank() == 0:
        print_summary(run.results, run.path)
