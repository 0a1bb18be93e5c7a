"""What the page shows, as JSON values. Row ids are sent as text, since JavaScript's numbers would round them."""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from hf_divbias.labelling.session import SKIP, Labelling
from hf_divbias.reporting.standing import Figure, Outcome
from hf_divbias.reporting.verdict import Verdict, verdict
from hf_divbias.storage.ledger import Entry, Event
from hf_divbias.storage.results import Results

_DIGITS = "1234567890"
_MOST_QUEUED, _MOST_UNDOABLE, _MOST_LISTED = 16, 16, 1000


def class_keys(classes: Sequence[str]) -> list[str] | None:
    """Return each class's key, or None if they are too many. A class that is named by a digit gets that digit."""
    if len(classes) > len(_DIGITS):
        return None
    matches = (re.fullmatch(r"\D*([0-9])\D*", name) for name in classes)
    keys = [found[1] for found in takewhile(bool, matches) if found]  # Such as LABEL_0 and LABEL_1, or "1 star".
    rest = classes[len(keys) :]  # Such as a class that was added to those.
    if not 1 < len(keys) == len({*keys} - {*rest}):
        keys, rest = [], classes
    free = (digit for digit in _DIGITS if digit not in (*keys, *rest))
    return keys + [name if name in [*_DIGITS] else next(free) for name in rest]


class Screen:
    """Describes a `Labelling`. Hold its lock around each call."""

    def __init__(self, labelling: Labelling) -> None:
        self._labelling = labelling
        self._texts: dict[int, list[str]] = {}
        self._judged: tuple[Results, dict[str, Any]] | None = None

    def state(self) -> dict[str, Any]:
        """Return all that the page needs to go on by itself for a few rows, forwards or backwards."""
        labelling, classes = self._labelling, self._labelling.classes
        facts = ("phase", "count", "goal", "rows", "round_size", "refitting", "fitted", "held", "problem", "progress")
        queue = labelling.queue
        return {name: getattr(labelling, name) for name in facts} | {
            "run": labelling.folder.path.resolve().name,
            "target": _short(labelling.target.index.name),
            "earlier": len(labelling.answers.labels) - labelling.count,
            "model": str(labelling.folder.model()),
            "classes": classes,
            "keys": class_keys(classes),
            "pictures": labelling.modality == "image",
            "columns": labelling.target.index.inputs,
            "queue": [self._row(row, []) for row in queue[:_MOST_QUEUED]],
            "exhausted": labelling.exhausted and len(queue) <= _MOST_QUEUED,
            "given": [self._given(entry) for entry in labelling.undoable()[-_MOST_UNDOABLE:]],
            "asks_cues": bool(labelling.cues.asked),
            "repairing": not all(labelling.cues.pending.values()),
            "cue_problem": labelling.cues.problem,
            "verdict": self._verdict(),
        }

    def answers(self) -> dict[str, Any]:
        """Return the latest of the rows that are labelled or skipped, newest first, and how many there are."""
        history = self._labelling.answers.history
        usable = [(row, own) for row, own in history.items() if row is not None and not own[-1].reason]
        latest = sorted(usable, key=lambda item: item[1][-1].time)[::-1][:_MOST_LISTED]
        return {"rows": [self._row(*item) for item in latest if self._labelling.inputs(item[0])], "total": len(usable)}

    def _row(self, row: int, history: Sequence[Entry]) -> dict[str, Any]:
        if row not in self._texts:
            self._texts[row] = [value for value in self._labelling.inputs(row) if isinstance(value, str)]
        return {"id": str(row), "texts": self._texts[row], "answer": self._answer(history)}

    def _given(self, entry: Entry) -> dict[str, Any]:
        """Return an answer, with its row as it would be after an undo."""
        assert entry.row is not None
        history = self._labelling.answers.history.get(entry.row, [])
        before = [earlier for earlier in history if earlier.time < entry.time]
        return {"row": self._row(entry.row, before), "label": self._answer([entry])}

    def _answer(self, history: Sequence[Entry]) -> int | str | None:
        labels = [str(entry.label) for entry in history if entry.event == Event.LABEL]
        return labels[-1] if labels else SKIP if history else None

    def _verdict(self) -> dict[str, Any]:
        results = self._labelling.results
        if self._judged is None or self._judged[0] is not results:
            self._judged = results, _stated(verdict(results, self._labelling.folder.path))
        return self._judged[1]


def _short(target: str) -> str:
    """Return a file's name without its folders. Rows that came in no file have a name such as `<target>`."""
    return "rows from Python" if target.startswith("<") else Path(target).name or target


def _stated(found: Verdict) -> dict[str, Any]:
    """Return a verdict's words and figures. The page adds none of its own."""
    figures: dict[str, Figure | None] = {}
    if standing := found.standing:
        compared = {"Before": standing.before, "After": standing.after, "Gain": standing.gain}
        figures = compared if standing.before and found.outcome != Outcome.UNCHANGED else {"This model": standing.after}
    return {
        "headline": found.headline,
        "basis": standing.basis if standing else "",
        "figures": [_figure(name, figure) for name, figure in figures.items() if figure],
        "notes": [text for text in (" ".join(found.notes), found.source_loss) if text],
        "advice": found.advice,
        "warning": f"{found.advice} They are listed under Answers." * found.labels_look_wrong,
        "step": found.step.text if found.step else "",
        "command": "".join(found.commands),
    }


def _figure(name: str, figure: Figure) -> dict[str, str]:
    unit = figure.text.removeprefix(figure.number)
    return {"name": name, "number": figure.number, "unit": unit, "interval": figure.interval}
