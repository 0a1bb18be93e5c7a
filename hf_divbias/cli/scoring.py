"""The commands that run any classifier on a file."""

import json
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from hf_divbias.cli.common import FILE, TABLE, import_run, machine_flags, with_model
from hf_divbias.errors import Failure, UserError
from hf_divbias.settings.declarations import Machine, Reading

if TYPE_CHECKING:
    from hf_divbias.prediction.classifier import Classifier


def evaluate(parser: ArgumentParser, argv: list[str]) -> Failure | None:
    """Score a classifier, overall and for each label × group_column, or compare it with an older one."""
    add = parser.add_argument
    add("--test_file", nargs="+", action="extend", required=True, help=f"Labelled rows: {FILE}.")
    add("--against", metavar="OLD", help="Compare with this run, model folder, Hub id, or version number of the run.")
    text = "Exit with 1 if, on any file, the model is clearly worse than OLD, or scores a point or more below it."
    add("--fail_on", choices=["worse"], help=text)
    text = "A table for the rows that the two answer differently. Default: a new changed_rows.csv in the run's folder."
    add("--changed_rows", type=Path, metavar="FILE", help=text)
    text = "The files have other classes than the model: give the AUC of each class that both know by one name."
    add("--shared_classes", action="store_true", help=text)
    for kind in ("recall", "precision"):
        add(f"--{kind}", type=float, help=f"Give the threshold at which positive_class has this {kind}.")
    add("--output_file", type=Path, help="A .json file for the scores, as fractions.")
    flags = with_model(parser, argv)
    _check_evaluate(flags)
    files, shared, output, overwrite = map(flags.pop, ("test_file", "shared_classes", "output_file", "overwrite"))
    against, fail_on, changed = map(flags.pop, ("against", "fail_on", "changed_rows"))
    wanted, data = [*map(flags.pop, ("recall", "precision", "positive_class"))], {name: name for name in files}
    names = None if against is None else flags.pop("class_names")
    with _classifier(flags) as classifier:
        from hf_divbias import processes
        from hf_divbias.disk import write_text
        from hf_divbias.prediction import comparison, evaluation
        from hf_divbias.prediction.changes import default_path
        from hf_divbias.reporting.summary import print_scores

        if against is None:
            splits = (
                evaluation.transfer(classifier, files) if shared else evaluation.evaluate(classifier, data, *wanted)
            )
            worse, count = [], 0
        else:
            changed = changed or processes.on_main(lambda: default_path(classifier.run, output, overwrite))
            splits = compared = comparison.compare(classifier, against, data, changed, overwrite, names)
            differences = {name: one.against for name, one in compared.items() if one.against}
            worse = [name for name, one in differences.items() if one.worse]
            count = sum(one.changed for one in differences.values())
        if processes.rank() > 0:
            return None
        print_scores(splits)
        if changed:
            print(f"Wrote the {count:,} rows that changed to {changed}.")
        if output:
            scores = {"splits": {name: one.stored() for name, one in splits.items()}}
            write_text(output, json.dumps(scores, indent=1) + "\n")
    if not (fail_on and worse):
        return None
    failure = Failure(1)
    failure.message = f"The new model is worse on {', '.join(worse)}."
    print(f"Failed: {failure.message}")
    return failure


def predict(parser: ArgumentParser, argv: list[str]) -> None:
    """Write a file's rows with a classifier's predictions added."""
    add = parser.add_argument
    add("--target_file", "--input_file", "--test_file", required=True, help=f"The rows: {FILE}.")
    add("--output_file", type=Path, required=True, help=TABLE)
    add("--abstain_below", type=float, metavar="P", help="Leave the prediction empty where its confidence is lower.")
    add("--threshold", type=float, help="The probability from which positive_class wins.")
    flags = with_model(parser, argv)
    rows, output, overwrite = map(flags.pop, ("target_file", "output_file", "overwrite"))
    chosen = {name: flags.pop(name) for name in ("threshold", "positive_class", "abstain_below")}
    with _classifier(flags) as classifier:
        from hf_divbias import processes
        from hf_divbias.prediction.table import Rule, write_predictions

        answered, abstained = write_predictions(classifier, rows, output, overwrite, Rule.of(classifier, **chosen))
        if processes.rank() == 0:
            print(f"Wrote {answered:,} predictions to {output}.")
            if chosen["abstain_below"] is not None:
                share = abstained / (answered + abstained)
                print(f"Abstained on {abstained:,} rows ({share:.1%}), which the column `abstained` marks.")


def _check_evaluate(flags: dict) -> None:
    """Refuse flags that do not go together, and an output that would be lost."""
    output, compares = flags["output_file"], flags["against"] is not None
    for name in ("shared_classes", "recall", "precision") if compares else ("fail_on", "changed_rows"):
        if flags[name] is not None and flags[name] is not False:
            clash = "cannot be used with --against. Run a second evaluate for it"
            raise UserError(
                f"--{name} {clash if compares else 'needs a model to compare with. Name it with --against'}."
            )
    if compares and output and (output.suffix.lower() != ".json" or output == flags["changed_rows"]):
        raise UserError("--output_file takes the scores, in a .json file. Name another file with --changed_rows.")
    if output and output.exists() and not flags["overwrite"]:
        raise UserError(f"{output} exists already. Name another --output_file, or add --overwrite.")


@contextmanager
def _classifier(flags: dict) -> Iterator["Classifier"]:
    """Load the model, in each process that a launcher started."""
    import_run()
    from hf_divbias import processes
    from hf_divbias.prediction.classifier import Classifier

    model, names, max_length = flags.pop("model"), flags.pop("class_names", None), flags.pop("max_length")
    machine = Machine(**machine_flags(flags))
    with processes.joined(machine.use_cpu):
        yield Classifier(str(model), Reading.of(flags), names, machine, max_length)
