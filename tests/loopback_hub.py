"""The `hub` fixture: an empty Hub on 127.0.0.1, at which this process and its children are pointed for one test."""

import sys
import threading
from pathlib import Path

import pytest

from tests.loopback_server import READ_TOKEN, USER, WRITE_TOKEN, Server

_CACHES = {
    "HF_HUB_CACHE": "hub",
    "HF_DATASETS_CACHE": "datasets",
    "HF_MODULES_CACHE": "modules",
    "HF_TOKEN_PATH": "token",
}


class Hub(Server):
    """A Hub with one account, `user`.

    Attributes:
        env: What a child process needs. It is in `os.environ` too, so children that inherit that are served.
        down: Set it, and every request is answered with 503.
        fail_halfway: Set it, and large files are taken but their commit fails.
        commit_refusals: The statuses with which the next commits are refused.
        lost_answers: So many of the next commits are made, and answered with 504.
        retry_after: What a failed commit gives as `Retry-After`: 0, so that tests do not wait, or None.
        limited_path: The next request whose path holds this text gets 429, with `rate_limit` as its `RateLimit`.
        descriptions: The description of each commit that was made.
        block_uploads: Set it, and commits hang and are never made. The event `blocked` is set once one hangs: kill
            the client then, and unset the switch.
    """

    user, token, read_token = USER, WRITE_TOKEN, READ_TOKEN

    def __init__(self, home: Path):
        super().__init__()
        proxies = {"http_proxy": self.url, "https_proxy": self.url, "all_proxy": self.url, "no_proxy": "127.0.0.1"}
        self.env = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_TOKEN": self.token,
            **{name: str(home / folder) for name, folder in _CACHES.items()},
            **dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE"], "0"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            **proxies,
            **{name.upper(): value for name, value in proxies.items()},
        }

    def repo(self, repo_id, repo_type="model"):
        """Return a repository, which has `private`, `branches` and `commits` (the first being its creation)."""
        return self.repos[repo_type, repo_id]

    def files(self, repo_id, revision="main", repo_type="model") -> dict[str, bytes]:
        """Return what was uploaded, by path."""
        files = self.repo(repo_id, repo_type).at(revision)[1]
        return {path: data for path, data in files.items() if path != ".gitattributes"}


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """Start a `Hub`, and fail the test if a client asked for any other host."""
    server = Hub(tmp_path_factory.mktemp("hf_home"))
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    try:
        _point_clients_at(server, monkeypatch)
        yield server
    finally:
        _forget_clients()
        server.released.set()
        server.shutdown()
        server.server_close()
    assert not server.strays, "A client tried to reach another host."


def _point_clients_at(hub, patch):
    """Set the environment, and the constants that the libraries took from it on import."""
    # Imported before the environment changes, or they would keep this Hub's address after the test.
    import datasets.config
    import transformers.dynamic_module_utils
    from huggingface_hub import constants, hf_api

    for name, value in hub.env.items():
        patch.setenv(name, value)
    patch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
    patch.setattr(hf_api.api, "endpoint", hub.url)
    patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", hub.env["HF_MODULES_CACHE"])
    patch.setattr(sys, "path", list(sys.path))  # Remote code adds its folder.
    for name, value in {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_URL_HOSTS": frozenset({"127.0.0.1"}),
        "HF_HUB_CACHE": hub.env["HF_HUB_CACHE"],
        "HF_TOKEN_PATH": hub.env["HF_TOKEN_PATH"],
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        patch.setattr(constants, name, value)
    for name, value in {
        "HF_ENDPOINT": hub.url,
        "HUB_DATASETS_URL": hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
        "HF_DATASETS_CACHE": Path(hub.env["HF_DATASETS_CACHE"]),
        "DOWNLOADED_DATASETS_PATH": Path(hub.env["HF_DATASETS_CACHE"], "downloads"),
        "HF_HUB_OFFLINE": False,
        "HF_UPDATE_DOWNLOAD_COUNTS": False,
    }.items():
        patch.setattr(datasets.config, name, value)
    _forget_clients()


def _forget_clients():
    """Drop what remembers an address, a proxy or a repository's files."""
    import transformers.utils.hub
    from huggingface_hub import HfFileSystem, close_session

    close_session()
    HfFileSystem.clear_instance_cache()
    transformers.utils.hub._hf_api = None
    for name in [name for name in sys.modules if name.partition(".")[0] == "transformers_modules"]:
        del sys.modules[name]
