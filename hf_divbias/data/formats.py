"""Open a table file by its ending."""

import codecs
import gzip
import re
import shlex
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from hf_divbias.data.delimited import read_delimited
from hf_divbias.data.fasttext import is_fasttext, read_fasttext
from hf_divbias.data.grid import HEAD_ROWS, Header, NumberedRow, filled, read_grid
from hf_divbias.data.parquet import decoded_size, read_parquet, reading_parquet
from hf_divbias.data.paths import WORKBOOKS, existing_path, refuse_archive
from hf_divbias.data.records import read_json
from hf_divbias.data.table import Table
from hf_divbias.errors import UserError, first_line

MOST_TABLE_BYTES = 2 * 2**30

PARQUET = (".parquet", ".pq")
_DELIMITED, _JSON = (".csv", ".tsv", ".tab", ".txt"), (".json", ".jsonl", ".ndjson")
_NOT_DATA = re.compile(r"(readme|licen[sc]e|requirements|config|dataset_infos?|sample_?submission)\..*", re.IGNORECASE)
_FENCED = re.compile(r"\s*```\w*[ \t]*(?=[\r\n])(.*[\r\n])```\s*", re.DOTALL)
_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|005F)_", re.IGNORECASE)  # How a workbook stores a control character.


class EncodingError(UserError):
    """A text file is not in the encoding that was named."""


def table_ending(path: Path) -> str | None:
    """Return the ending that says what kind of table a file is, if it is one. Text may be packed with gzip."""
    packed = path.suffix.lower() == ".gz"
    ending = (path.with_suffix("") if packed else path).suffix.lower()
    return ending if ending in (*_DELIMITED, *_JSON) or (ending in (*WORKBOOKS, *PARQUET) and not packed) else None


def may_hold_rows(path: Path) -> bool:
    """Say whether a file in a data folder is a table, and not a README, a licence or the like."""
    return table_ending(path) is not None and not _NOT_DATA.fullmatch(path.name)


def read_table(name: str | Path, header: Header, encodings: str, errors: str = "strict") -> Table:
    """Read a table into memory. `encodings` has commas between that of all text files, and any `FILE=ENCODING`."""
    path, sheet = existing_path(name)
    ending = table_ending(path)
    if ending is None:
        refuse_archive(path)
        raise UserError(
            f"{path} is of no kind that can be read. Save it as .csv, .tsv, .xlsx, .json, .jsonl or .parquet. "
            "Lines in fastText's format are read from a file that ends in .txt."
        )
    _refuse_oversize(path, path.stat().st_size)
    if ending in WORKBOOKS:
        return _read_workbook(path, sheet, header)
    return _read_parquet(path, header) if ending in PARQUET else _read_text(path, header, encodings, errors)


def _refuse_oversize(path: Path, size: int) -> None:
    if size > MOST_TABLE_BYTES:
        raise UserError(
            f"{path} holds at least {size / 2**30:.1f} GiB once it is unpacked, and a table may hold "
            f"{MOST_TABLE_BYTES // 2**30}. Put larger data in a folder of Parquet files, and give that to --dataset."
        )


def _read_text(path: Path, header: Header, encodings: str, errors: str) -> Table:
    content = _unpacked(path) if path.suffix.lower() == ".gz" else path.read_bytes()
    named = [one.strip().rpartition("=") for one in encodings.split(",")]
    own = [encoding for file, _, encoding in named if file and _names(file, path)]
    encoding = ["utf-8", *(encoding for file, _, encoding in named if not file), *own][-1]
    text = _decoded(path, content, encoding, errors)
    is_utf8 = codecs.lookup(encoding).name.startswith("utf-8")
    if not is_utf8 and not own:
        _refuse_utf8(path, content, encoding)
    text = text.removeprefix("\ufeff").removesuffix("\x1a")
    text = fenced[1] if (fenced := _FENCED.fullmatch(text)) else text
    if table_ending(path) in _JSON:
        return read_json(path, text, header)
    if is_fasttext(text, header):
        return read_fasttext(path, text)
    table = read_delimited(path, text, header)
    return replace(table, dialect=replace(table.dialect, mark=content.startswith(codecs.BOM_UTF8) or not is_utf8))


