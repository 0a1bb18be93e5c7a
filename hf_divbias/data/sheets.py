"""Match a filled sheet of questions to the rows that were asked, whatever a spreadsheet did to their texts.

The column `asked_row` says which row a label is for. The sheet's own texts serve as a check: they may be cut, garbled
or missing, but they must not be those of other rows.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path

from hf_divbias.data.columns import named
from hf_divbias.data.image_files import is_file
from hf_divbias.data.images import Stored
from hf_divbias.data.layout import ASKED, ASKED_IMAGE, Layout
from hf_divbias.data.rows import row_key
from hf_divbias.data.spelling import cell_text, value_key
from hf_divbias.data.table import Table
from hf_divbias.data.writing import guarded, unguarded
from hf_divbias.errors import UserError

logger = logging.getLogger(__name__)

_LEAST_SHARED_WORDS = 0.7
_LOST_LETTERS = re.compile(r"\ufffd|\?{3,}\W+\?{2,}|^\?{3,}")
_FORMULA_ERROR = re.compile(r"#[A-Z/0]+[!?]|Err:\d+")  # What a spreadsheet shows for a text that it tried to compute.

Inputs = tuple[str, ...]
"""A row's one or two texts, or the path of its image."""


@dataclass(frozen=True)
class Question:
    """A row that a sheet may be about.

    Attributes:
        asked_row: Its number in the target.
        target: That target's name.
        number: Its number on a sheet that is known to have been written.
    """

    asked_row: int
    inputs: Inputs
    target: str | None = None
    number: int | None = None


def questions_among(
    numbers: Iterable[int], rows: Iterable[Sequence[str | Stored]], target: str | None = None
) -> list[Question]:
    """Return a target's rows as questions, given their numbers and inputs. Images that lie in no file are left out."""
    cells = ([one if isinstance(one, str) else "" if one["bytes"] else one["path"] for one in row] for row in rows)
    return [Question(number, tuple(own), target) for number, own in zip(numbers, cells, strict=True) if all(own)]


