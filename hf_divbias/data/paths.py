"""The names of users' files. Commands check them before they import any large library, so this needs none."""

import re
from pathlib import Path

from hf_divbias.errors import UserError, suggestion

WORKBOOKS = (".xlsx", ".xlsm")

_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|gz|bz2|xz|zst|7z|rar)", re.IGNORECASE)


def existing_path(name: str | Path) -> tuple[Path, str | None]:
    """Return the file or folder and, for `book.xlsx#Sheet`, the sheet."""
    file, _, sheet = str(name).rpartition("#")
    in_workbook = file.lower().endswith(WORKBOOKS)
    path = Path(file if in_workbook else name).expanduser()
    if not path.exists():
        neighbours = (other.name for other in path.parent.glob("*"))
        raise UserError(f"There is no file or folder {path}.{suggestion(path.name, neighbours)}")
    return path, sheet if in_workbook else None


def refuse_archive(path: Path) -> None:
    """Tell the user to unpack a file that has the ending of an archive."""
    if _ARCHIVE.fullmatch(path.suffix):
        raise UserError(f"{path} is an archive. Unpack it, and give the folder of images or the table that it holds.")
