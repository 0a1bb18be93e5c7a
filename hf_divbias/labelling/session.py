"""Labelling one row at a time, with a refit after each round. The page only shows this."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress

import numpy as np

from hf_divbias.data.files import Data
from hf_divbias.data.images import Stored
from hf_divbias.data.rows import stored_rows
from hf_divbias.disk import write_text
from hf_divbias.run import rounds
from hf_divbias.run.state import RunState
from hf_divbias.storage.results import Results

SKIP = -1


class Labelling:
    """Each answer is on disk before the next row is shown, in `answers.jsonl`, until a refit takes it into the run.

    A line has a row's key and its class index: -1 for a skipped row, and null for an answer that was taken back.

    Args:
        working: Locks the run, and gives its state.
        rows: Labels are asked until their number reaches a multiple of this.
    """

    def __init__(
        self,
        working: Callable[[], AbstractContextManager[RunState]],
        target: Data | None,
        reading: Mapping[str, object],
        rows: int,
        round_size: int,
    ) -> None:
        self._working, self._rows, self._round_size = working, rows, round_size
        with working() as run:
            self._target, self._keys = rounds.read_target(run, target, reading)
            self._log, self._inputs, self.folder = run.folder.answers, run.layout.inputs, run.folder.path
            self._take_stock(run)
        lines = self._log.read_bytes().split(b"\n")[:-1] if self._log.exists() else []  # A kill may cut the last one.
        self._pending: dict[int, int | None] = {line["row"]: line["label"] for line in map(json.loads, lines)}
        self._queue: list[int] = []
        self._history: list[int] = []
        self.go_on()

    @property
    def count(self) -> int:
        """The number of labelled rows, those that await the refit among them."""
        given = {key for key, label in self._pending.items() if label not in (None, SKIP)}
        return len((self._labelled - self._pending.keys()) | given)

    @property
    def current(self) -> int | None:
        """The key of the row to show, or None at the end."""
        return self._queue[0] if self._queue else None

    def inputs(self) -> list[str | Stored]:
        """Return the texts or the image of the current row."""
        return stored_rows(self._target.rows, self._inputs, [int(np.argmax(self._keys == self.current))])[0]

    def answer(self, key: int, label: int) -> None:
        """Store a class index, or `SKIP`. One for an earlier row, as a double click gives, is no answer."""
        if key == self.current and SKIP <= label < len(self.results.classes):
            self._note(key, label)
            self._history.append(self._queue.pop(0))
            if not self._queue or self.count >= self.goal:
                self._next_round()

    def undo(self) -> None:
        """Take the latest answer back, and show its row again."""
        if self._history:
            self._note(self._history[-1], None)
            self._queue.insert(0, self._history.pop())

    def go_on(self) -> None:
        """Ask for more labels."""
        self.goal = (self.count // self._rows + 1) * self._rows
        self._next_round()

    def finish(self) -> None:
        """Take all answers into the run, and ask no more."""
        self.goal = self.count
        self._next_round()

    def _note(self, key: int, label: int | None) -> None:
        with self._log.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"row": key, "label": label}) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self._pending[key] = label

    def _next_round(self) -> None:
        skipped = {key: SKIP for key, label in self._pending.items() if label == SKIP}
        changes = {key: None if label == SKIP else label for key, label in self._pending.items()}
        changes = {key: label for key, label in changes.items() if label is not None or key in self._labelled}
        # Answers for the rows of another target stay in the log.
        waiting = {key: label for key, label in changes.items() if label is not None and key not in self._keys}
        with self._working() as run:
            if changes.keys() - waiting.keys():
                rounds.select_by_keys(run, self._target, self._keys, changes)
            self._take_stock(run)
            self._pending, self._queue = {**skipped, **waiting}, []
            lines = (json.dumps({"row": key, "label": label}) + "\n" for key, label in self._pending.items())
            write_text(self._log, "".join(lines))
            if wanted := min(self._round_size - self.count % self._round_size, max(0, self.goal - self.count)):
                with suppress(rounds.NothingToAskError):
                    self._queue = self._keys[rounds.query(run, self._target, self._keys, wanted, skipped)].tolist()

    def _take_stock(self, run: RunState) -> None:
        self.results: Results = run.results
        self._labelled: set[int] = {*own.keys.tolist()} if (own := run.rows.splits.get("selection")) else set()
