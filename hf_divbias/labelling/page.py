"""The page for labelling, from its start to its end."""

import logging
import threading
from collections.abc import Callable

from hf_divbias.errors import UserError
from hf_divbias.labelling.notebook import remote_advice, show_in_notebook
from hf_divbias.labelling.server import HOST, Server
from hf_divbias.labelling.session import Labelling
from hf_divbias.labelling.site import LabelSite

logger = logging.getLogger(__name__)


class LabelPage:
    """A running page. A notebook shows it at once.

    Args:
        begin: Prepares the labelling. It is called once the port is known to be free.

    Attributes:
        url: Its address. Whoever has it can read the rows and change the labels.
        advice: How to reach it from another machine.
        finished: It is set once the model has all answers, after Finish or `close`.
    """

    def __init__(self, begin: Callable[[], Labelling], port: int | None) -> None:
        self._server = server = Server.on(port)
        try:
            self._labelling = begin()
        except BaseException:
            server.close()
            raise
        self.url, self.advice = f"http://{HOST}:{server.port}{server.path}", remote_advice(server.port, server.path)
        self.finished, self._pressed, self._awaited = threading.Event(), threading.Event(), False
        self._site = LabelSite(self._labelling, self._on_finish)
        server.start(self._site)
        self._labelling.refit_in_background()
        show_in_notebook(server.port, server.path)

    def wait(self) -> None:
        """Wait for Finish or Ctrl-C, and `close`. The last fit runs in this thread, so that Ctrl-C abandons it."""
        self._awaited = True
        try:
            while not self.finished.is_set() and self._is_pressed():
                self._try_to_finish()
            self.close()
        finally:
            self._shut()

    def close(self) -> None:
        """Take all answers into the model, as Finish does, and stop the server."""
        try:
            self._finish()
            self._site.show_last_screen()
        finally:
            self._shut()

    def __repr__(self) -> str:
        return f"LabelPage({self.url!r})"

    def _on_finish(self) -> None:
        self._labelling.stop()
        self._pressed.set()
        if not self._awaited:
            threading.Thread(target=self._try_to_finish, name="hf_divbias finish", daemon=True).start()

    def _is_pressed(self) -> bool:
        try:
            while not self._pressed.wait(0.5):  # On Windows, Ctrl-C does not end a wait without a limit.
                pass
        except KeyboardInterrupt:
            logger.info("\nTaking the answers into the model. Press Ctrl-C again to abandon that.")
            return False
        return True

    def _try_to_finish(self) -> None:
        """After a failure that the user can mend, the page says why, and Finish can be pressed again."""
        self._pressed.clear()
        try:
            self._finish()
        except (UserError, OSError) as error:
            logger.warning(f"The model could not be finished: {error}")

    def _finish(self) -> None:
        try:
            self._labelling.finish()
        except KeyboardInterrupt as error:
            error.add_note("The answers are stored. select or label takes them into the model.")
            raise
        self.finished.set()

    def _shut(self) -> None:
        self._labelling.abandon()
        self._server.close()
