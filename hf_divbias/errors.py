"""Failures that the user can mend, and the words for them."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class UserError(ValueError):
    """Says what is wrong, where, and how to mend it. Commands print it without a traceback and exit with 2."""


class WriteError(OSError):
    """A library failed to write a file, and did not pass on the system's error number."""


class Failure(int):
    """The exit status of a command that failed, with the `message` that it printed."""

    message: str


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" for the known word nearest to `word`, or nothing if none is near."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def listing(heading: str, lines: Sequence[str], most: int) -> str:
    """Return a heading with the first of these lines indented below it, and the number of the others."""
    return "\n  ".join([heading, *lines[:most], *[f"and {len(lines) - most:,} more"] * (len(lines) > most)])


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a setting whose value is not among `choices`."""
    options = list(choices)
    if value not in options:
        raise UserError(f"{name} is {value!r}, but must be one of: {', '.join(options)}.")


def first_line(error: BaseException) -> str:
    """Return the gist of a library's error, for quoting in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
