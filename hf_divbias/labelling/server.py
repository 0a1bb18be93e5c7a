"""A small web server on the loopback address. It answers only under a secret path, and only to its own page."""

import errno
import hmac
import json
import os
import secrets
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Self
from urllib.parse import urlsplit

from hf_divbias.coercion import coerce, require_range
from hf_divbias.errors import UserError, first_line

HOST = "127.0.0.1"

_USUAL_PORTS = range(7860, 7960)
_MOST_BYTES = 2**20
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Reply:
    """The answer to a request."""

    body: bytes
    kind: str
    status: HTTPStatus = HTTPStatus.OK

    @classmethod
    def json(cls, value: object) -> Self:
        """Return a value as JSON."""
        return cls(json.dumps(value).encode(), "application/json")

    @classmethod
    def refusal(cls, status: HTTPStatus, text: str) -> Self:
        """Return a failure, with a sentence for the user."""
        return cls(text.encode(errors="replace"), "text/plain; charset=utf-8", status)


Site = Callable[[str, bytes | None], Reply]
"""It is given a request's path below the secret, and its body if it is a POST."""


class Server(ThreadingTCPServer):
    """Listens from the start, so that a bad port is refused before any long work, and answers after `start`."""

    daemon_threads, request_queue_size = True, 64
    allow_reuse_address = os.name != "nt"  # On Windows it would share a port that is in use.
    site: Site

    def __init__(self, port: int) -> None:
        super().__init__((HOST, port), _Handler)
        self.port, self.path = self.server_address[1], f"/{secrets.token_hex(16)}/"
        self._thread = threading.Thread(target=self.serve_forever, args=(0.1,), name="hf_divbias page", daemon=True)

    @classmethod
    def on(cls, port: int | None) -> Self:
        """Listen on this port, or else on the first free one of the usual ones."""
        if port is not None:
            require_range("port", port := coerce("port", port, int), 0, 65535)
        for candidate in [*_USUAL_PORTS, 0] if port is None else [port]:
            try:
                return cls(candidate)
            except OSError as error:
                reason = "it is in use" if error.errno == errno.EADDRINUSE else first_line(error)
        raise UserError(f"The page cannot listen on the port {candidate}: {reason}. Give another with --port.")

    def start(self, site: Site) -> None:
        """Answer requests, in other threads."""
        self.site = site
        self._thread.start()

    def close(self) -> None:
        """Stop, and free the port."""
        if self._thread.is_alive():
            self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # A tab that was closed is no error.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout, disable_nagle_algorithm = 30, True

    def do_GET(self) -> None:
        self._send(self._refusal() or self._reply(None))

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if length.isdecimal() and int(length) <= _MOST_BYTES:
            body = self.rfile.read(int(length))
            self._send(self._refusal() or self._reply(body))
        else:
            self._send(Reply.refusal(HTTPStatus.BAD_REQUEST, "The request is too long, or does not give its length."))

    def log_message(self, *arguments: Any) -> None:
        """Log nothing: every path holds the secret."""

    def _refusal(self) -> Reply | None:
        own = self.server.path
        if not hmac.compare_digest(self.path[: len(own)].encode(), own.encode()):
            text = "Open the whole address that hf-divbias label printed, to its last slash. It is new at each start."
            return Reply.refusal(HTTPStatus.FORBIDDEN, text)
        if not self._is_from_own_page():
            return Reply.refusal(HTTPStatus.FORBIDDEN, "Other pages may not use this one.")
        return None

    def _is_from_own_page(self) -> bool:
        """A proxy may rewrite `Host`. The browser's own word, which no script can set, then settles it."""
        origin = self.headers.get("Origin")
        if origin is None or self.headers.get("Sec-Fetch-Site") == "same-origin":
            return True
        return origin.partition("://")[2] in (self.headers.get("Host"), self.headers.get("X-Forwarded-Host"))

    def _reply(self, body: bytes | None) -> Reply:
        try:
            return self.server.site(urlsplit(self.path).path.removeprefix(self.server.path), body)
        except (UserError, OSError) as error:
            return Reply.refusal(HTTPStatus.INTERNAL_SERVER_ERROR, first_line(error))

    def _send(self, reply: Reply) -> None:
        self.send_response(reply.status)
        for name, value in (_HEADERS | {"Content-Type": reply.kind, "Content-Length": str(len(reply.body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.body)
