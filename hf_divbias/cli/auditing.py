"""The command `audit`."""

import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING

from hf_divbias.cli.common import FILE, import_run, with_model
from hf_divbias.errors import Failure

if TYPE_CHECKING:
    pass


def audit(parser: ArgumentParser, argv: list[str]) -> Failure | None:
    """Name the cues that a classifier leans on, and see whether they fail where it is used."""
    add = parser.add_argument
    add("--train_file", required=True, help=f"Labelled rows that it was trained on: {FILE}.")
    add("--target_file", help="Rows from where it will be used. Their labels are never read.")
    add("--test_file", help="Labelled rows from there, which tell the most.")
    add("--output_dir", type=Path, required=True, help="Where report.html and audit.json go.")
    text = "Exit with status 1 if a shortcut is shown (the default), if one is at least suspected, or on a shift."
    add("--fail_on", nargs="*", choices=("shown", "suspected", "shift"), help=text)
    add("--max_rows", type=int, help="The most rows to read of each file. Default: 20,000 texts or 2,000 images.")
    add("--seed", type=int, default=0, help="Draws the rows that are changed. Default: 0.")
    flags = with_model(parser, argv, thresholds=False)
    fail_on, rows = flags.pop("fail_on"), {split: flags.pop(f"{split}_file") for split in ("train", "target", "test")}
    import_run()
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
