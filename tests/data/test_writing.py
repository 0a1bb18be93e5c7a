"""A table that is written holds what the table that was read did."""

import csv
import json
import uuid
from datetime import date, datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from openpyxl import Workbook, load_workbook
from pyarrow import parquet

from hf_divbias.data.files import FileReader
from hf_divbias.data.writing import ENDINGS, guarded, write_table
from tests.tables import delimited, write

TYPED = pa.table(
    {
        "id": pa.array([2**60 + 1, None]),
        "text": [" cafe\u0301\xa0 ", "two\r\nlines"],
        "day": [date(2024, 3, 4), None],
        "seen": pa.array([datetime(2024, 3, 4, 5), None], pa.timestamp("us", "UTC")),
        "price": [Decimal("1.10"), None],
        "tags": [["a"], []],
        "kind": pa.array(["x", "y"]).dictionary_encode(),
        "key": pa.array([uuid.uuid4().bytes, None], pa.uuid()),
        "facts": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int8())),
    }
)


def copy(source, name):
    table = FileReader().read(source, "none").table
    write_table(source.with_name(name), table.original, dialect=table.dialect)
    return source.with_name(name)


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_delimited_text(tmp_path, separator, mark):
    rows = [
        ["", "Note", " Text ", "Note", "amount"],
        ["007", " x ", " cafe\u0301\xa0 ", "'=y", "-1,5"],
        ["1.0", "", "two\r\nlines", "-", "+1.234,50"],
    ]
    name = "tsv" if separator == "\t" else "csv"
    out = copy(write(tmp_path / f"in.{name}", mark + delimited(rows, delimiter=separator)), f"out.{name}")
    assert out.read_text("utf-8").startswith("\ufeff") == bool(mark)
    with out.open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file, delimiter=separator)) == rows


def test_parquet(tmp_path):
    parquet.write_table(TYPED, tmp_path / "in.parquet")
    assert parquet.read_table(copy(tmp_path / "in.parquet", "out.parquet")) == parquet.read_table(
        tmp_path / "in.parquet"
    )
    pd.DataFrame({"text": ["a", "b"], "n": [1, 2]}, index=["p", "q"]).to_parquet(tmp_path / "in.parquet")
    assert pd.read_parquet(copy(tmp_path / "in.parquet", "out.parquet")).equals(
        pd.read_parquet(tmp_path / "in.parquet")
    )


def test_json(tmp_path):
    records = [
        {"id": 2**70, "text": " a\xa0", "ok": True, "A b": {"x": [1.0]}, "a_b": "\ud83d", "": 1},
        {"id": None, "text": "=b", "ok": "no", "A b": {}, "a_b": 1.5, "": 2},
    ]
    source = write(tmp_path / "in.json", json.dumps(records))
    assert json.dumps(json.loads(copy(source, "out.json").read_text("utf-8"))) == json.dumps(records)
    for ending in ENDINGS:
        assert len(FileReader().read(copy(source, f"any{ending}"), "none").rows) == 2


def test_a_workbook(tmp_path):
    rows = [("id", "text", None, "id", "day"), (7, " a_x000D_\nb", 1.5, "007", datetime(2024, 3, 4))]
    book = Workbook()
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "in.xlsx")
    assert list(load_workbook(copy(tmp_path / "in.xlsx", "out.xlsx")).active.values) == rows


@pytest.mark.parametrize("ending", ENDINGS)
def test_any_type_can_be_written_in_any_format_and_a_long_id_keeps_its_digits(tmp_path, ending):
    parquet.write_table(TYPED, tmp_path / "in.parquet")
    columns = FileReader().read(copy(tmp_path / "in.parquet", f"out{ending}"), "none").table.columns
    assert (str(columns["id"][0]), columns["text"]) == (str(2**60 + 1), TYPED["text"].to_pylist())


@pytest.mark.parametrize("text", ["=1", "-1+cmd|'x'!A0", "+SUM(1,2)", "@a", "\t=1", "-1-1", "-A1", "-1,5;=1", "--1"])
def test_only_numbers_and_dashes_go_unguarded(text):
    assert guarded(text) == f"'{text}"
