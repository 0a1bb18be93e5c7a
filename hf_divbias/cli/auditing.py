"""The command `audit`."""

import sys
from argparse import ArgumentParser
from pathlib import Path

from hf_divbias.cli.common import FILE, import_run, with_model
from hf_divbias.errors import Failure


def audit(parser: ArgumentParser, argv: list[str]) -> Failure | None:
    """Name the cues that a classifier leans on, and see whether they fail where it is used.

    Given a run and only --target_file, say whether those rows differ from the ones that it was last adapted to.
    """
    add = parser.add_argument
    add("--train_file", help=f"Labelled rows that it was trained on: {FILE}.")
    add("--target_file", help="Rows from where it will be used. Their labels are never read.")
    add("--test_file", help="Labelled rows from there, which tell the most.")
    add("--output_dir", type=Path, help="Where report.html and audit.json go. Without it, nothing is written.")
    text = "Exit with status 1 if a shortcut is shown (the default), if one is at least suspected, or on a shift."
    add("--fail_on", nargs="*", choices=("shown", "suspected", "shift"), help=text)
    add("--max_rows", type=int, help="The most rows to read of each file. Default: 20,000 texts or 2,000 images.")
    add("--region_model", help="The vision transformer that finds regions, or none. Default: facebook/dinov2-small.")
    add("--seed", type=int, default=0, help="Draws the rows that are read and changed. Default: 0.")
    flags = with_model(parser, argv, thresholds=False)
    fail_on, rows = flags.pop("fail_on"), {split: flags.pop(f"{split}_file") for split in ("train", "target", "test")}
    import_run()
    from hf_divbias.prediction.audit import PAGE, audit, require_testable
    from hf_divbias.reporting.audit import audit_summary

    wanted = [] if fail_on is None else fail_on or ["shown"]
    require_testable(flags["model"], [split for split, path in rows.items() if path is not None], wanted)
    found = audit(**rows, **flags)
    print(audit_summary(found))
    if flags["output_dir"]:
        print(f"The report: {flags['output_dir'] / PAGE}")
    happened = {"shown": found.shown, "suspected": found.shortcuts, "shift": found.shift.detected}
    if not (reasons := [name for name in wanted if happened[name]]):
        return None
    failure = Failure(1)
    failure.message = f"The audit fails, as --fail_on {reasons[0]} asks."
    print(failure.message, file=sys.stderr)
    return failure
