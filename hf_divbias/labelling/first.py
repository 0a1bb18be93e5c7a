"""The labels that `train` is given, as the first entries of the ledger."""

import logging
from collections import Counter

from hf_divbias.data.labels import UNLABELLED, match_labels
from hf_divbias.data.layout import Layout
from hf_divbias.data.selection_files import Origin
from hf_divbias.data.task import LABELS, Task
from hf_divbias.labelling.answers import answers_among, entries_of
from hf_divbias.labelling.conflicts import Answer, refuse_conflicts, without_conflicts
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.ledger import Entry, Event

logger = logging.getLogger(__name__)


def check_first_labels(folder: RunFolder, task: Task, skip_bad_rows: bool) -> None:
    """Refuse, before the long work, tables that give a row different labels. A begun run cannot take others."""
    if task.selection and not skip_bad_rows and not folder.holds_work():
        refuse_conflicts(_answers(task, False))


def first_labels(folder: RunFolder, task: Task, ignore_case: bool) -> list[Entry]:
    """Return the rows of the split `selection` as entries, unless the ledger is there from before a resumption."""
    if not (task.selection or "selection" in task.splits) or folder.ledger.path.exists():
        return []
    answers = without_conflicts(_answers(task, ignore_case))
    if added := Counter(one.entry.label for one in answers if one.entry.label not in (None, *task.classes)):
        listing = ", ".join(f"{name} {count:,}" for name, count in added.items())
        logger.info(f"Further rows of selection have new classes: {listing}.")
    return [*(Entry(event=Event.CLASS, source="train", label=name) for name in added), *entries_of(folder, answers)]


def _answers(task: Task, ignore_case: bool) -> list[Answer]:
    if task.selection is None:
        rows = task.splits["selection"]
        origins = [Origin("<selection>", f"<selection>, row {number}") for number in range(1, len(rows) + 1)]
        return answers_among(rows, Layout({**task.columns, "label": LABELS}), origins, ignore_case)
    answers = answers_among(task.selection.rows, Layout(task.columns), task.selection.origins, ignore_case)
    ids = match_labels({str(one.entry.label) for one in answers}, task.classes)  # The user's model may respell them.
    for entry in (one.entry for one in answers if ids.get(str(one.entry.label), UNLABELLED) != UNLABELLED):
        entry.label = task.classes[ids[str(entry.label)]]
    return answers
