"""Write a table that a spreadsheet opens as it is, with no text turned into a formula."""

import csv
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hf_divbias.errors import UserError
from hf_divbias.storage import staged

ENDINGS = (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".parquet")

_FORMULA = re.compile(r"'*\s*[=+\-@]")
_NUMBER = re.compile(r"-\d+(\.\d+)?")
_LONGEST_CELL = 32_767  # Excel's limit.


def guarded(value: Any) -> Any:
    """Put a quote before text that a spreadsheet would run."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value


def unguarded(text: str) -> str:
    """Undo `guarded`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def check_destination(path: Path, overwrite: bool) -> None:
    """Refuse, before the work is done, a file that cannot or should not be written."""
    if path.suffix.lower() not in ENDINGS or path.is_dir():
        raise UserError(f"output_file is {path}, but must be a file that ends in one of: {', '.join(ENDINGS)}.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists already. Name another --output_file, or replace it with --overwrite.")


def write_table(path: Path, columns: Mapping[str, Sequence[Any]], choices: Sequence[str] = ()) -> None:
    """Write whole or not at all. In a workbook, `choices` are offered in the cells of the column `label`."""
    ending = path.suffix.lower()
    rows = zip(*columns.values(), strict=True)
    records = (dict(zip(columns, row, strict=True)) for row in rows)
    with staged(path) as draft:
        if ending == ".xlsx":
            _write_workbook(draft, columns, choices)
        elif ending == ".parquet":
            from pyarrow import parquet, table

            parquet.write_table(table(dict(columns)), draft)
        elif ending == ".json":
            draft.write_text(json.dumps(list(records), ensure_ascii=False, indent=1) + "\n", encoding="utf-8")
        elif ending == ".jsonl":
            draft.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in records), encoding="utf-8")
        else:
            # Excel needs the mark to read UTF-8. Quotes keep a cell whole where it expects another separator.
            with draft.open("w", encoding="utf-8-sig", newline="") as file:
                dialect = "excel-tab" if ending == ".tsv" else "excel"
                csv.writer(file, dialect).writerow(map(guarded, columns))
                csv.writer(file, dialect, quoting=csv.QUOTE_NONNUMERIC).writerows(map(guarded, row) for row in rows)


def _write_workbook(path: Path, columns: Mapping[str, Sequence[Any]], choices: Sequence[str]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
    from openpyxl.styles import Alignment
    from openpyxl.worksheet.datavalidation import DataValidation

    def put(page: Any, row: int, column: int, value: Any) -> None:
        text = isinstance(value, str)
        cell = page.cell(row, column, ILLEGAL_CHARACTERS_RE.sub(" ", value)[:_LONGEST_CELL] if text else value)
        cell.alignment = wrapped
        if text:
            cell.data_type, cell.quotePrefix = "s", bool(_FORMULA.match(value))

    book, wrapped = Workbook(), Alignment(wrap_text=True, vertical="top")
    page = book.active
    page.freeze_panes = "A2"
    for column, (name, values) in enumerate(columns.items(), 1):
        for row, value in enumerate([name, *values], 1):
            put(page, row, column, value)
        letter = page.cell(1, column).column_letter
        page.column_dimensions[letter].width = min(90, 6 + max(len(str(value)) for value in [name, *values[:100]]))
        if name == "label" and choices:
            listed = book.create_sheet("classes")
            listed.sheet_state = "hidden"
            for row, choice in enumerate(choices, 1):
                put(listed, row, 1, choice)
            menu = DataValidation("list", formula1=f"classes!$A$1:$A${len(choices)}", allow_blank=True)
            menu.add(f"{letter}2:{letter}{len(values) + 1}")
            page.add_data_validation(menu)
    book.save(path)
