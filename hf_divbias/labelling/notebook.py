"""Reaching the page from a browser on another machine, as with a hosted notebook."""

import os
import sys
from html import escape

from hf_divbias.labelling.server import HOST

_HEIGHT = 640


def proxied_address(port: int, path: str) -> str | None:
    """Return the page's address behind the proxy of JupyterHub or of code-server, if this process runs under one."""
    if prefix := os.environ.get("JUPYTERHUB_SERVICE_PREFIX"):
        return f"{prefix.rstrip('/')}/proxy/{port}{path}"
    if "{{port}}" in (template := os.environ.get("VSCODE_PROXY_URI", "")):
        return template.replace("{{port}}", str(port)).rstrip("/") + path
    return None


def remote_advice(port: int, path: str) -> str:
    """Say what to do if the browser cannot reach the page."""
    sheets = "Or label a file instead, with ask and select."
    if not (address := proxied_address(port, path)):
        return f"If your browser is on another machine, run there: ssh -L {port}:{HOST}:{port} THIS_MACHINE. {sheets}"
    if address.startswith("/"):
        return f"On JupyterHub the page is at {address}, if your server has the package jupyter-server-proxy. {sheets}"
    return f"From another machine the page is at {address}"


def show_in_notebook(port: int, path: str) -> None:
    """Show the page under the running cell. Outside a notebook, do nothing."""
    if "IPython" not in sys.modules or not hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return
    if "google.colab" in sys.modules:
        from google.colab import output

        output.serve_kernel_port_as_iframe(port, path=path, height=_HEIGHT)
    else:
        from IPython.display import display

        display({"text/html": frame(port, path)}, raw=True)


def frame(port: int, path: str) -> str:
    """Return the HTML of a frame around the page, with what to do if it stays empty."""
    address = escape(proxied_address(port, path) or f"http://{HOST}:{port}{path}")
    return (
        f'<iframe src="{address}" title="Labelling" width="100%" height="{_HEIGHT}" style="border: 0"></iframe>'
        f'<p>Click into the page to use its keys, or <a href="{address}" target="_blank">open it in a tab</a>.</p>'
        f"<p><b>No page?</b> {escape(remote_advice(port, path))}</p>"
    )
