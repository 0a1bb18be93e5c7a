"""No row, and no part of a text, is lost or garbled on the way in."""

import gzip
import json
import uuid

import pandas as pd
import pyarrow as pa
import pytest
from openpyxl import Workbook
from pyarrow import parquet

from hf_divbias.data import formats
from hf_divbias.data.files import FileReader
from hf_divbias.errors import UserError
from tests.tables import REVIEWS, TEXTS, delimited, from_files, reviews, rows_of, write

FRAME = pd.DataFrame(REVIEWS, columns=["text", "label"])


def texts_in(path, **settings):
    return FileReader(**settings).read(path, "none").rows["text"][:]


def workbook(path, rows):
    book = Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize(("first", "last"), [(2, 8), (3, 4), (0, 5)])
@pytest.mark.parametrize("short", [False, True])
def test_stray_quotes_swallow_no_rows(tmp_path, separator, first, last, short):
    rows = [[*row, "seen"] for row in REVIEWS]
    rows[first][0], rows[last][0] = '"' + rows[first][0], rows[last][0] + ' and is 9"'
    lines = [["text", "label", "note"], *rows[:-1], rows[-1][: 2 if short else 3]]
    path = write(tmp_path / "rows.txt", "".join(separator.join(line) + "\n" for line in lines))
    assert rows_of(from_files(path)) == [(text, label) for text, label, _ in rows]


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("text", ["one{0}two\nthree", "Hello{0} Bob\nthanks{0} Al\n\nbye", "a{0}good\nb", '"x"{0}\ny'])
def test_a_quoted_cell_may_hold_lines_and_separators(tmp_path, separator, text):
    rows = [(text.format(separator), "good"), *REVIEWS]
    if text.startswith("a{0}good"):  # Its first line alone would be a row.
        rows[0] = (rows[0][0] + "\nc\nd", "good")
    path = write(tmp_path / "rows.txt", delimited([("text", "label"), *rows], delimiter=separator))
    assert rows_of(from_files(path)) == rows


def test_a_plain_tsv_keeps_the_quotes_around_a_whole_text(tmp_path):
    path = write(tmp_path / "rows.tsv", 'text\tlabel\n"Never again"\tbad\na 12" lamp\tgood\n')
    assert texts_in(path) == ['"Never again"', 'a 12" lamp']


SPILLED = "label,text,,\ngood,fine by me,,\nbad,well, it broke, twice\nbad,no, thanks,\ngood,a fine thing,,\n"
WHOLE = ["fine by me", "well, it broke, twice", "no, thanks", "a fine thing"]


def test_text_that_runs_on_into_unnamed_columns_is_whole(tmp_path):
    path = write(tmp_path / "rows.csv", SPILLED)
    sheet = workbook(tmp_path / "rows.xlsx", [[c or None for c in line.split(",")] for line in SPILLED.splitlines()])
    typed = write(tmp_path / "typed.csv", SPILLED.replace(",,", "").replace(",\n", "\n"))
    for data in (path, sheet, typed, pd.read_csv(path)):
        assert texts_in(data) == WHOLE


def test_cells_that_may_be_text_or_notes_need_a_flag(tmp_path):
    path = write(tmp_path / "rows.csv", "label,text,\ngood,fine,\nbad,costs 1,000 now\ngood,nice,\n")
    with pytest.raises(UserError, match=r"in row 3, .*--unnamed_columns join"):
        texts_in(path)
    assert texts_in(path, unnamed_columns="join") == ["fine", "costs 1,000 now", "nice"]
    assert texts_in(path, unnamed_columns="ignore") == ["fine", "costs 1", "nice"]


@pytest.mark.parametrize("row", ["well, it broke,bad", "costs 1,000,bad"])
def test_text_that_pushes_the_label_aside_is_named(tmp_path, row):
    with pytest.raises(UserError, match="row 4: it has 3 cells and the header 2"):
        from_files(write(tmp_path / "rows.csv", f"text,label,\nfine,good,\npoor,bad,\n{row}\n"))


