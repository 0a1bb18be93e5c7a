"""Read target rows for a finished run, and make new ones its current target."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from hf_divbias.data.files import Data
from hf_divbias.errors import UserError
from hf_divbias.reporting.examples import pick_examples
from hf_divbias.run.conclude import report_of, target_scores
from hf_divbias.run.later_texts import check_target
from hf_divbias.run.state import RunState
from hf_divbias.settings.declarations import Reading
from hf_divbias.storage.ledger import Entry, Event
from hf_divbias.storage.results import TargetScores
from hf_divbias.storage.target import Target, used_rows
from hf_divbias.storage.targets import UNNAMED, PastTarget

logger = logging.getLogger(__name__)


def read_target(run: RunState, data: Data | None, reading: Reading) -> Target:
    """Return these rows, or else the run's current target."""
    if data is not None:
        read = run.reader(reading).read(data, "none", name="target", split="target")
        return check_target(run, run.target_of(read))
    target, stored = run.own_target(), run.folder.target
    if (
        (file := Path(target.index.name)).is_file()
        and stored.exists()
        and file.stat().st_mtime > stored.stat().st_mtime
    ):
        logger.warning(
            f"Warning: {file} has changed since the run read it, and the run still has the old rows. To take the new "
            "ones, give that file with --target_file."
        )
    return target


def make_current(run: RunState, target: Target) -> None:
    """Make these rows the run's target, unless they are that already. The model stays as it is.

    A read-only run has them for as long as it is in memory.
    """
    old, earlier = run.rows.splits.get("target"), run.results.target
    if old is not None and np.array_equal(np.unique(old.keys), np.unique(target.ids[used_rows(target.ids)])):
        if run.folder.writable and run.target is not target and run.folder.target.exists():
            run.folder.target.touch()  # The file has been read again, and has no news.
        return
    name, ids, entries = UNNAMED, old.keys if old else target.ids[:0], []
    if old is not None and earlier is not None:
        with suppress(UserError):  # The rows came with a data set, which is gone.
            name, ids = run.own_target().index.name, run.own_target().ids
        old, entries = old.take(np.arange(len(old.keys))), [Entry(event=Event.TARGET, source=target.index.name)]
    run.take_target(target)
    number = earlier.number + 1 if earlier else 1
    adapted_to = earlier.adapted_to if earlier else None
    run.results.target = TargetScores(rows=0, agreement_with_control={}, number=number, adapted_to=adapted_to)
    run.results.target = target_scores(run)
    if not run.folder.writable:
        run.unstored_target = bool(entries)
        return
    rows = run.rows.splits["target"]
    positions = target.positions(rows.keys)
    run.rows.examples = pick_examples(run.pool, "target", rows.values, lambda some: target.inputs(positions[some]))
    with run.folder.update() as new:
        if old is not None and entries:
            PastTarget(new, number - 1).write(name, ids, old, run.folder)
            forget_estimates(run)
        target.save(new.target)
        run.rows.save(new.rows, ["target"])
        new.ledger.append(entries)
        new.report.write_text(report_of(run), encoding="utf-8")
        run.results.write(new.results)
    if entries:
        logger.warning(
            f"{target.index.name} holds new rows, and is now the current target (number {number}). Questions and "
            "estimates are about it alone. Earlier labels still count, as far as they fit it."
        )


def forget_estimates(run: RunState) -> None:
    """Drop what the choice says of a target that is no longer the current one."""
    if choice := run.results.choices.get("selection"):
        teaching = choice.teaching and replace(choice.teaching, estimate=None, gain=None, ahead=False)
        unknown: dict = dict.fromkeys(("estimate", "gain", "shifted", "label_problem"))
        run.results.choices["selection"] = replace(
            choice, **unknown, label_more=True, earlier=choice.rows, teaching=teaching
        )