class SheetMatcher:
    """Finds the question that each row of a sheet answers.

    Args:
        questions: All rows of the target, and then the rows of earlier sheets, oldest first.
    """

    def __init__(self, questions: Iterable[Question], layout: Layout) -> None:
        self.layout = layout
        self._by_row: dict[str, list[Question]] = defaultdict(list)
        for question in questions:
            self._by_row[str(question.asked_row)].insert(0, question)

    def restore(self, sheet: Table) -> tuple[Table, list[Question | None]]:
        """Return the sheet with the inputs that were asked, and each row's question. Other rows keep their inputs."""
        found, own = self.match(sheet), self._cells(sheet)
        columns, faults = dict(sheet.columns), dict(sheet.faults)
        for index in (index for index, question in enumerate(found) if not question):
            if any(map(_LOST_LETTERS.search, own[index])):
                faults.setdefault(index, f"the text is garbled, and {ASKED} names no row that this run asked")
        for position, name in enumerate(self._columns(sheet) if any(found) else ()):
            columns[name] = [guarded((q.inputs if q else cells)[position]) for q, cells in zip(found, own, strict=True)]
        if count := sum(not self._is_edit(cells, q.inputs) for q, cells in zip(found, own, strict=True) if q):
            logger.warning(f"{sheet.path}: {count:,} texts are not those that were asked. Their labels go by {ASKED}.")
        if others := [index for index, question in enumerate(found) if not question and any(own[index])]:
            logger.warning(
                f"{sheet.path}: {len(others):,} rows, such as row {sheet.numbers[others[0]]}, are not among those that "
                "this run asked. They are read as they stand."
            )
        return replace(sheet, columns=columns, faults=faults), found

    def match(self, sheet: Table) -> list[Question | None]:
        """Return each row's question, or None. Refuse a sheet whose texts stand beside the wrong `asked_row`."""
        own = self._cells(sheet)
        candidates = [self._by_row.get(_key(cell), []) for cell in sheet.columns[ASKED]]
        numbers = sheet.columns.get("asked_number") or sheet.columns.get("number") or [None] * len(sheet)
        found = [self._best(*row) for row in zip(own, candidates, map(_key, numbers), strict=True)]
        unlike = [i for i, question in enumerate(found) if question and not self._is_edit(own[i], question.inputs)]
        if 2 * len(unlike) <= len(sheet):  # These were typed over. If most differ, the column was translated.
            found = [None if index in unlike else question for index, question in enumerate(found)]
        ours = 2 * sum(map(bool, found)) > len(sheet)  # Or it is another run's sheet, which matches here by chance.
        on_sheet = {self._content(question.inputs) for row in candidates for question in row}
        misplaced = [i for i in range(len(sheet)) if self._is_misplaced(own[i], candidates[i], on_sheet)]
        if misplaced and (ours or 2 * len(misplaced) > len(sheet)):
            what, index = self.layout.modality, misplaced[0]
            raise UserError(
                f"{sheet.path}: in {len(misplaced):,} of the {len(sheet):,} rows, first in row {sheet.numbers[index]}, "
                f"the {what} is not that of the row that {ASKED} names, but another row's. Was one column sorted or "
                f"moved alone? If each label fits the {what} beside it, delete the column {ASKED}. If the labels were "
                f"given before the change, delete the column {self._columns(sheet)[0]!r}."
            )
        return found if ours else [None] * len(sheet)

    def is_intact(self, sheet: Table) -> bool:
        """Say whether each row holds at most its question's inputs, so that no answer can hide among them."""
        pairs = zip(self.match(sheet), self._cells(sheet), strict=True)
        return all(question and self._resembles(cells, question.inputs) for question, cells in pairs)

    def is_about(self, sheet: Table, asked: Sequence[Inputs | None]) -> list[bool]:
        """Say for each row whether it holds what is left of these inputs, and not those of another question."""

        def fits(cells: Inputs, inputs: Inputs) -> bool:
            if cells == inputs or not any(cells):
                return True
            another = _plain(cells) != _plain(inputs) and _plain(cells) in self._known
            return bool(inputs) and not another and self._is_edit(cells, inputs)

        return [own is not None and fits(cells, own) for cells, own in zip(self._cells(sheet), asked, strict=True)]

    def _best(self, cells: Inputs, candidates: Sequence[Question], number: str) -> Question | None:
        """Prefer equal inputs, then similar ones. A question with the same number on its sheet needs neither."""

        def evidence(question: Question) -> tuple[bool, bool, bool]:
            equal = self._content(cells) == self._content(question.inputs)
            return equal, self._resembles(cells, question.inputs), str(question.number) == number

        best = max(candidates, key=evidence, default=None)
        return best if best and any(evidence(best)) else None

    def _is_edit(self, cells: Inputs, asked: Inputs) -> bool:
        """Say whether the cells are damaged or slightly corrected inputs, rather than different ones."""
        if self._resembles(cells, asked) or any(map(_LOST_LETTERS.search, cells)):
            return True
        given, wanted = (" ".join(_plain(inputs)).split() for inputs in (cells, asked))
        return SequenceMatcher(None, given, wanted, autojunk=False).ratio() >= _LEAST_SHARED_WORDS

    def _resembles(self, cells: Inputs, asked: Inputs) -> bool:
        """Say whether the cells can be what is left of the inputs after letters were lost or replaced."""
        if self.layout.modality == "image":
            given, wanted = Path(cells[0].replace("\\", "/")), Path(asked[0])
            both = is_file(given) and is_file(wanted)
            return self._content(cells) == self._content(asked) if both else given.name in ("", wanted.name)
        return all(_is_subsequence(self._readable(a, b), b) for a, b in zip(_plain(cells), _plain(asked), strict=True))

    def _readable(self, text: str, asked: str) -> str:
        """Leave out what stands in for lost letters: question marks, and characters that no target row has."""
        text = text.rstrip(".…").replace("?", "")
        return text if asked.isascii() else "".join(filter(self._alphabet.__contains__, text))

    def _is_misplaced(self, cells: Inputs, candidates: Sequence[Question], on_sheet: set[Inputs]) -> bool:
        """Say whether the cells are another row's inputs, or the beginning of another text on the sheet."""
        content = self._content(cells)
        if not candidates or any(_begins(self._content(question.inputs), content) for question in candidates):
            return False
        unlike = not any(self._resembles(cells, question.inputs) for question in candidates)
        return content in self._known or (unlike and any(_begins(other, content) for other in on_sheet))

    def _content(self, inputs: Inputs) -> Inputs:
        """Return what is the same for equal inputs: texts in lower case, or the id of an image file."""
        if self.layout.modality == "image" and is_file(Path(inputs[0])):
            return (str(row_key([{"bytes": None, "path": inputs[0]}])),)
        return _plain(inputs)

    @cached_property
    def _known(self) -> set[Inputs]:
        return {_plain(question.inputs) for row in self._by_row.values() for question in row}

    @cached_property
    def _alphabet(self) -> set[str]:
        return {*map(chr, range(128))}.union(*("".join(inputs) for inputs in self._known))

    def _columns(self, sheet: Table) -> list[str]:
        if ASKED_IMAGE in sheet.columns:
            return [ASKED_IMAGE]
        return [named(name, list(sheet.columns)) or name for name in self.layout.inputs]

    def _cells(self, sheet: Table) -> list[Inputs]:
        columns = [sheet.columns.get(name, [None] * len(sheet)) for name in self._columns(sheet)]
        texts = [[unguarded(cell_text(cell)).strip() for cell in cells] for cells in columns]
        return [tuple("" if _FORMULA_ERROR.fullmatch(one) else one for one in row) for row in zip(*texts, strict=True)]


def _key(cell: object) -> str:
    return value_key(cell_text(cell))


def _plain(inputs: Inputs) -> Inputs:
    return tuple(" ".join(text.casefold().split()) for text in inputs)


def _begins(whole: Inputs, start: Inputs) -> bool:
    return all(map(str.startswith, whole, start))


def _is_subsequence(part: str, whole: str) -> bool:
    letters = iter(whole)
    return all(letter in letters for letter in part)