def test_notes_in_the_margin_and_an_unnamed_full_column_are_no_text(tmp_path):
    noted = workbook(tmp_path / "a.xlsx", [("text", "label"), (*REVIEWS[0], "ask Bo"), *REVIEWS[1:]])
    full = write(tmp_path / "b.csv", [("label", "text", ""), *((label, text, "web") for text, label in REVIEWS)])
    assert rows_of(from_files(noted)) == rows_of(from_files(full)) == REVIEWS


def test_each_file_may_have_its_own_encoding(tmp_path):
    train = write(tmp_path / "train.csv", "text,label\ncafé,a\nthé,b\n".encode("latin-1"))
    target = write(tmp_path / "target.csv", "text\nréussi\n")
    with pytest.raises(UserError, match=r"target.csv is UTF-8 text, and not latin-1"):
        from_files(train, FileReader(encoding="latin-1"), target=target)
    for encoding in ("train.csv=latin-1", f"{train}=cp1252", "latin-1,target.csv=utf-8"):
        task = from_files(train, FileReader(encoding=encoding), target=target)
        assert (rows_of(task), rows_of(task, "target")) == ([("café", "a"), ("thé", "b")], [("réussi",)])


@pytest.mark.parametrize("index", [1, 4, 10])
def test_a_value_that_is_a_usual_name_is_not_the_header(tmp_path, index):
    lines = [*TEXTS[:index], "Review", *TEXTS[index:]]
    path = write(tmp_path / "rows.csv", "\n".join(lines))
    with pytest.raises(UserError, match=r"no header.*--column_names text"):
        texts_in(path)
    assert texts_in(path, column_names=["text"]) == lines
    assert texts_in(write(path, "\n".join(["text", *lines]))) == lines
    named = FileReader({"text": "Said"}).read(write(path, "\n".join(["Said", *lines])), "none")
    assert named.rows["Said"] == lines


def test_two_such_values_in_a_row_are_not_the_header_either(tmp_path):
    rows = [*REVIEWS, ("review", "topic"), ("a text of mine", "topic")]
    reader = FileReader({"text": "said"})
    assert rows_of(from_files(write(tmp_path / "rows.csv", [("said", "class"), *rows]), reader)) == rows
    with pytest.raises(UserError, match="no header"):
        from_files(write(tmp_path / "rows.csv", rows))
    with pytest.raises(UserError, match="no header"):
        from_files(write(tmp_path / "rows.csv", [rows[-1], *rows]))


@pytest.mark.parametrize("above", [["Spring export", ""], ["# Exported: today", "# Source: shop"]])
def test_a_title_set_off_above_one_column_is_passed_over(tmp_path, above):
    assert texts_in(write(tmp_path / "rows.csv", "\n".join([*above, "text", *TEXTS]))) == TEXTS


def test_files_with_no_header_take_their_names_from_the_flag(tmp_path):
    rows = [(label, f"On item number {n}", text) for n, (text, label) in enumerate(REVIEWS)]
    train, target = write(tmp_path / "a.csv", rows), write(tmp_path / "b.csv", [row[1:] for row in rows])
    test = write(tmp_path / "c.csv", [("label", "text", "text_pair"), *rows])
    with pytest.raises(UserError, match=r"^\S+ seems to have no header.*--column_names label text text_pair"):
        from_files(train)
    task = from_files(train, FileReader(column_names=["label", "text", "text_pair"]), target=target, test=test)
    assert rows_of(task) == rows_of(task, "test") == [(*row[1:], row[0]) for row in rows]
    assert rows_of(task, "target") == [row[1:] for row in rows]
    with pytest.raises(UserError, match="has 3 columns, but --column_names gives 2"):
        from_files(train, FileReader(column_names=["label", "text"]))


