"""Active learning on a finished run: query target rows, and choose the head anew with their labels."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace

import numpy as np
import torch
from datasets import concatenate_datasets

from hf_divbias.data.files import Data, FileRows
from hf_divbias.data.layout import ASKED
from hf_divbias.data.rows import row_keys, sample_indices
from hf_divbias.errors import UserError
from hf_divbias.features.stored import Split
from hf_divbias.run.cards import with_select_command
from hf_divbias.run.conclude import conclude
from hf_divbias.run.reading import Reading, labels_and_groups, own_target
from hf_divbias.run.settings import RunSettings
from hf_divbias.run.state import RunState
from hf_divbias.selection.queries import MOST_POOL_ROWS, query_rows
from hf_divbias.selection.rules import BY_ID, Choice, selections_among

logger = logging.getLogger(__name__)

_MOST_LOGITS = 2**26


def read_target(run: RunState, data: Data | None, keywords: Mapping[str, object]) -> FileRows:
    """Read these rows or, as `train` did, the run's own."""
    if data is None:
        if "target" not in run.rows.splits:
            raise UserError(
                "The run had no target rows. Give rows from where the model will be used with --target_file."
            )
        stored = run.folder.stored_settings()
        own = RunSettings(**{found.name: stored[found.name] for found in fields(RunSettings) if found.name in stored})
        reader = run.reader(Reading.of({**own.beyond_columns(), **keywords}))
        kept = run.folder.target
        return reader.read(kept if kept.exists() else own_target(own, stored["seed"], reader), "none", name="target")
    return run.reader(Reading.of(keywords)).read(data, "none", name="target", split="target")


def query(run: RunState, target: FileRows, count: int) -> np.ndarray:
    """Return the indices of the rows to label. Repeated rows, and those that have a label, are passed over."""
    splits = run.rows.splits
    keys, indices = np.unique(row_keys(target.rows, run.layout.inputs), return_index=True)
    labelled = np.concatenate([splits[name].keys for name in ("train", *selections_among(splits))])
    indices = np.sort(indices[~np.isin(keys, labelled)])
    if not len(indices):
        raise UserError(f"Every row of {target.table.path} is labelled already, in training or selection. Give others.")
    if len(indices) < count:
        logger.warning(f"{target.table.path} has only {len(indices)} different rows without a label, so all are asked.")
    most = max(count, min(MOST_POOL_ROWS, _MOST_LOGITS // (len(run.pool.ids) * len(run.results.classes))))
    indices = indices[sample_indices(len(indices), most)]
    if len(target.rows) > 2 * most:
        values = run.features_of(target.rows.select(indices, keep_in_memory=True), "target").values
    else:
        values = run.features_of(target.rows, "target").values[indices]
    logits = torch.cat(list(run.pool.logits(values)))
    if (logits.argmax(-1) == logits[:, :1].argmax(-1)).all():
        logger.warning("All heads say the same on these rows, so labels can hardly tell them apart.")
    return indices[query_rows(logits, run.pool.prior(run.pool.ids), count)]


def select(run: RunState, answers: Sequence[Data], head: str | None, changes: dict, reading: Reading) -> None:
    """Choose on these rows, or by id, or else on the selection rows that the run holds. Then export and report.

    `changes` override the run's own settings for the choice.
    """
    if head is not None and answers:
        raise UserError("Give labelled rows or a head's id, not both.")
    if answers:
        run.rows.splits["selection"] = _read_selection(run, answers, reading)
    selections = ["selection"] if answers or head is not None else selections_among(run.rows.splits)
    if head is not None:
        run.pool.model.head_index(head)
        run.adopt("selection", Choice(head, BY_ID))
    elif selections and run.results.selecting:
        run.choose(selections, replace(run.results.selecting, **changes))
    else:
        raise UserError("Give labelled rows with --selection_file, or a head's id with --head.")
    run.results.card.command = with_select_command(run.results.card.command, bool(answers), {"head": head, **changes})
    conclude(run, selections)
    run.results.write(run.folder.results)


def _read_selection(run: RunState, answers: Sequence[Data], reading: Reading) -> Split:
    reader = run.reader(reading)
    parts = [reader.read(data, "some", name="answers", split="selection") for data in answers]
    rows = concatenate_datasets([part.rows for part in parts])
    labels, groups = labels_and_groups(rows, reader)
    facts: dict[str, int] = {"disputed": True} if any(ASKED in part.table.columns for part in parts) else {}
    found = run.features_of(rows, "selection")
    # A row that is given twice with one label is one piece of evidence.
    once = np.sort(np.unique(np.stack([found.keys, labels]), axis=1, return_index=True)[1])
    left_out = sum(len(part.table) for part in parts) - len(once)
    if len(once) < len(labels):
        logger.warning(f"{len(labels) - len(once):,} rows repeat earlier ones, and count once.")
    groups = replace(groups, codes=groups.codes[once])
    facts |= {"left_out": left_out} if left_out else {}
    return Split(found.values[once], found.keys[once], labels[once], groups, None, facts)
