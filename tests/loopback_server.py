"""The part of the Hub's HTTP interface that the real clients need to push and load models and data sets.

It shows that our calls are right, not that the real Hub accepts them. `loopback_hub.py` makes it a fixture.
"""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

USER = "user"
WRITE_TOKEN = "hf_loopbackWriter"
READ_TOKEN = "hf_loopbackReader"
LFS_SUFFIXES = (".safetensors", ".parquet", ".bin")


class Refusal(Exception):
    def __init__(self, status, message, code=None):
        self.status, self.message, self.code = status, message, code


@dataclass
class Repo:
    """`commits` holds each commit's files by path, oldest first; `branches` holds commit ids."""

    private: bool
    commits: dict = field(default_factory=dict)
    branches: dict = field(default_factory=dict)

    def commit(self, branch, files):
        content = repr((len(self.commits), sorted((path, _sha256(data)) for path, data in files.items())))
        self.branches[branch] = sha = hashlib.sha1(content.encode()).hexdigest()
        self.commits[sha] = files
        return sha

    def at(self, revision):
        sha = self.branches.get(revision or "main", revision)
        if sha not in self.commits:
            raise Refusal(404, "Invalid rev id", "RevisionNotFound")
        return sha, self.commits[sha]


class Server(ThreadingHTTPServer):
    """Keeps its repositories in memory. It is also the clients' proxy, so that `strays` lists other hosts asked for."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.strays = {}, {}, []
        self.commit_refusals, self.lost_answers, self.retry_after = [], 0, "0"
        self.rate_limit, self.limited_path, self.descriptions = None, None, []
        self.down = self.fail_halfway = self.block_uploads = False
        self.blocked, self.released = threading.Event(), threading.Event()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.status, self.extra_headers = 200, {}
        try:
            answer = self.route()
        except Refusal as refusal:
            self.status, answer = refusal.status, {"error": refusal.message}
            self.extra_headers["X-Error-Message"] = refusal.message
            self.extra_headers |= {"X-Error-Code": refusal.code} if refusal.code else {}
        except ConnectionAbortedError:
            return
        self.reply(answer)

    do_GET = do_HEAD = do_POST = do_PUT = do_CONNECT = serve

    def reply(self, answer):
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        kind = "application/octet-stream" if isinstance(answer, bytes) else "application/json"
        self.send_response(self.status)
        for name, value in {"Content-Type": kind, "Content-Length": len(data), **self.extra_headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def route(self):
        url = urlsplit(self.path)
        self.query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if not self.path.startswith("/"):
            if url.hostname != "datasets-server.127.0.0.1":  # This Hub's own viewer, which `datasets` can do without.
                self.server.strays.append(self.path)
            raise Refusal(404, "No such host")
        if self.server.down:
            raise Refusal(503, "Service unavailable")
        if self.server.limited_path and self.server.limited_path in url.path:
            self.server.limited_path, self.extra_headers["RateLimit"] = None, self.server.rate_limit
            raise Refusal(429, "Too many requests")
        for method, pattern, action in ROUTES:
            if self.command in method.split() and (match := re.fullmatch(pattern, url.path)):
                parts = {name: unquote(value or "") for name, value in match.groupdict().items()}
                if "repo_id" in parts:
                    self.repo_type, self.repo_id = parts.pop("kind") or "model", parts.pop("repo_id")
                return action(self, **parts)
        raise Refusal(404, "No such route")

    def authenticate(self, namespace_to_write=None):
        if self.token not in (WRITE_TOKEN, READ_TOKEN):
            raise Refusal(401, "Invalid credentials in Authorization header")
        if namespace_to_write and (self.token != WRITE_TOKEN or namespace_to_write != USER):
            raise Refusal(403, f"You don't have the rights to write under the namespace {namespace_to_write}")

    def repo(self, write=False):
        repo = self.server.repos.get((self.repo_type, self.repo_id))
        known = self.token in (WRITE_TOKEN, READ_TOKEN)
        if repo is None or (repo.private and not known):
            raise Refusal(404 if known else 401, "Repository not found", "RepoNotFound")
        if write:
            self.authenticate(self.repo_id.split("/")[0])
        return repo

    def repo_url(self):
        return f"{self.server.url}/{'datasets/' * (self.repo_type == 'dataset')}{self.repo_id}"

    def whoami(self):
        self.authenticate()
        return {"name": USER, "type": "user", "orgs": []}

    def create(self):
        request = json.loads(self.body)
        namespace = request.get("organization") or USER
        self.authenticate(namespace)
        self.repo_type, self.repo_id = request.get("type", "model"), f"{namespace}/{request['name']}"
        if (self.repo_type, self.repo_id) in self.server.repos:
            self.status = 409
        else:
            repo = Repo(private=request.get("visibility") == "private")
            repo.commit("main", {".gitattributes": b""})
            self.server.repos[self.repo_type, self.repo_id] = repo
        return {"url": self.repo_url()}

    def validate_card(self):
        front_matter = re.match(r"---\n(.*?)\n---", json.loads(self.body)["content"], re.DOTALL)
        try:
            yaml.safe_load(front_matter[1] if front_matter else "")
        except yaml.YAMLError:
            self.status = 400
            return {"errors": [{"message": "Invalid YAML"}]}
        return {}

    def auth_check(self, write):
        self.repo(write=bool(write))
        return {}

    def info(self, revision):
        sha, files = self.repo().at(revision)
        siblings = [{"rfilename": path} for path in files]
        return {"id": self.repo_id, "sha": sha, "private": self.repo().private, "siblings": siblings}

    def refs(self):
        heads = self.repo().branches.items()
        branches = [{"name": name, "ref": f"refs/heads/{name}", "targetCommit": sha} for name, sha in heads]
        return {"branches": branches, "converts": [], "tags": []}

    def branch(self, revision):
        repo = self.repo(write=True)
        if revision in repo.branches:
            raise Refusal(409, "Reference already exists")
        repo.branches[revision] = repo.at(json.loads(self.body).get("startingPoint"))[0]
        return {}

    def entries(self, revision):
        files = self.repo().at(revision)[1]
        folders = {str(parent) for path in files for parent in PurePosixPath(path).parents} - {"."}
        return [{"type": "directory", "path": path, "oid": "0" * 40, "size": 0} for path in sorted(folders)] + [
            {"type": "file", "path": path, "oid": _oid(path, data), "size": len(data)} for path, data in files.items()
        ]

    def tree(self, revision, path):
        prefix = f"{path}/" if path else ""
        below = [entry for entry in self.entries(revision) if entry["path"].startswith(prefix)]
        if not below:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        recursive = self.query.get("recursive", "").lower() == "true"
        return [entry for entry in below if recursive or "/" not in entry["path"].removeprefix(prefix)]

    def paths_info(self, revision):
        paths = parse_qs(self.body.decode())["paths"]
        return [entry for entry in self.entries(revision) if entry["path"] in paths]

    def resolve(self, revision, path):
        sha, files = self.repo().at(revision)
        self.extra_headers["X-Repo-Commit"] = sha
        if path not in files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        data = files[path]
        self.extra_headers["ETag"] = f'"{_oid(path, data)}"'
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
            self.status, self.extra_headers["Content-Range"] = 206, f"bytes {start}-{last}/{len(data)}"
            return data[start : last + 1]
        return data

    def preupload(self, revision):
        files = self.repo(write=True).at(revision)[1]
        answers = []
        for path in (file["path"] for file in json.loads(self.body)["files"]):
            mode = "lfs" if path.endswith(LFS_SUFFIXES) else "regular"
            oid = _oid(path, files[path]) if path in files else None
            answers.append({"path": path, "uploadMode": mode, "shouldIgnore": False, "oid": oid})
        return {"files": answers}

    def lfs_batch(self):
        self.repo(write=True)
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.server.blobs:
                item["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{item['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def lfs_put(self, oid):
        if _sha256(self.body) != oid:
            raise Refusal(400, "The content does not match its hash")
        self.server.blobs[oid] = self.body
        return {}

    def commit(self, revision):
        repo = self.repo(write=True)
        self.interrupt()
        parent, files = repo.at(revision)
        files = dict(files)
        header, *changes = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit", parent) != parent:
            raise Refusal(412, "A commit has happened since")
        for change in changes:
            self.apply(files, change["key"], change["value"])
        sha = repo.commit(revision, files)
        self.server.descriptions.append(header["value"]["description"])
        if self.server.lost_answers:
            self.server.lost_answers -= 1
            raise Refusal(504, "Gateway timeout")
        return {"commitUrl": f"{self.repo_url()}/commit/{sha}", "commitOid": sha}

    def apply(self, files, kind, change):
        if kind == "file":
            files[change["path"]] = base64.b64decode(change["content"])
        elif kind == "lfsFile":
            files[change["path"]] = self.server.blobs[change["oid"]]
        elif files.pop(change["path"], None) is None:
            raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")

    def interrupt(self):
        """Strike between the large files and their commit, where the client does not spend half a minute retrying."""
        self.extra_headers |= {"Retry-After": self.server.retry_after} if self.server.retry_after else {}
        if self.server.commit_refusals:
            raise Refusal(self.server.commit_refusals.pop(0), "Not now")
        if self.server.fail_halfway:
            raise Refusal(500, "Internal error")
        if self.server.block_uploads:
            self.server.blocked.set()
            self.server.released.wait()
            raise ConnectionAbortedError


def _sha256(data):
    return hashlib.sha256(data).hexdigest()


def _oid(path, data):
    return _sha256(data) if path.endswith(LFS_SUFFIXES) else hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


_API = r"/api/(?P<kind>model|dataset)s/(?P<repo_id>[^/]+/[^/]+)"
_WEB = r"/(?:(?P<kind>dataset)s/)?(?P<repo_id>[^/]+/[^/]+)"
_REVISION = r"(?P<revision>[^/]+)"
ROUTES = [
    ("GET", "/api/whoami-v2", Handler.whoami),
    ("POST", "/api/repos/create", Handler.create),
    ("POST", "/api/validate-yaml", Handler.validate_card),
    ("GET", f"{_API}(?:/revision/{_REVISION})?", Handler.info),
    ("GET", f"{_API}/auth-check(?P<write>/write)?", Handler.auth_check),
    ("GET", f"{_API}/refs", Handler.refs),
    ("POST", f"{_API}/branch/{_REVISION}", Handler.branch),
    ("GET", f"{_API}/tree/{_REVISION}(?:/(?P<path>.*))?", Handler.tree),
    ("POST", f"{_API}/paths-info/{_REVISION}", Handler.paths_info),
    ("POST", f"{_API}/preupload/{_REVISION}", Handler.preupload),
    ("POST", f"{_API}/commit/{_REVISION}", Handler.commit),
    ("POST", rf"{_WEB}\.git/info/lfs/objects/batch", Handler.lfs_batch),
    ("PUT", "/lfs/(?P<oid>[0-9a-f]+)", Handler.lfs_put),
    ("GET HEAD", f"{_WEB}/resolve/{_REVISION}/(?P<path>.+)", Handler.resolve),
]
