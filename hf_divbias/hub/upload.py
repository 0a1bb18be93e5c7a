"""Send folders to the Hub: in one commit, and only the files that are meant to be public."""

import logging
import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import parse_ratelimit_headers, validate_repo_id

from hf_divbias.errors import UserError, first_line, require_choice
from hf_divbias.hub import replacing
from hf_divbias.hub.replacing import PROCESSOR_FILES, matches

logger = logging.getLogger(__name__)

T = TypeVar("T")

CARD, HEADS_FOLDER = "README.md", replacing.HEADS_FOLDER
UNPUBLISHED = "PATH_OR_HUB_ID"  # In a card's usage snippet, until the upload puts the repository's id there.

_MODEL_FILES = ("config.json", "*.safetensors", "*.safetensors.index.json", "encoder.py", "one_head.py", "toy.py")
_ALLOWED = {"model": (CARD, *_MODEL_FILES, *PROCESSOR_FILES), "dataset": (CARD, "*.parquet")}
_WAITS = (1, 2, 4, 8, 16)  # Seconds before each retry, unless the Hub says how long to wait.
_LONGEST_WAIT = 301  # The Hub counts requests in windows of five minutes.
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."


class HubError(UserError):
    """The Hub refused or failed. Nothing local was touched; callers add the command that tries again."""


@dataclass(frozen=True)
class Destination:
    """A place on the Hub.

    Attributes:
        repo_id: `namespace/name`, or a bare name in the namespace of the token's owner.
        private: True creates the repository as private, and refuses one that exists and is public. None takes the
            namespace's default. The visibility of an existing repository is never changed.
        revision: A branch, which is made if it is missing. None is `main`.
        token: None takes `HF_TOKEN` or the stored login.
        repo_type: `model` or `dataset`.
    """

    repo_id: str
    private: bool | None = None
    revision: str | None = None
    token: str | None = field(default=None, repr=False)
    repo_type: str = "model"

    def __post_init__(self) -> None:
        require_choice("repo_type", self.repo_type, _ALLOWED)


@dataclass(frozen=True)
class Contents:
    """What a branch holds at one commit. `card` is the text of its README.md."""

    commit: str
    files: tuple[str, ...]
    card: str | None


def check_access(destination: Destination) -> Destination:
    """Check the token, the right to write and the visibility. Create the repository and the branch if they are missing.

    Returns:
        The destination with its namespace filled in.
    """

    def check(api: HfApi) -> Destination:
        repo_id, kind = destination.repo_id, destination.repo_type
        if "/" not in repo_id:
            repo_id = f"{api.whoami()['name']}/{repo_id}"
        api.create_repo(repo_id, repo_type=kind, private=destination.private, exist_ok=True)
        api.auth_check(repo_id, repo_type=kind, write=True)  # create_repo ignores a refusal if the repo exists.
        if destination.private and not api.repo_info(repo_id, repo_type=kind).private:
            raise HubError(
                f"A private upload was asked for, but {repo_id} exists and is public, so nothing was sent. Anyone can "
                "read what it already holds. Make it private in its settings on the Hub, or choose another name."
            )
        if destination.revision and not re.fullmatch(r"main|refs/pr/\d+", destination.revision):
            api.create_branch(repo_id, repo_type=kind, branch=destination.revision, exist_ok=True)
        return replace(destination, repo_id=repo_id)

    return _request(destination, check)


def read_contents(destination: Destination) -> Contents:
    """Return the newest state of a destination that `check_access` returned."""

    def read(api: HfApi) -> Contents:
        repo_id, kind = destination.repo_id, destination.repo_type
        commit = str(api.repo_info(repo_id, repo_type=kind, revision=destination.revision).sha)
        files = tuple(api.list_repo_files(repo_id, repo_type=kind, revision=commit))
        return Contents(commit, files, _read_text(destination, commit, CARD) if CARD in files else None)

    return _request(destination, read)


def upload(
    destination: Destination,
    folders: Mapping[str, Path],
    message: str,
    parent_commit: str | None = None,
    card: str | None = None,
) -> CommitInfo:
    """Commit the allowed files of `folders`, and delete those that they replace. Return the commit, a URL as a string.

    A model's card keeps the licence and similar metadata of the card that it replaces.

    Args:
        folders: Local folders by their path in the repository, "" being its root. Subfolders are not entered.
        parent_commit: Fail, and change nothing, if the branch has moved on from this commit.
        card: The text to send in place of the root's README.md.
    """
    files: dict[str, Path | bytes] = {**_publishable(folders, destination.repo_type)}
    destination = check_access(destination)
    repo_id, kind, revision = destination.repo_id, destination.repo_type, destination.revision
    old = read_contents(destination)
    if card is None and CARD in files:
        card = Path(folders[""], CARD).read_text(encoding="utf-8")
    if card is not None:
        card = replacing.with_owners_metadata(card, old.card, repo_id) if kind == "model" and old.card else card
        files[CARD] = card.encode()
    stale = _stale_files(destination, old, files)
    deleted = f"Deleted these files of the earlier {kind}: {', '.join(stale)}" if stale else ""

    def commit(api: HfApi) -> CommitInfo:
        # Listed at each try: a commit may have been made though its answer was an error, and is then not made again.
        present = set(api.list_repo_files(repo_id, repo_type=kind, revision=revision))
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, content) for name, content in files.items()),
            *(CommitOperationDelete(name, is_folder=False) for name in stale if name in present),
        ]
        return api.create_commit(
            repo_id,
            operations,
            commit_message=message,
            commit_description=deleted,
            repo_type=kind,
            revision=revision,
            parent_commit=parent_commit,
        )

    made = _request(destination, commit, retry_server_errors=True)
    if stale:
        logger.warning(f"{deleted}. They remain in the history of {repo_id}.")
    if others := [name for name in old.files if replacing.holds_weights(name) and name not in {*stale, *files}]:
        logger.warning(f"Kept these weights in {repo_id}, which may belong to other models: {', '.join(others)}.")
    return made