def _names(file: str, path: Path) -> bool:
    """Say whether `file` is this path, or the end of it."""
    given = Path(file).expanduser()
    return given.resolve() == path.resolve() or path.absolute().parts[-len(given.parts) :] == given.parts


def _unpacked(path: Path) -> bytes:
    try:
        with gzip.open(path) as file:
            _refuse_oversize(path, file.seek(MOST_TABLE_BYTES + 1))
            file.seek(0)
            return file.read()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be unpacked: {first_line(error)}") from error


def _decoded(path: Path, content: bytes, encoding: str, errors: str) -> str:
    advice = (
        f"Name the encoding of all files, as in --encoding cp1252 (or utf-16), or of this one, as in --encoding "
        f"{shlex.quote(f'{path.name}=cp1252')}. Or save it as UTF-8 or xlsx."
    )
    try:
        text = content.decode(encoding, errors)
    except LookupError as error:
        raise UserError(f"--encoding is {encoding!r}, which is no encoding. Try utf-8, cp1252 or utf-16.") from error
    except UnicodeError as error:
        raise EncodingError(f"{path} is not {encoding} text ({error}). {advice}") from error
    if "\0" in text[:4] or "\n\0" in text:
        raise UserError(f"{path} is not {encoding} text (it holds zero bytes). {advice}")
    return text


def _refuse_utf8(path: Path, content: bytes, encoding: str) -> None:
    """Stop if the file is valid UTF-8. An encoding such as latin-1 would decode it without error, but wrongly."""
    if not content.isascii() and content.decode(errors="ignore").encode() == content and b"\0" not in content:
        both = shlex.quote(f"{encoding},{path.name}=utf-8")
        raise UserError(
            f"{path} is UTF-8 text, and not {encoding}. Name the encoding for each file that needs it, as in "
            f"--encoding FILE={encoding}, or except this one with --encoding {both}."
        )


def _read_workbook(path: Path, sheet: str | None, header: Header) -> Table:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            _refuse_oversize(path, sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about styles.
            with closing(load_workbook(path, read_only=True, data_only=True)) as book:
                chosen = _choose_sheet(path, {page.title: page for page in book.worksheets}, sheet, header)
                return read_grid(path, _sheet_rows(path, chosen.iter_rows(values_only=True)), header)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise UserError(
            f"{path} cannot be read as a workbook ({first_line(error)}). Save it again as .xlsx, with no password."
        ) from error


def _sheet_rows(path: Path, rows: Iterator[Sequence[object]]) -> Iterator[NumberedRow]:
    size = 0  # A workbook stores a text once, however many cells hold it.
    for number, cells in enumerate(rows, 1):
        _refuse_oversize(path, size := size + sum(len(cell) for cell in cells if isinstance(cell, str)))
        yield number, [_unescaped(cell) if isinstance(cell, str) else cell for cell in cells]


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)


def _choose_sheet(path: Path, pages: dict[str, Any], sheet: str | None, header: Header) -> Any:
    fits = {}
    for title, page in pages.items():
        page.reset_dimensions()  # Some programs state a size that is too small.
        head = list(islice(filter(filled, page.iter_rows(values_only=True)), HEAD_ROWS))
        if head and page.sheet_state == "visible":
            fits[title] = max(map(header.count, head))
    best = [title for title in fits if fits[title] == max(fits.values())] or list(pages)[:1]
    if sheet in pages or (sheet is None and len(best) == 1):
        return pages[sheet or best[0]]
    raise UserError(f"{path} has the sheets {', '.join(pages)}. Name the one to read, as in '{path}#{best[0]}'.")


def _read_parquet(path: Path, header: Header) -> Table:
    with reading_parquet(path):
        _refuse_oversize(path, decoded_size(path, MOST_TABLE_BYTES))
        return read_parquet(path, header.known)