@pytest.mark.parametrize("orient", ["index", "columns", "records", "split", "table"])
@pytest.mark.parametrize("keys", [None, [f"r{n}" for n in range(len(REVIEWS))]])
def test_every_orient_of_pandas(tmp_path, orient, keys):
    (FRAME.set_axis(keys) if keys else FRAME).to_json(tmp_path / "rows.json", orient=orient)
    assert rows_of(from_files(tmp_path / "rows.json")) == REVIEWS


def test_json_of_bare_rows_or_of_splits(tmp_path):
    FRAME.to_json(tmp_path / "rows.json", orient="values")
    assert rows_of(from_files(tmp_path / "rows.json", FileReader(column_names=["text", "label"]))) == REVIEWS
    records = FRAME.to_dict("records")
    task = from_files(write(tmp_path / "all.json", json.dumps({"train": records[:8], "test": records[8:]})))
    assert (rows_of(task), rows_of(task, "test")) == (REVIEWS[:8], REVIEWS[8:])


@pytest.mark.parametrize(("text", "cause"), [('// mine\n[{"a": 1}]', "a comment"), ('[{"a": 1},\n]', "comma")])
def test_what_json_does_not_allow_is_named(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        from_files(write(tmp_path / "rows.json", text))


def test_packed_fenced_and_padded_text(tmp_path):
    text = reviews(tmp_path / "rows.csv").read_text()
    forms = {"a.csv.gz": gzip.compress(text.encode()), "b.csv": f"```csv\n{text}```\n"}
    for name, content in (forms | {"c.csv": text.replace("me,", "me\0\0,")}).items():
        assert rows_of(from_files(write(tmp_path / name, content))) == REVIEWS


def test_a_workbooks_escapes_are_the_characters(tmp_path):
    path = workbook(tmp_path / "rows.xlsx", [["text"], ["one_x000D_\ntwo"], ["part_x1234_b"]])
    assert texts_in(path) == ["one\ntwo", "part_x1234_b"]


def test_parquet_may_have_other_columns_of_any_type(tmp_path):
    count = len(REVIEWS)
    rows = pa.Table.from_pandas(FRAME).append_column("key", pa.array([uuid.uuid4().bytes] * count, pa.uuid()))
    rows = rows.append_column("facts", pa.array([[("a", "b")]] * count, pa.map_(pa.string(), pa.string())))
    parquet.write_table(rows.append_column("hash", pa.array([b"\1" * 16] * count)), tmp_path / "rows.parquet")
    assert rows_of(from_files(tmp_path / "rows.parquet")) == REVIEWS


LONG = pa.DictionaryArray.from_arrays(pa.array([0] * 4096, pa.int32()), ["a" * 2**20])


@pytest.mark.parametrize(
    "column", [LONG, pa.ListArray.from_arrays([0, 4096], LONG), pa.StructArray.from_arrays([LONG], "a")]
)
def test_a_small_parquet_file_that_decodes_to_gigabytes_is_refused_unread(tmp_path, column):
    parquet.write_table(pa.table({"text": column}), tmp_path / "rows.parquet", compression="zstd", store_schema=False)
    assert (tmp_path / "rows.parquet").stat().st_size < 10_000
    before = pa.default_memory_pool().max_memory()
    with pytest.raises(UserError, match=r"4\.0 GiB once it is unpacked"):
        texts_in(tmp_path / "rows.parquet")
    assert pa.default_memory_pool().max_memory() - before < 2**28


def test_the_limit_holds_for_whatever_is_stored_small(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MOST_TABLE_BYTES", 10**6)
    texts = pa.table({"text": ["a" * 10_000] * 200})
    parquet.write_table(texts, tmp_path / "a.parquet", use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")
    parquet.write_table(pa.table({"text": [7] * 200_000}), tmp_path / "b.parquet")
    write(tmp_path / "c.csv.gz", gzip.compress(b"text\n" * 400_000))
    workbook(tmp_path / "d.xlsx", [["a" * 10_000]] * 200)
    for path in tmp_path.iterdir():
        with pytest.raises(UserError, match="a table may hold"):
            texts_in(path)
