"""Active learning on a finished run: query target rows, and choose the head anew with their labels."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
from datasets import concatenate_datasets

from hf_divbias.data.columns import Categories, read_categories
from hf_divbias.data.files import Data, FileRows
from hf_divbias.data.layout import ASKED
from hf_divbias.data.rows import row_keys, sample_indices
from hf_divbias.data.spelling import cell_text
from hf_divbias.errors import UserError
from hf_divbias.metrics.scores import agreement_with_control
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.reporting.cards import with_select_command
from hf_divbias.reporting.tables import keep_table
from hf_divbias.run.conclude import conclude
from hf_divbias.run.state import RunState
from hf_divbias.selection.rules import BY_ID, BY_NAME, Choice, selections_among
from hf_divbias.settings.reading import Reading, labels_and_groups, own_target
from hf_divbias.settings.resolve import RunSettings
from hf_divbias.storage.results import TargetScores
from hf_divbias.storage.rows import Split

logger = logging.getLogger(__name__)

MOST_POOL_ROWS = 20_000


class NothingToAskError(UserError):
    """No target row is left without a label."""


def read_target(run: RunState, data: Data | None, keywords: Mapping[str, object]) -> tuple[FileRows, np.ndarray]:
    """Return these rows or, as `train` read them, the run's own, with their keys. A run with no target adopts them."""
    if data is not None:
        read = run.reader(Reading.of(keywords)).read(data, "none", name="target", split="target")
        keys = row_keys(read.rows, run.layout.inputs)
        if "target" not in run.rows.splits:
            _adopt_target(run, read, keys)
        return read, keys
    if "target" not in run.rows.splits:
        raise UserError("The run had no target rows. Give rows from where the model will be used with --target_file.")
    if run.own_target is None or keywords:
        stored, kept = run.folder.stored_settings(), run.folder.target
        own = RunSettings(**{found.name: stored[found.name] for found in fields(RunSettings) if found.name in stored})
        reader = run.reader(Reading.of({**own.beyond_columns(), **keywords}))
        read = reader.read(kept if kept.exists() else own_target(own, stored["seed"], reader), "none", name="target")
        run.own_target = read, row_keys(read.rows, run.layout.inputs)
    return run.own_target


def _adopt_target(run: RunState, read: FileRows, keys: np.ndarray) -> None:
    indices = sample_indices(len(keys), MOST_POOL_ROWS)
    values = run.features_of(read.rows.select(indices, keep_in_memory=True), keys[indices], "target")
    run.rows.splits["target"] = Split(values, keys[indices])
    vars(run).pop("selector", None)
    agreement = agreement_with_control(run.pool.predict(values), run.pool.ids)
    run.results.target = TargetScores(rows=len(indices), agreement_with_control=agreement)
    with run.folder.update() as new:
        keep_table(read, run.layout, new.target)
        run.rows.save(new.rows, ["target"])
        run.results.write(new.results)


def query(run: RunState, target: FileRows, keys: np.ndarray, count: int, skipped: Collection[int] = ()) -> np.ndarray:
    """Return the indices of the rows to label. Repeated rows, labelled ones and the `skipped` keys are passed over."""
    splits = run.rows.splits
    labelled = [run.rows.training_keys, *(splits[name].keys for name in selections_among(splits))]
    distinct, indices = np.unique(keys, return_index=True)
    indices = np.sort(indices[~np.isin(distinct, np.concatenate([*labelled, np.fromiter(skipped, np.int64)]))])
    if not len(indices):
        raise NothingToAskError(
            f"Every row of {target.table.path} is labelled already, in training or selection. Give others."
        )
    if len(indices) < count:
        logger.warning(f"{target.table.path} has only {len(indices)} different rows without a label, so all are asked.")
    indices = indices[sample_indices(len(indices), MOST_POOL_ROWS)]
    values = run.features_of(target.rows.select(indices, keep_in_memory=True), keys[indices], "target")
    return indices[_by_variance(run, values, keys[indices], count)]


