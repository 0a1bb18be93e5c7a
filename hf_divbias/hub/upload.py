"""Send folders to the Hub: in one commit, and only the files that are meant to be public."""

import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from hf_divbias.errors import UserError, first_line, require_choice

logger = logging.getLogger(__name__)

CARD, HEADS_FOLDER = "README.md", "heads"
UNPUBLISHED = "PATH_OR_HUB_ID"  # In a card's usage snippet, until the upload puts the repository's id there.

# Loaders pick these up by name, so one that an earlier push left would be mixed into the new model.
_MODEL_FILES = (
    *("config.json", "adapter_config.json", "encoder.py", "one_head.py", "toy.py"),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"),
    *("preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("vocab.txt", "vocab.json", "merges.txt", "bpe.codes"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model"),
)
_SUPERSEDED = {"model": _MODEL_FILES, "dataset": ("*.parquet",)}
_ALLOWED = {"model": (CARD, "*.safetensors", "*.safetensors.index.json", *_MODEL_FILES), "dataset": (CARD, "*.parquet")}
_WAITS = (1, 2, 4, 8, 16)  # Seconds before each further try, unless the Hub names its own.
_LONGEST_WAIT = 300  # The Hub counts requests in windows of five minutes.
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."


class HubError(UserError):
    """The Hub refused or failed. Nothing local was touched; callers add the command that tries again."""


@dataclass(frozen=True)
class Destination:
    """A place on the Hub.

    Attributes:
        repo_id: `namespace/name`, or a bare name in the namespace of the token's owner.
        private: For a new repository; None leaves it to the namespace's default. An existing one is never changed.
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
    """Prove the token and the right to write, making the repository and the branch if they are missing.

    Returns:
        The destination with its namespace filled in.
    """
    with _client(destination) as api:
        repo_id, kind = destination.repo_id, destination.repo_type
        if "/" not in repo_id:
            repo_id = f"{api.whoami()['name']}/{repo_id}"
        api.create_repo(repo_id, repo_type=kind, private=destination.private, exist_ok=True)
        api.auth_check(repo_id, repo_type=kind, write=True)  # create_repo passes over a refusal if the repo exists.
        if destination.private and not api.repo_info(repo_id, repo_type=kind).private:
            raise HubError(
                f"A private upload was asked for, but {repo_id} exists and is public. "
                "Make it private in its settings on the Hub, or choose another name."
            )
        if destination.revision and not re.fullmatch(r"main|refs/pr/\d+", destination.revision):
            api.create_branch(repo_id, repo_type=kind, branch=destination.revision, exist_ok=True)
    return replace(destination, repo_id=repo_id)


def read_contents(destination: Destination) -> Contents:
    """Return the newest state of a destination that `check_access` returned."""
    repo_id, kind = destination.repo_id, destination.repo_type
    with _client(destination) as api:
        commit = str(api.repo_info(repo_id, repo_type=kind, revision=destination.revision).sha)
        files = tuple(api.list_repo_files(repo_id, repo_type=kind, revision=commit))
        if CARD not in files:
            return Contents(commit, files, None)
        card = api.hf_hub_download(repo_id, CARD, repo_type=kind, revision=commit)
        return Contents(commit, files, Path(card).read_text(encoding="utf-8-sig"))


def upload(
    destination: Destination,
    folders: Mapping[str, Path],
    message: str,
    parent_commit: str | None = None,
    card: str | None = None,
) -> str:
    """Commit the allowed files of `folders`, delete those that they supersede, and return the commit's URL.

    Args:
        folders: Local folders by their path in the repository, "" being its root. Subfolders are not entered.
        parent_commit: Fail, and change nothing, if the branch has moved on from this commit.
        card: The text to send in place of the root's README.md.
    """
    files: dict[str, Path | bytes] = {**_publishable(folders, destination.repo_type)}
    if card is not None:
        files[CARD] = card.encode()
    destination = check_access(destination)
    repo_id, kind, revision = destination.repo_id, destination.repo_type, destination.revision

    def commit(api: HfApi) -> str:
        # Listed at each try: a commit may have been made though its answer was an error, and is then not made again.
        stale = _stale(api.list_repo_files(repo_id, repo_type=kind, revision=revision), files, kind)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, path) for name, path in files.items()),
            *(CommitOperationDelete(name, is_folder=False) for name in stale),
        ]
        return api.create_commit(
            repo_id, operations, commit_message=message, repo_type=kind, revision=revision, parent_commit=parent_commit
        ).commit_url

    with _client(destination) as api:
        return _patiently(lambda: commit(api))


def _patiently(request: Callable[[], str]) -> str:
    """Try again while the Hub is busy or fails, as the client does by itself for large files but not for a commit."""
    for usual in _WAITS:
        try:
            return request()
        except HfHubHTTPError as error:
            status, asked = error.response.status_code, error.response.headers.get("Retry-After", "")
            wait = int(asked) if asked.isdecimal() else usual
            if not _is_passing(status) or wait > _LONGEST_WAIT:
                raise
        logger.warning(f"The Hub answered with HTTP {status}. Trying again in {wait} s.")
        time.sleep(wait)
    return request()


def _is_passing(status: int) -> bool:
    return status == 429 or status >= 500


def _publishable(folders: Mapping[str, Path], repo_type: str) -> dict[str, Path]:
    """Return the files to send, by their path in the repository."""
    files = {}
    for prefix, folder in folders.items():
        allowed = [path for path in sorted(Path(folder).glob("*")) if _matches(path.name, _ALLOWED[repo_type])]
        found = {str(PurePosixPath(prefix, path.name)): path for path in allowed if path.is_file()}
        if not found:
            raise UserError(f"{folder} holds no {repo_type} files to upload.")
        files.update(found)
    return files


def _stale(remote: Iterable[str], sent: Mapping[str, object], repo_type: str) -> list[str]:
    """Return the superseded files of each folder that gets more than a new card. Heads go with their model."""
    renewed = {path.parent for path in map(PurePosixPath, sent) if path.name != CARD}
    if repo_type == "model":
        renewed |= {folder / HEADS_FOLDER for folder in renewed}
    left = (PurePosixPath(name) for name in remote if name not in sent)
    return [str(path) for path in left if path.parent in renewed and _matches(path.name, _SUPERSEDED[repo_type])]


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return not name.startswith(".") and any(fnmatchcase(name, pattern) for pattern in patterns)


@contextmanager
def _client(destination: Destination) -> Iterator[HfApi]:
    """Yield a client, and turn whatever goes wrong with it into a `HubError` that does not hold the token."""
    _check_repo_id(destination.repo_id)
    token = _token(destination)
    try:
        yield HfApi(token=token, library_name="hf_divbias")
    except UserError:
        raise
    except Exception as error:  # The client, its HTTP library and Xet share no narrower base.
        raise HubError(_explain(error, destination.repo_id).replace(token, "<token>")) from None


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
    if _is_passing(status):
        return f"The Hub is down or busy (HTTP {status}: {reason}), so the upload to {repo_id} was not completed."
    return f"The Hub refused the upload to {repo_id} (HTTP {status}: {reason})."
