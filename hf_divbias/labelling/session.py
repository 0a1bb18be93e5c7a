"""Labelling one row at a time, while the model is refitted in the background. The page only shows this."""

import logging
import threading
import time
from collections.abc import Callable, Collection
from enum import StrEnum
from itertools import takewhile

from hf_divbias.data.images import Stored
from hf_divbias.data.layout import Layout
from hf_divbias.data.new_classes import class_called
from hf_divbias.errors import UserError, first_line
from hf_divbias.labelling.answers import inputs_of, target_entry
from hf_divbias.labelling.classes import classes_in_use
from hf_divbias.labelling.cues import CueQuestions
from hf_divbias.progress import Progress
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.ledger import Answers, Entry, Event
from hf_divbias.storage.results import Results
from hf_divbias.storage.target import Target

logger = logging.getLogger(__name__)

SKIP = -1

_SOURCE = "page"
_SPARE_ROWS = 32  # Asked beyond a round, to be labelled while the next is fitted.
_KEPT_ROWS = 2  # A refit leaves the row that is shown, and the next, whose picture is loaded, at the head of the queue.
_PATIENCE, _LONGEST_RETRY = 0.5, 60  # Seconds.


class RefusedError(UserError):
    """An answer that cannot be stored, however often it is tried."""


class Phase(StrEnum):
    """How far the labelling is. Answers are taken only while it is open."""

    OPEN = "open"
    FINISHING = "finishing"
    FINISHED = "finished"


