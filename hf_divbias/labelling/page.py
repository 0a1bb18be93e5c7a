"""The page for labelling: a Gradio app on the loopback address, which serves no file and reaches no other host."""

import base64
import html
import os
import threading
from collections.abc import Awaitable, Callable
from functools import partial

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # Gradio reads this on import, too.

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response

from hf_divbias.data.images import Stored, encoded, thumbnail
from hf_divbias.errors import UserError, first_line
from hf_divbias.labelling.session import SKIP, Labelling
from hf_divbias.reporting.verdict import estimate_sentences, verdict

_KEYS, _PICTURE_SIDE = "1234567890", 640
_FILE_ROUTES = tuple(f"/gradio_api/{name}" for name in ("file", "upload", "proxy", "stream"))
_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"
_SHORTCUTS = """<script>document.addEventListener("keydown", event => {
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey || event.target.tagName === "INPUT") return;
  document.getElementById("key-" + event.key.toLowerCase())?.click();
});</script>"""
_STYLE = """#row {min-height: 14em} #row p {font-size: 1.25em; white-space: pre-wrap; overflow-wrap: anywhere}
#row img {height: 45vh; max-width: 100%; object-fit: contain; margin: auto} .gradio-container {max-width: 60em}"""


class LabelPage:
    """A running page.

    Attributes:
        finished: It is set when the user presses Finish.
    """

    def __init__(self, labelling: Labelling, port: int | None) -> None:
        self._labelling, self._lock, self.finished = labelling, threading.Lock(), threading.Event()
        self._app, hosts = self._build(), Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
        try:
            self.url: str = self._app.launch(
                server_name="127.0.0.1",
                server_port=port,
                share=False,
                ssr_mode=False,
                mcp_server=False,
                run_history=False,
                enable_monitoring=False,
                quiet=True,
                prevent_thread_lock=True,
                footer_links=[],
                theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
                css=_STYLE,
                head=_SHORTCUTS,
                app_kwargs={"middleware": [hosts, Middleware(BaseHTTPMiddleware, dispatch=_confined)]},
            )[1]
        except OSError as error:
            raise UserError(f"The page cannot listen on the port {port}. Give another with --port.") from error

    def close(self) -> None:
        """Take any open answers into the run, and stop the server."""
        with self._lock:
            self._labelling.finish()
        self._app.close(verbose=False)

    def _build(self) -> gr.Blocks:
        labelling, classes = self._labelling, self._labelling.results.classes
        with gr.Blocks(title="hf_divbias: labelling", analytics_enabled=False) as app:
            progress, row, key = gr.HTML(elem_id="progress"), gr.HTML(elem_id="row"), gr.Textbox(visible="hidden")
            with gr.Row() as choices:
                named = zip(_KEYS, classes, strict=False) if len(classes) <= len(_KEYS) else ()
                buttons = [gr.Button(f"{name} ({own})", variant="primary", elem_id=f"key-{own}") for own, name in named]
                search = gr.Dropdown(
                    classes, value=None, type="index", label="Type to find the class", visible=not buttons
                )
            with gr.Row():
                skip, undo = gr.Button("Skip (s)", elem_id="key-s"), gr.Button("Undo (u)", elem_id="key-u")
                more, finish = gr.Button("Label more", visible=False), gr.Button("Finish", elem_id="finish")
            status = gr.HTML(elem_id="status")
            shown: dict = {
                "outputs": [progress, row, key, status, search, choices, skip, more, undo, finish],
                "show_progress": "hidden",
            }
            for label, button in [*enumerate(buttons), (SKIP, skip)]:
                button.click(partial(self._answer, label), key, **shown)
            search.select(self._answer, [search, key], **shown)
            for button, action in ((undo, labelling.undo), (more, labelling.go_on), (finish, self._finish)):
                button.click(partial(self._after, action), **shown)
            app.load(partial(self._after, lambda: None), **shown)
        return app

    def _answer(self, label: int | None, key: str) -> tuple:
        return self._after(lambda: None if label is None or not key else self._labelling.answer(int(key), label))

    def _finish(self) -> None:
        self._labelling.finish()
        self.finished.set()

    def _after(self, action: Callable[[], None]) -> tuple:
        """Act, and return the new content of the page's parts."""
        with self._lock:
            labelling = self._labelling
            try:
                action()
            except (UserError, OSError) as error:
                raise gr.Error(_as_text(first_line(error)), print_exception=False) from error
            asking, found = labelling.current is not None, verdict(labelling.results, labelling.folder.path)
            if asking:
                row, status = "".join(map(_shown, labelling.inputs())), estimate_sentences(labelling.results)
            else:
                row = _paragraphs(found.headline, f"The model is in {labelling.folder.model()}.")
                status = [*found.quality, *(sentence.replace(":", ".") for sentence in found.advice)]
            live, progress = not self.finished.is_set(), f"<b>{labelling.count} of {labelling.goal} labelled</b>"
            progress = progress if live else f"<b>Finished, with {labelling.count} labels.</b> You can close this page."
            parts = (gr.update(visible=shown) for shown in (asking, asking, live and not asking, live, live))
            return progress, row, str(labelling.current or ""), _paragraphs(*status), None, *parts


async def _confined(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
    """Close Gradio's routes for files, and keep the browser from loading anything from elsewhere."""
    response = Response(status_code=404) if request.url.path.startswith(_FILE_ROUTES) else await respond(request)
    response.headers["Content-Security-Policy"] = _POLICY
    return response


def _shown(value: str | Stored) -> str:
    if isinstance(value, str):
        return _paragraphs(value)
    picture = base64.b64encode(encoded(thumbnail(value, _PICTURE_SIDE), "JPEG")).decode()
    return f'<img src="data:image/jpeg;base64,{picture}" alt="The image to label">'


def _paragraphs(*texts: str) -> str:
    return "".join(f"<p>{_as_text(text)}</p>" for text in texts)


def _as_text(text: str) -> str:
    """Escape HTML, and the marks of Gradio's own templates."""
    return html.escape(text).translate({ord(mark): f"&#{ord(mark)};" for mark in "${}`"})
