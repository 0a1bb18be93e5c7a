"""The page's first question: should the cues that the model leans on matter?"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from hf_divbias.auditing.records import Shortcut
from hf_divbias.errors import UserError, first_line
from hf_divbias.reporting.diagnosis import cue_name

logger = logging.getLogger(__name__)

_PICTURES = 4


class CueQuestions:
    """Holds the questions, and their answers until the thread that fits takes them into the model.

    Args:
        apply: Takes, by the findings' numbers, whether each should matter.

    Attributes:
        asked: The findings that have no answer yet.
        pending: The answers that the model lacks.
        problem: Why it could not take them, if so.
    """

    def __init__(self, asked: Sequence[Shortcut], apply: Callable[[Mapping[int, bool]], None]) -> None:
        self.asked, self._apply = list(asked), apply
        self.pending: dict[int, bool] = {}
        self.problem: str | None = None

    def answer(self, ignored: Collection[int]) -> None:
        """Say which findings should not matter. The others should."""
        self.pending = {found.number: found.number not in ignored for found in self.asked}
        self.asked = []

    def apply(self) -> None:
        """Repair the model, if answers wait. After a failure the labelling goes on, and the next page asks again."""
        if not self.pending:
            return
        try:
            self._apply(self.pending)
        except UserError as error:
            self.problem = f"The model could not be made blind to the cues. {first_line(error)}"
            logger.warning(self.problem)
        self.pending = {}

    def shown(self) -> list[dict[str, Any]]:
        """Return what the page shows of each."""
        return [
            {
                "number": found.number,
                "title": f"{cue_name(found)} → {found.class_name}",
                "evidence": _evidence(found),
                "pictures": [one.picture for one in found.examples[:_PICTURES] if one.picture],
                "pieces": next((text for one in found.examples for text in one.texts if len(text) > 1), []),
            }
            for found in self.asked
        ]


def _evidence(found: Shortcut) -> str:
    text = f"In {found.tie.in_class:.0%} of that class's training rows, and {found.tie.elsewhere:.0%} of the others."
    text += " It is the bright part of each picture." * (found.kind == "region")
    return text + " It misleads in the target rows." * (found.status == "shown")