class Labelling:
    """A queue of rows to label, and their answers, which go straight to the ledger. Others may write to it meanwhile.

    Any thread may call its methods. Rows are named by their ids, and classes by their names.

    Args:
        next_round: Fits the run to the ledger. Returns its results, and up to so many indices of rows to ask.
        finish: Fits the run to the ledger for the last time, with any fine-tuning.
        rows: Labels are asked until their number for this target reaches a multiple of this.
        round_size: The model is refitted whenever their number reaches a multiple of this.
        cues: What is asked before the first row.

    Attributes:
        goal: The number of labels at which the page pauses.
        exhausted: Whether the queue holds all rows that are left.
        refitting: Whether a round is being fitted.
        held: Whether a fit waits for another command, which holds the run.
        problem: Why the latest fit failed, if it did.
        progress: The share of the fine-tuning that is done, and the seconds left.
    """

    def __init__(
        self,
        folder: RunFolder,
        target: Target,
        next_round: Callable[[int], tuple[Results, list[int]]],
        finish: Callable[[Progress], Results],
        rows: int,
        round_size: int,
        cues: CueQuestions | None = None,
    ) -> None:
        self.cues = cues or CueQuestions((), lambda matters: None)
        self.folder, self.target, self.rows, self.round_size = folder, target, rows, round_size
        self._next_round, self._finish = next_round, finish
        self.phase, self.refitting, self.held, self._abandoned = Phase.OPEN, False, False, False
        self.problem: str | None = None
        self.progress: tuple[float, float] | None = None
        self.lock, self._fitting, self._changed = threading.RLock(), threading.Lock(), threading.Event()
        self._indices = {row: index for index, row in reversed(list(enumerate(target.index.ids)))}
        self._queue: list[int] = []
        self._undone: dict[int, Entry] = {}
        self._answers, self._stamp = Answers(), (0, 0)
        self._target_number = self.answers.target_number
        self.go_on()
        self._refit()

    @property
    def answers(self) -> Answers:
        """What the ledger holds now."""
        with self.lock:
            path = self.folder.ledger.path
            stamp = (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else (0, 0)
            if stamp != self._stamp:
                self._answers, self._stamp = self.folder.ledger.read(), stamp
            return self._answers

    @property
    def count(self) -> int:
        """The number of rows that were labelled since the target became the current one, fitted or not."""
        return self._count(self.answers)

    @property
    def classes(self) -> list[str]:
        """Those of training, and then the added ones that have a label, whether the model has them yet or not."""
        return classes_in_use(self.results.trained_classes, self.answers)

    @property
    def queue(self) -> list[int]:
        """The rows to ask, the next one first."""
        with self.lock:
            answered = self.answers.history
            return [row for row in self._queue if row not in answered]

    @property
    def current(self) -> int | None:
        """The next row to ask, if there is one."""
        return next(iter(self.queue), None)

    @property
    def modality(self) -> str:
        """That of the run's rows."""
        return Layout(self.results.data.columns).modality

    @property
    def fitted(self) -> bool:
        """Whether `results` has all the labels."""
        return _labels(self.answers) == _labels(self._fitted_to) and not self.cues.pending

    def inputs(self, row: int | None = None) -> list[str | Stored]:
        """Return the texts or the image of a row, by default of the current one. An unknown row has none."""
        row = self.current if row is None else row
        if row in self._indices:
            return self.target.inputs([self._indices[row]])[0]
        earlier = None if row is None else self._earlier(row)
        return inputs_of(self.folder, earlier.inputs or (), self.modality) if earlier else []

    def undoable(self) -> list[Entry]:
        """Return the answers from this page and earlier ones that no file has overruled, oldest first."""
        own = (takewhile(lambda e: e.source == _SOURCE, reversed(one)) for one in self.answers.history.values())
        return sorted((entry for entries in own for entry in entries), key=lambda entry: entry.time)

    def answer(self, row: int, label: int | str) -> None:
        """Store a class's name or index, or `SKIP`. It replaces any earlier label. An unknown name adds a class."""
        with self.lock:
            name = self._class(label)
            fields = {"event": Event.LABEL if name else Event.SKIP, "label": name, "source": _SOURCE}
            is_new = bool(name) and name not in (*self.results.classes, *self.answers.new_classes)
            added = [Entry(event=Event.CLASS, source=_SOURCE, label=name)] * is_new
            if (earlier := self._earlier(row)) and earlier.inputs:
                self._store(*added, Entry.model_validate(earlier.model_dump(exclude={"time", "reason"}) | fields))
            elif row in self._indices:
                self._store(*added, target_entry(self.folder, self.target, self._indices[row], **fields))
            else:
                raise RefusedError("The run no longer has that row, so its answer was not stored.")

    def undo(self, row: int) -> None:
        """Take back a page's latest answer for this row. Left without an answer, it is the next to ask."""
        with self.lock:
            if entries := [entry for entry in self.undoable() if entry.row == row]:
                self._store(Entry(event=Event.UNDO, source=_SOURCE, row=row, undoes=entries[-1].time))
                self._undone[row] = entries[-1]
                self._queue = [row, *(other for other in self._queue if other != row)]

    def ignore(self, numbers: Collection[int]) -> None:
        """Say which of the audit's findings should not matter. The next fit makes the model blind to them."""
        with self.lock:
            if self.phase != Phase.OPEN or not self.cues.asked:
                raise RefusedError("The question about the cues had been closed, so your answer was not stored.")
            self.cues.answer(numbers)

    def go_on(self) -> None:
        """Ask for more labels."""
        self.goal = (self.count // self.rows + 1) * self.rows

    def refit_in_background(self) -> None:
        """From now on, fit each round in another thread."""
        threading.Thread(target=self._keep_fitted, name="hf_divbias refits", daemon=True).start()

    def wake(self) -> None:
        """Have that thread see whether a round is due. It sleeps while nobody looks, as after a cell was run again."""
        self._changed.set()

    def refit_if_due(self) -> None:
        """Fit a round if one is complete, if the queue runs low, or if the page has stopped asking."""
        with self._fitting:
            due = self.phase == Phase.OPEN and self._is_due()
            self.held = due and self._is_held()
            if due and not self.held:
                self._refit()

    def stop(self) -> None:
        """Take no more answers, and start no more rounds."""
        with self.lock:
            self.phase = Phase.FINISHING if self.phase == Phase.OPEN else self.phase

    def finish(self) -> None:
        """Take all answers into the model. If that fails, the labelling is open again."""
        self.stop()
        with self._fitting:
            if self.phase == Phase.FINISHED:
                return
            try:
                self.held, answers = self._is_held(), self.answers
                self.cues.apply()
                self.results, self._fitted_to = self._finish(self._report), answers
                self.phase, self.problem = Phase.FINISHED, None
            except Exception as error:
                self.phase, self.problem = Phase.OPEN, first_line(error)
                raise
            finally:
                self.progress, self.held = None, False

    def abandon(self) -> None:
        """End the background work. A fine-tuning in another thread stops at its next step, and changes nothing."""
        self._abandoned = True
        self.stop()
        self.wake()

    def _report(self, share: float, seconds_left: float) -> None:
        if self._abandoned:
            raise UserError("The fine-tuning was abandoned.")
        self.progress, self.held = (share, seconds_left), False

    def _count(self, answers: Answers) -> int:
        """A correction of an earlier target's label is no new label."""
        return sum(answers.labelled_under[row] >= self._target_number for row in answers.labels)

    def _class(self, label: int | str) -> str | None:
        classes = self.classes
        if isinstance(label, int):
            if not SKIP <= label < len(classes):
                raise RefusedError(f"The run has no class number {label}.")
            return None if label == SKIP else classes[label]
        try:
            return label if label in classes else class_called(label, classes)
        except UserError as error:
            raise RefusedError(str(error)) from None

    def _earlier(self, row: int) -> Entry | None:
        own = self.answers.history.get(row)
        return own[-1] if own else self._undone.get(row)

    def _store(self, *entries: Entry) -> None:
        if self.phase != Phase.OPEN:
            raise RefusedError("The labelling had been finished, so your last answer was not stored.")
        self.folder.append(entries)

    def _is_due(self) -> bool:
        count, left, size = self.count, len(self.queue), self.round_size
        if self.cues.pending:
            return True
        if count // size > self._count(self._fitted_to) // size or (left < _SPARE_ROWS // 2 and not self.exhausted):
            return True
        return self.answers.history != self._fitted_to.history and (count >= self.goal or not left)

    def _is_held(self) -> bool:
        try:
            with self.folder.locked(patience=_PATIENCE):
                return False
        except UserError:
            return self.folder.writable  # If it is not, the fit says so.

    def _refit(self) -> None:
        answers, wanted, self.refitting = self.answers, self.round_size + _SPARE_ROWS, True
        try:
            self.cues.apply()
            results, indices = self._next_round(wanted)
        finally:
            self.refitting = False
        with self.lock:
            undone = [row for row in self.queue if row in self._undone]
            kept = self.queue[:_KEPT_ROWS] if self.count < self.goal else []
            self._queue = list(dict.fromkeys([*kept, *undone, *(self.target.index.ids[index] for index in indices)]))
            self.results, self._fitted_to, self.exhausted, self.problem = results, answers, len(indices) < wanted, None

    def _keep_fitted(self) -> None:
        delay = 1
        while self.phase != Phase.FINISHED and not self._abandoned:
            self._changed.wait()
            self._changed.clear()
            try:
                self.refit_if_due()
                delay = 1
            except Exception as error:
                if self.problem != first_line(error):
                    expected = isinstance(error, UserError | OSError)
                    logger.warning(f"The model could not be refitted: {error}", exc_info=not expected)
                self.problem, delay = first_line(error), min(2 * delay, _LONGEST_RETRY)
                time.sleep(delay)


def _labels(answers: Answers) -> dict[int, str | None]:
    return {row: entry.label for row, entry in answers.labels.items()}
