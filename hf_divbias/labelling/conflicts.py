"""Different answers for one row. In one call none of them has the last word; against the ledger, the new one has."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hf_divbias.data.images import Stored
from hf_divbias.errors import UserError, listing
from hf_divbias.storage.ledger import Entry, Event

logger = logging.getLogger(__name__)

_LISTED, _EXCERPT = 20, 50


@dataclass(frozen=True)
class Answer:
    """A row of a labelled table, before anything is stored.

    Attributes:
        entry: What the ledger is to hold, but for the inputs.
        where: Its file, and its number there.
        returned: Whether it comes from a table that `labels` wrote. If the ledger has it, it is no new answer.
    """

    entry: Entry
    inputs: Sequence[str | Stored]
    where: str
    returned: bool = False

    @property
    def excerpt(self) -> str:
        """The start of its texts, or the path of its image."""
        parts = (_start(one) if isinstance(one, str) else one["path"] or "an image" for one in self.inputs)
        return " / ".join(parts) or "a row with no stored inputs"


def refuse_conflicts(answers: Sequence[Answer]) -> None:
    """Stop if these answers give a row more than one label."""
    if conflicts := _conflicts(answers):
        raise UserError(
            f"{listing(f'{_rows(len(conflicts))} given different labels:', list(conflicts.values()), _LISTED)}\n"
            "Nothing was changed. Keep one label for each row, or give the file that is right afterwards, in a select "
            "of its own. --skip_bad_rows leaves these rows out."
        )


def without_conflicts(answers: Sequence[Answer]) -> list[Answer]:
    """Reject all answers for the rows that they give more than one label, and list those rows."""
    if conflicts := _conflicts(answers):
        heading = f"{_rows(len(conflicts))} given different labels, and left out:"
        logger.warning(listing(heading, list(conflicts.values()), _LISTED))
    skips = {row: {"event": Event.SKIP, "label": None, "reason": line} for row, line in conflicts.items()}
    return [replace(one, entry=one.entry.model_copy(update=skips.get(one.entry.row))) for one in answers]


def list_corrections(answers: Sequence[Answer], stored: Mapping[int, Entry]) -> None:
    """List the answers that replace another label in the ledger."""
    lines = {
        row: f"{answer.where}: {answer.excerpt} is now {answer.entry.label!r}, and was {old.label!r} ({old.source})"
        for row, (answer, *_) in _by_row(answers).items()
        if (old := stored.get(row)) and old.label != answer.entry.label
    }
    if lines:
        logger.warning(listing(f"{_rows(len(lines))} given a new label, which counts:", list(lines.values()), _LISTED))


def _conflicts(answers: Sequence[Answer]) -> dict[int | None, str]:
    """Return a line for each row that has several labels, with the first place of each label."""
    lines: dict[int | None, str] = {}
    for row, own in _by_row(answers).items():
        places: dict[str | None, str] = {}
        for answer in own:
            places.setdefault(answer.entry.label, answer.where)
        if len(places) > 1:
            lines[row] = f"{own[0].excerpt} is " + " and ".join(f"{name!r} ({at})" for name, at in places.items())
    return lines


def _by_row(answers: Sequence[Answer]) -> dict[int, list[Answer]]:
    found = defaultdict(list)
    for answer in answers:
        if answer.entry.event == Event.LABEL and answer.entry.row is not None:
            found[answer.entry.row].append(answer)
    return found


def _rows(count: int) -> str:
    return "1 row is" if count == 1 else f"{count:,} rows are"


def _start(text: str) -> str:
    text = " ".join(text.split())
    return repr(text if len(text) <= _EXCERPT else f"{text[:_EXCERPT]}…")
