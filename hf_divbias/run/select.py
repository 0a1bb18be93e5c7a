"""Choose a finished run's head anew, with no training."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from datasets import concatenate_datasets

from hf_divbias.data.layout import ASKED
from hf_divbias.errors import UserError
from hf_divbias.features.stored import Split
from hf_divbias.run.cards import with_select_command
from hf_divbias.run.conclude import conclude, write_results
from hf_divbias.run.folder import RunFolder
from hf_divbias.run.reading import Reading, features_of, labels_and_groups
from hf_divbias.run.run import Run, read_results
from hf_divbias.run.scoring import choose
from hf_divbias.selection.choose import Selecting
from hf_divbias.selection.rules import BY_ID, Choice, selections_among

logger = logging.getLogger(__name__)


def select(path: Path, files: Sequence[str], head: str | None, changes: Mapping[str, Any], reading: Reading) -> Run:
    """Choose on these files, or by id, or else on the selection rows that the run holds. Then export and report.

    `changes` override the run's own settings for the choice.
    """
    folder = RunFolder(path.expanduser())
    read_results(folder)
    with folder.locked():
        run = Run.open(path)
        if head is not None:
            run.model.head_index(head)
            selections = ["selection"]
            run.adopt("selection", Choice(head, BY_ID))
        else:
            if files:
                run.stored.splits["selection"] = _read_selection(run, files, reading)
            selections = ["selection"] if files else selections_among(run.stored.splits)
            if not selections:
                raise UserError("Give labelled rows with --selection_file, or a head's id with --head.")
            choose(run, selections, Selecting(**run.results["selecting"] | dict(changes)))
        card = run.results["card"]
        card["command"] = with_select_command(card["command"], bool(files), {"head": head, **changes})
        conclude(run, selections)
        write_results(run)
    return run


def _read_selection(run: Run, files: Sequence[str], reading: Reading) -> Split:
    reader = reading.reader_for(run)
    parts = [reader.read(name, labels="some") for name in files]
    rows = concatenate_datasets([part.rows for part in parts])
    labels, groups = labels_and_groups(rows, reader)
    facts: dict[str, int] = {"disputed": True} if any(ASKED in part.table.columns for part in parts) else {}
    found = features_of(run, rows, "selection")
    # A row that is given twice with one label is one piece of evidence.
    once = np.sort(np.unique(np.stack([found.keys, labels]), axis=1, return_index=True)[1])
    left_out = sum(len(part.table) for part in parts) - len(once)
    if len(once) < len(labels):
        logger.warning(f"{len(labels) - len(once):,} rows repeat earlier ones, and count once.")
    groups = replace(groups, codes=groups.codes[once])
    facts |= {"left_out": left_out} if left_out else {}
    return Split(found.values[once], found.keys[once], labels[once], groups, None, facts)
