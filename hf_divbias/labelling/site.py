"""The page's requests: its files, its pictures, and the exchange of actions for the new state."""

import re
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from importlib.resources import files
from typing import Literal

from pydantic import BaseModel, ValidationError

from hf_divbias.data.images import encoded, thumbnail
from hf_divbias.labelling.screen import Screen
from hf_divbias.labelling.server import Reply
from hf_divbias.labelling.session import SKIP, Labelling, Phase, RefusedError

_FILES = {
    "": ("page.html", "text/html"),
    "page.css": ("page.css", "text/css"),
    **{name: (name, "text/javascript") for name in ("page.js", "link.js", "search.js", "naming.js", "cues.js")},
}
_PICTURE_SIDES = {"picture": 1024, "thumbnail": 128}
_SMALL_SIDE = 256  # Smaller pictures are enlarged, which would show a JPEG's artefacts.
_FAREWELL = 2.0  # Seconds to wait for an open page to fetch its last screen.


class _Action(BaseModel):
    number: int  # It rises within a tab, so that an action which is sent again is done once.
    kind: Literal["answer", "undo", "more", "finish", "ignore"]
    row: int = 0
    label: int | str = SKIP
    findings: list[int] = []


class _Exchange(BaseModel):
    tab: str
    actions: list[_Action]


class LabelSite:
    """Answers the requests of the page for one `Labelling`.

    Args:
        on_finish: It is called when the user presses Finish, and must return at once.
    """

    def __init__(self, labelling: Labelling, on_finish: Callable[[], None]) -> None:
        self._labelling, self._on_finish, self._screen = labelling, on_finish, Screen(labelling)
        self._done: dict[str, int] = {}
        self._last_exchange, self._told = -_FAREWELL, threading.Event()

    def __call__(self, path: str, body: bytes | None) -> Reply:
        if body is not None and path == "exchange":
            return self._exchange(body)
        if path in _FILES:
            name, kind = _FILES[path]
            return Reply((files(__package__) / "static" / name).read_bytes(), f"{kind}; charset=utf-8")
        if path == "answers":
            with self._labelling.lock:
                return Reply.json(self._screen.answers())
        if path == "cues":
            with self._labelling.lock:
                return Reply.json({"cues": self._labelling.cues.shown()})
        found = re.fullmatch(r"(picture|thumbnail)/(-?[0-9]{1,20})", path)
        picture = found and self._picture(int(found[2]), _PICTURE_SIDES[found[1]])
        return picture or Reply.refusal(HTTPStatus.NOT_FOUND, "There is no such page.")

    def show_last_screen(self) -> None:
        """Wait a moment for a page that is open to learn that the labelling is finished."""
        if time.monotonic() - self._last_exchange < _FAREWELL:
            self._told.wait(_FAREWELL)

    def _exchange(self, body: bytes) -> Reply:
        """Do the actions in order. After a failure to write, the page sends them again; a refused one is dropped."""
        try:
            sent = _Exchange.model_validate_json(body)
        except ValidationError:
            return Reply.refusal(HTTPStatus.BAD_REQUEST, "The request is not one of the page's.")
        with self._labelling.lock:
            refused = None
            for action in sent.actions:
                if action.number > self._done.get(sent.tab, -1):
                    refused = self._refusal_of(action) or refused
                    self._done[sent.tab] = action.number
            state, self._last_exchange = self._screen.state(), time.monotonic()
        self._labelling.wake()
        if state["phase"] == Phase.FINISHED:
            self._told.set()
        return Reply.json(state | {"refused": refused})

    def _refusal_of(self, action: _Action) -> str | None:
        labelling = self._labelling
        deeds = {
            "answer": lambda: labelling.answer(action.row, action.label),
            "undo": lambda: labelling.undo(action.row),
            "ignore": lambda: labelling.ignore(action.findings),
            "more": labelling.go_on,
            "finish": self._on_finish,
        }
        try:
            deeds[action.kind]()
        except RefusedError as error:
            return str(error)
        return None

    def _picture(self, row: int, side: int) -> Reply | None:
        stored = next(iter(self._labelling.inputs(row)), None)
        if not isinstance(stored, dict):
            return None
        image = thumbnail(stored, side)
        kind = "PNG" if max(image.size) < _SMALL_SIDE else "JPEG"
        return Reply(encoded(image, kind), f"image/{kind.lower()}")