def _by_variance(run: RunState, values: np.ndarray, keys: np.ndarray, count: int) -> np.ndarray:
    """Ask within the run's own graph, unless too few of its rows are among these."""
    adapter, own = run.selector.adapter, run.rows.splits["target"].keys
    allowed = np.isin(own, keys)
    sampled = allowed[adapter.graph_.indices] if adapter else allowed[:0]
    if adapter is None or sampled.sum() < min(len(keys), max(count, len(sampled) // 4)):
        adapter, own, allowed = run.selector.adapter_for(values), keys, np.ones(len(keys), dtype=bool)
    answers = run.labelled("selection") if "selection" in run.rows.splits else None
    features, labels = (answers.features, answers.labels) if answers else (values[:0], np.zeros(0, dtype=np.int64))
    asked = own[adapter.update(features, labels, forget=True).query(count, allowed)]
    order = keys.argsort()
    chosen = order[np.searchsorted(keys, asked, sorter=order)]
    # Rows that differ, yet look the same to the backbone, come last.
    return np.concatenate([chosen, np.setdiff1d(np.arange(len(keys)), chosen)])[:count]


def refuse_to_lose_answers(run: RunState, path: Path) -> None:
    """Refuse to write over a table with labels that the run has not taken in."""
    reader = run.reader(Reading(skip_bad_rows=True))
    try:
        filled = sum(map(bool, map(cell_text, reader.open(path).columns.get("label", ()))))
    except UserError:  # No table of questions.
        return
    stored, taken = run.rows.splits.get("selection"), 0
    if filled and stored:
        with suppress(UserError):
            rows = reader.read(path, "some").rows
            known = {*zip(stored.keys, run.labelled("selection").labels, strict=True)}
            pairs = zip(row_keys(rows, run.layout.inputs), labels_and_groups(rows, reader)[0], strict=True)
            taken = sum(pair in known for pair in pairs)
    if taken < filled:
        raise UserError(
            f"{path} holds {filled - taken:,} labels that the run has not taken in, so it is not replaced. Give it to "
            "select first, or name another --output_file."
        )


def select(
    run: RunState, answers: Sequence[Data], head: str | None, forget: bool, changes: dict, reading: Reading
) -> None:
    """Choose on the earlier labels and these, or by id. Then export and report.

    `changes` override the run's own settings for this choice. A metric among them holds from now on.
    """
    if head is not None and answers:
        raise UserError("Give labelled rows or a head's id, not both.")
    if forget:
        run.rows.splits.pop("selection", None)
        head = head if answers or head else run.pool.base
    assert run.results.selecting is not None
    how = replace(run.results.selecting, **changes)
    run.results.selecting = replace(run.results.selecting, metric=how.metric)
    if answers:
        run.rows.splits["selection"] = _joined(run.rows.splits.get("selection"), _read_answers(run, answers, reading))
    selections = ["selection"] if answers or head is not None else selections_among(run.rows.splits)
    if head is not None:
        run.pool.model.head_index(head)
        if forget and head in (CONTROL, run.pool.base):
            run.pool.drop("selection")
        run.adopt("selection", Choice(head, BY_NAME if head == run.pool.base != CONTROL else BY_ID))
    elif selections:
        run.choose(selections, how)
    else:
        raise UserError("Give labelled rows with --selection_file, or a head's id with --head.")
    run.results.card.command = with_select_command(run.results.card.command, bool(answers), {"head": head, **changes})
    conclude(run, selections, ["selection"] * bool(answers))


def select_by_keys(run: RunState, target: FileRows, keys: np.ndarray, labels: Mapping[int, int | None]) -> None:
    """Like `select`, given class indices for some of the target's row `keys`. None takes a row's label away."""
    earlier = run.rows.splits.pop("selection", None)
    earlier = earlier and earlier.take(np.flatnonzero(~np.isin(earlier.keys, list(labels))))
    parts = [earlier] if earlier and len(earlier.keys) else []
    if given := {key: label for key, label in labels.items() if label is not None and key in keys}:
        indices, truth = [int(np.argmax(keys == key)) for key in given], np.array([*given.values()])
        rows, column = target.rows.select(indices, keep_in_memory=True), run.layout.columns.get("group")
        groups = read_categories(rows, column) if column and column in rows.column_names else None
        groups = Categories(truth, tuple(run.results.classes)).crossed(groups)
        values = run.features_of(rows, keys[indices], "selection")
        parts.append(Split(values, keys[indices], truth, groups, None, {"disputed": True}))
    if not parts:
        return select(run, [], None, True, {}, Reading())
    assert run.results.selecting is not None
    run.rows.splits["selection"] = _joined(parts[0] if parts[1:] else None, parts[-1])
    run.choose(["selection"], run.results.selecting)
    run.results.card.command = with_select_command(run.results.card.command, True, {})
    conclude(run, ["selection"], ["selection"])


def _read_answers(run: RunState, answers: Sequence[Data], reading: Reading) -> Split:
    reader = run.reader(reading)
    parts = [reader.read(data, "some", name="answers", split="selection") for data in answers]
    rows = concatenate_datasets([part.rows for part in parts])
    keys, facts = row_keys(rows, run.layout.inputs), {}
    if left_out := sum(len(part.table) for part in parts) - len(rows):
        facts["left_out"] = left_out
    if any(ASKED in part.table.columns for part in parts):
        facts["disputed"] = True
    return Split(run.features_of(rows, keys, "selection"), keys, *labels_and_groups(rows, reader), None, facts)


def _joined(earlier: Split | None, new: Split) -> Split:
    """Return all answers in their order, a later one for a row in place of the older."""
    parts = [earlier, new] if earlier else [new]
    values, keys, labels = (
        np.concatenate([getattr(part, name) for part in parts]) for name in ("values", "keys", "labels")
    )
    names, codes = np.unique(
        [p.groups.names[code] for p in parts if p.groups for code in p.groups.codes], return_inverse=True
    )
    latest = np.sort(len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1])
    if revised := len(np.unique(np.stack([keys, labels]), axis=1).T) - len(latest):
        logger.warning(f"{revised:,} rows had another label before. The later one counts.")
    facts = new.facts | ({"disputed": True} if earlier and earlier.facts.get("disputed") else {})
    return Split(values, keys, labels, Categories(codes, tuple(names.tolist())), None, facts).take(latest)
