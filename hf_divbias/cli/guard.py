"""How commands report progress and failure."""

import errno
import io
import logging
import os
import sys
from collections.abc import Callable

from hf_divbias.errors import UserError


def run_guarded(command: Callable[[], object]) -> int:
    """Run a command and return its exit status: 2, with a message and no traceback, if the user can mend the cause."""
    _log_progress()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal's encoding may lack the letters of a class's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command()
    except KeyboardInterrupt as error:
        return _report("Interrupted.", error, 130)
    except Exception as error:
        if _is_disk_full(error):
            return _report("The disk is full. What was finished is intact; free some space.", error, 2)
        if isinstance(error, UserError | PermissionError | FileExistsError | NotADirectoryError):
            return _report(str(error), error, 2)
        raise
    return 0


def _log_progress() -> None:
    logger = logging.getLogger("hf_divbias")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


def _is_disk_full(error: BaseException | None) -> bool:
    """Look through the causes, and at the words too: safetensors, torch and Arrow do not pass the error number on."""
    if error is None:
        return False
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    signs = (*map(os.strerror, codes), "file write failed", "unexpected pos")
    return any(sign in str(error) for sign in signs) or _is_disk_full(error.__cause__ or error.__context__)


def _report(message: str, error: BaseException, status: int) -> int:
    print("\n".join([f"error: {message}", *getattr(error, "__notes__", [])]), file=sys.stderr)
    return status
