"""Active learning on a finished run: ask about target rows, and choose the head anew with the ledger's labels."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from hf_divbias.data.files import Data
from hf_divbias.data.roles import Role
from hf_divbias.errors import UserError
from hf_divbias.heads.kind import LabelledRows
from hf_divbias.labelling.answers import AnswerReader
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.progress import Progress
from hf_divbias.reporting.cards import with_select_command
from hf_divbias.run import stock
from hf_divbias.run.conclude import conclude
from hf_divbias.run.later_texts import check_labelled
from hf_divbias.run.state import RunState
from hf_divbias.run.student import teach, teacher_of
from hf_divbias.run.targets import make_current
from hf_divbias.selection.rules import BY_ID, BY_NAME, Choice
from hf_divbias.settings.declarations import Reading
from hf_divbias.storage.ledger import Entry, Event
from hf_divbias.storage.results import Results
from hf_divbias.storage.target import Target, used_rows

logger = logging.getLogger(__name__)


class NothingToAskError(UserError):
    """Every target row is labelled or skipped."""


def answer_reader(run: RunState, reading: Reading, new_classes: Sequence[str] = ()) -> AnswerReader:
    """Return a reader of labelled tables for this run."""
    return AnswerReader(run.folder, run.reader(reading), run.layout, run.own_target, run.rows.ignore_case, new_classes)


def unanswered(run: RunState, target: Target) -> np.ndarray:
    """Return the indices of the rows that may be asked. Repeats, training rows and answered ones are passed over."""
    answers, splits = run.folder.ledger.read(), run.rows.splits
    paired = (splits[name].keys for name in Role.SELECTION.among(splits) if name != Role.SELECTION)
    known = np.concatenate(
        [run.rows.training_keys, run.rows.inherited_keys, np.array(answers.answered, dtype=np.int64), *paired]
    )
    distinct, indices = np.unique(target.ids, return_index=True)
    indices, name = np.sort(indices[~np.isin(distinct, known)]), target.index.name
    if not len(indices):
        raise NothingToAskError(f"Every row of {name} is a training row, or is labelled or skipped. Give other rows.")
    return indices


def query(run: RunState, target: Target, count: int) -> list[int]:
    """Return the indices of the rows to label."""
    answers, indices = run.folder.ledger.read(), unanswered(run, target)
    used = np.intersect1d(indices, used_rows(target.ids))
    indices = used if len(used) >= count else indices[used_rows(target.ids[indices])]
    asker = teacher_of(run) or run
    values, labelled = asker.target_features(target, indices), run.with_ages(asker.labelled_split(answers), answers)
    return indices[_most_informative(asker, values, target.ids[indices], labelled, count)].tolist()


def _most_informative(
    run: RunState, values: np.ndarray, ids: np.ndarray, labelled: LabelledRows, count: int
) -> np.ndarray:
    """Ask the adapter of the run's own target, unless too few of its sampled rows are among these."""
    adapter, own = run.selector.adapter, run.rows.splits["target"].keys
    allowed = np.isin(own, ids)
    sampled = allowed[adapter.graph_.indices] if adapter else allowed[:0]
    if adapter is None or sampled.sum() < min(len(ids), max(count, len(sampled) // 4)):
        adapter, own, allowed = run.selector.adapter_for(values), ids, np.ones(len(ids), dtype=bool)
    asked = own[run.selector.update(adapter, labelled).query(count, allowed)]
    order = ids.argsort()
    chosen = order[np.searchsorted(ids, asked, sorter=order)]
    # Rows that differ, yet look the same to the backbone, come last.
    return np.concatenate([chosen, np.setdiff1d(np.arange(len(ids)), chosen)])[:count]


def next_round(run: RunState, target: Target, count: int) -> tuple[Results, list[int]]:
    """Refit if the ledger has changed, and return the results with up to `count` further rows to ask.

    A fine-tuned model is left as it is until `finish`: a quick refit would put a worse one in its place.
    """
    if not run.is_fitted_to(run.folder.ledger.read()) and not (run.results.choice and run.results.choice.fine_tuned):
        select(run)
    with suppress(NothingToAskError):
        return run.results, query(run, target, count) if count > 0 else []
    return run.results, []


def finish(run: RunState, fine_tune: bool, progress: Progress) -> Results:
    """Take in all answers, with any fine-tuning."""
    choice = run.results.choice
    due = fine_tune and choice and choice.teaching and choice.teaching.ahead and not choice.fine_tuned
    due = due or (fine_tune and choice and choice.rule != BY_ID and stock.is_due(run))
    if due or not run.is_fitted_to(run.folder.ledger.read()):
        select(run, fine_tune=fine_tune, progress=progress)
    return run.results


def select(
    run: RunState,
    tables: Sequence[Data] = (),
    head: str | None = None,
    forget: bool = False,
    changes: Mapping[str, str] | None = None,
    reading: Reading | None = None,
    fine_tune: bool = False,
    progress: Progress | None = None,
    new_classes: Sequence[str] = (),
    target: Target | None = None,
) -> None:
    """Add these labels to the ledger and choose on all of its labels, or take `head`. Then export and report.

    `changes` override the run's own settings for this choice. A metric among them holds from now on. A `target`
    becomes the current one, once the tables are found to be sound.
    """
    if head is not None and tables:
        raise UserError("Give labelled rows or a head's id, not both.")
    assert run.results.selecting is not None
    how = replace(run.results.selecting, **changes or {})
    run.results.selecting = replace(run.results.selecting, metric=how.metric)
    reader = answer_reader(run, reading or Reading(), new_classes)
    labels, left_out = reader.read(*tables, forget=forget)
    new = [Entry(event=Event.FORGET, source="select")] * forget
    new += [*(Entry(event=Event.CLASS, source="select", label=name) for name in reader.added), *labels]
    check_labelled(run, new)
    if target:
        make_current(run, target)
    answers = run.folder.ledger.read().apply(new)
    if unused := [name for name in reader.added if name not in run.classes_for(answers)]:
        logger.warning(f"No label is {' or '.join(unused)} yet. A new class enters the model with its first label.")
    had_labels, relabelled = "selection" in run.rows.splits, not run.is_fitted_to(answers) or bool(tables)
    if relabelled:
        run.take_labels(answers, left_out)
    if not answers.labels and (forget or had_labels):
        head = head or run.pool.base
        if head in (CONTROL, run.pool.base):
            run.pool.drop("selection")
    selections = ["selection"] if tables or head is not None else Role.SELECTION.among(run.rows.splits)
    if head is not None:
        run.pool.model.head_index(head)
        run.adopt("selection", Choice(head, BY_NAME if head == run.pool.base != CONTROL else BY_ID))
    elif selections:
        run.choose(selections, how, answers)
    else:
        raise UserError("Give labelled rows with --selection_file, or a head's id with --head.")
    student = teach(run, answers, fine_tune, progress) if head is None else None
    student = student or stock.stock_student(run, answers, fine_tune, progress)
    choice = run.results.choice
    skipped = not fine_tune and choice and ((choice.teaching and choice.teaching.ahead) or stock.is_due(run))
    flags = {"head": head, **(changes or {}), "fine_tune": "false" if skipped else None}
    flags |= {"new_classes": "YOUR_CLASSES"} if relabelled and run.results.new_classes else {}
    run.results.card.command = with_select_command(run.results.card.command, relabelled and bool(answers.labels), flags)
    conclude(run, selections, ["selection"] * relabelled, new, student=student)
