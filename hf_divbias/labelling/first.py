"""The labels that `train` is given, as the first entries of the ledger."""

from hf_divbias.data.layout import Layout
from hf_divbias.data.selection_files import Origin
from hf_divbias.data.task import LABELS, Task
from hf_divbias.labelling.answers import answers_among, entries_of
from hf_divbias.labelling.conflicts import Answer, refuse_conflicts, without_conflicts
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.ledger import Entry


def check_first_labels(folder: RunFolder, task: Task, skip_bad_rows: bool) -> None:
    """Refuse, before the long work, tables that give a row different labels. A begun run cannot take others."""
    if task.selection and not skip_bad_rows and not folder.holds_work():
        refuse_conflicts(_answers(task, False))


def first_labels(folder: RunFolder, task: Task, ignore_case: bool) -> list[Entry]:
    """Return the rows of the split `selection` as entries, unless the ledger is there from before a resumption."""
    if "selection" not in task.splits or folder.ledger.path.exists():
        return []
    return entries_of(folder, without_conflicts(_answers(task, ignore_case)))


def _answers(task: Task, ignore_case: bool) -> list[Answer]:
    rows = task.splits["selection"]
    unnamed = (Origin("<selection>", f"<selection>, row {number}") for number in range(1, len(rows) + 1))
    origins = task.selection.origins if task.selection else list(unnamed)
    return answers_among(rows, Layout({**task.columns, "label": LABELS}), origins, ignore_case)
