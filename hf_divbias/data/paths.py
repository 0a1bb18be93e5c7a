"""The names of users' files. Commands check them before they import any large library, so this needs none."""

from pathlib import Path

from hf_divbias.errors import UserError, suggestion

WORKBOOKS = (".xlsx", ".xlsm")


def existing_path(name: str | Path) -> tuple[Path, str | None]:
    """Return the file or folder and, for `book.xlsx#Sheet`, the sheet."""
    file, _, sheet = str(name).rpartition("#")
    in_workbook = file.lower().endswith(WORKBOOKS)
    path = Path(file if in_workbook else name).expanduser()
    if not path.exists():
        neighbours = (other.name for other in path.parent.glob("*"))
        raise UserError(f"There is no file or folder {path}.{suggestion(path.name, neighbours)}")
    return path, sheet if in_workbook else None
