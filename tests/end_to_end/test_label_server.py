"""The server of the labelling page: who may reach it, and how a notebook does."""

import http.client
import json
import socket
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from hf_divbias.cli import main
from hf_divbias.labelling.notebook import frame
from hf_divbias.storage.ledger import Ledger
from tests.end_to_end.label_pages import (
    READING,
)


def fetch(url, body=None, **headers):
    parts = urlsplit(url)
    with closing(http.client.HTTPConnection(parts.netloc)) as connection:
        connection.request("POST" if body else "GET", parts.path, body, headers)
        reply = connection.getresponse()
        return reply.status, reply.getheaders(), reply.read()


@contextmanager
def hub(prefix, port, notebook):
    """Serve a notebook's HTML and, as a hub's proxy does, the page under a prefix. The page sees another host."""

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = 200, [("Content-Type", "text/html")], notebook.encode()
            if self.path.startswith(prefix):
                sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                passed = {name: value for name, value in self.headers.items() if name != "Host"}
                status, headers, body = fetch(
                    f"http://127.0.0.1:{port}{self.path.removeprefix(prefix)}", sent, **passed
                )
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def test_the_rows_need_the_secret_and_no_other_page_can_answer(page, run, serve):
    served = serve(run)
    own, exchange = urlsplit(served.url), f"{served.url}exchange"
    status, _, body = fetch(exchange, '{"tab": "a", "actions": []}')
    action = {"number": 0, "kind": "answer", "row": json.loads(body)["queue"][0]["id"], "label": 1}
    sent = json.dumps({"tab": "a", "actions": [action]})
    for path in ("/", "/exchange", "/answers", f"/{'0' * 32}/exchange"):
        assert fetch(f"http://{own.netloc}{path}")[0] == fetch(f"http://{own.netloc}{path}", sent)[0] == 403
    assert fetch(exchange, sent, Origin="null")[0] == 403
    assert [fetch(served.url + path)[0] for path in ("../results.json", "picture/1")] == [404, 404]
    assert fetch(exchange, "{")[0] == 400
    with hub("/unused", own.port, "<p>Another page</p>") as other:  # It even knows the secret.
        page.goto(other)
        post = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).catch(() => {})"
        page.evaluate(post, [exchange, sent])
    assert not Ledger(run.path / "ledger.jsonl").entries()
    assert status == fetch(exchange, sent, Origin=f"http://{own.netloc}")[0] == 200
    assert len(Ledger(run.path / "ledger.jsonl").entries()) == 1


def test_a_notebooks_frame_works_behind_a_hubs_proxy(page, run, serve, monkeypatch):
    own = urlsplit(serve(run).url)
    assert f"ssh -L {own.port}:127.0.0.1:{own.port}" in frame(own.port, own.path)
    monkeypatch.setenv("JUPYTERHUB_SERVICE_PREFIX", "/user/me/")
    with hub(f"/user/me/proxy/{own.port}", own.port, frame(own.port, own.path)) as notebook:
        page.goto(notebook)
        expect(page.locator("body")).to_contain_text("jupyter-server-proxy")
        inner = page.frame_locator("iframe")
        inner.locator("#row").click()
        page.wait_for_timeout(READING)
        page.keyboard.press("1")
        expect(inner.locator("#progress")).to_have_text("1 of 32 labelled")
        expect(inner.locator("body")).to_have_attribute("data-unsaved", "0")
        assert page.frames[1].url.startswith(notebook)
        page.goto("about:blank")
    assert [entry.label for entry in Ledger(run.path / "ledger.jsonl").entries()] == ["1"]


def test_a_bad_port_is_refused_in_a_sentence(run, capsys):
    assert main(["label", str(run.path), "--port", "99999"]) == 2
    assert "from 0 to 65535" in capsys.readouterr().err
    with pytest.raises(ValueError, match="from 0 to 65535"):
        run.label(port=-1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["label", str(run.path), "--port", str(taken.getsockname()[1])]) == 2
    assert "it is in use. Give another with --port" in capsys.readouterr().err
