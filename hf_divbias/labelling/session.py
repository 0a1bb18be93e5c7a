"""Labelling one row at a time, with a refit after each round. The page only shows this."""

from collections.abc import Callable

from hf_divbias.data.images import Stored
from hf_divbias.labelling.answers import target_entry
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.ledger import Entry, Event
from hf_divbias.storage.results import Results
from hf_divbias.storage.target import Target

SKIP = -1

_SOURCE = "page"


class Labelling:
    """Each answer is in the ledger before the next row is shown. Others may write to the ledger meanwhile.

    Args:
        next_round: Fits the run to the ledger. Returns its results, and up to so many indices of rows to ask.
        rows: Labels are asked until their number reaches a multiple of this.
        round_size: The model is refitted whenever their number reaches a multiple of this.
    """

    def __init__(
        self,
        folder: RunFolder,
        target: Target,
        next_round: Callable[[int], tuple[Results, list[int]]],
        rows: int,
        round_size: int,
    ) -> None:
        self.folder, self._target, self._next_round = folder, target, next_round
        self._rows, self._round_size = rows, round_size
        self._queue: list[int] = []
        self._given: list[tuple[int, Entry]] = []
        self.go_on()

    @property
    def count(self) -> int:
        """The number of labelled rows, those that await the refit among them."""
        return len(self.folder.ledger.read().labels)

    @property
    def current(self) -> int | None:
        """The id of the row to show, or None at the end."""
        return self._target.index.ids[self._queue[0]] if self._queue else None

    def inputs(self) -> list[str | Stored]:
        """Return the texts or the image of the current row."""
        return self._target.inputs(self._queue[:1])[0]

    def answer(self, row: int, label: int) -> None:
        """Store a class index, or `SKIP`. One for an earlier row, as a double click gives, is no answer."""
        if row != self.current or not SKIP <= label < len(self.results.classes):
            return
        answer = (
            {"event": Event.SKIP} if label == SKIP else {"event": Event.LABEL, "label": self.results.classes[label]}
        )
        entry = target_entry(self.folder, self._target, self._queue[0], source=_SOURCE, **answer)
        self.folder.append([entry])
        self._given.append((self._queue.pop(0), entry))
        answered = set(self.folder.ledger.read().answered)
        self._queue = [index for index in self._queue if self._target.index.ids[index] not in answered]
        if not self._queue or self.count >= self.goal:
            self._refit()

    def undo(self) -> None:
        """Take this page's latest answer back, and show its row again."""
        if self._given:
            index, entry = self._given[-1]
            self.folder.append([Entry(event=Event.UNDO, source=_SOURCE, row=entry.row, undoes=entry.time)])
            self._queue = [index, *(other for other in self._queue if other != index)]
            self._given.pop()

    def go_on(self) -> None:
        """Ask for more labels."""
        self.goal = (self.count // self._rows + 1) * self._rows
        self._refit()

    def finish(self) -> None:
        """Take all answers into the model, and ask no more."""
        self.goal = self.count
        self._refit()

    def _refit(self) -> None:
        count = self.count
        self.results, self._queue = self._next_round(
            min(self._round_size - count % self._round_size, self.goal - count)
        )