def _read_text(destination: Destination, commit: str, name: str) -> str:
    def download(api: HfApi) -> str:
        path = api.hf_hub_download(destination.repo_id, name, repo_type=destination.repo_type, revision=commit)
        return Path(path).read_text(encoding="utf-8-sig", errors="replace")

    return _request(destination, download)


def _publishable(folders: Mapping[str, Path], repo_type: str) -> dict[str, Path]:
    """Return the files to send, by their path in the repository."""
    files = {}
    for prefix, folder in folders.items():
        allowed = [path for path in sorted(Path(folder).glob("*")) if matches(path.name, _ALLOWED[repo_type])]
        found = {str(PurePosixPath(prefix, path.name)): path for path in allowed if path.is_file()}
        if not found:
            raise UserError(f"{folder} holds no {repo_type} files to upload.")
        files.update(found)
    return files


def _stale_files(destination: Destination, old: Contents, sent: Iterable[str]) -> list[str]:
    """Return the files that the sent ones make obsolete. A new card alone makes none so."""
    renewed = {path.parent for path in map(PurePosixPath, sent) if path.name != CARD}
    left = sorted(set(old.files) - set(sent))
    if destination.repo_type == "dataset":
        return [name for name in left if PurePosixPath(name).parent in renewed and name.endswith(".parquet")]
    if not renewed:
        return []
    has_code = any(name.endswith(".py") for name in left)
    code = replacing.remote_code(old.files, partial(_read_text, destination, old.commit)) if has_code else set()
    return [name for name in left if replacing.is_model_file(name) or name in code]


def _request(destination: Destination, call: Callable[[HfApi], T], retry_server_errors: bool = False) -> T:
    """Run `call` with a client, waiting out rate limits. Any failure becomes a `HubError` without the token in it."""
    _check_repo_id(destination.repo_id)
    token = _token(destination)
    try:
        return _with_retries(partial(call, HfApi(token=token, library_name="hf_divbias")), retry_server_errors)
    except UserError:
        raise
    except Exception as error:  # The client, its HTTP library and Xet share no narrower base.
        raise HubError(_explain(error, destination.repo_id).replace(token, "<token>")) from None


def _with_retries(call: Callable[[], T], retry_server_errors: bool) -> T:
    """The client retries by itself for large files, but not for a commit or most other requests."""
    for usual in _WAITS:
        try:
            return call()
        except HfHubHTTPError as error:
            status, wait = error.response.status_code, _seconds_to_wait(error.response.headers, usual)
            if not (status == 429 or (status >= 500 and retry_server_errors)) or wait > _LONGEST_WAIT:
                raise
        logger.warning(f"The Hub answered with HTTP {status}. Trying again in {wait} s.")
        time.sleep(wait)
    return call()


def _seconds_to_wait(headers: Mapping[str, str], usual: int) -> int:
    limit, retry_after = parse_ratelimit_headers(headers), headers.get("Retry-After", "")
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds + 1  # The header is rounded to whole seconds.
    return int(retry_after) if retry_after.isdecimal() else usual


def _check_repo_id(repo_id: str) -> None:
    try:
        validate_repo_id(repo_id or "")
    except HFValidationError as error:
        raise HubError(f"{repo_id!r} is not a Hub id such as 'user/name'. {error}") from None


def _token(destination: Destination) -> str:
    token = (destination.token or get_token() or "").strip()
    if not token:
        raise HubError(f"Uploading to {destination.repo_id} needs a Hub token, and none was found. {_LOG_IN}")
    if not re.fullmatch(r"[!-~]+", token):  # The HTTP library would quote it in its complaint.
        raise HubError(f"The Hub token holds spaces or other characters that no token has. {_LOG_IN}")
    return token


def _explain(error: BaseException, repo_id: str) -> str:
    if isinstance(error, RuntimeError) and error.__cause__:  # How the client wraps a large file's failure.
        error = error.__cause__
    if not isinstance(error, HfHubHTTPError):
        reason = " ".join(str(error).split()) or type(error).__name__
        return f"The upload to {repo_id} cannot go on, as the Hub was not reached or did not take it: {reason}"
    status, reason = error.response.status_code, error.server_message or first_line(error)
    if status == 401:
        return f"The Hub does not accept the token, so nothing went to {repo_id}. {_LOG_IN}"
    if status == 403:
        return f"The token has no right to write to {repo_id} ({reason}). Check the namespace. {_LOG_IN}"
    if status == 412:
        return f"{repo_id} was changed by another commit during the upload, so nothing was committed."
    if status == 429 or status >= 500:
        return f"The Hub is down or busy (HTTP {status}: {reason}), so the upload to {repo_id} was not completed."
    return f"The Hub refused the upload to {repo_id} (HTTP {status}: {reason})."
