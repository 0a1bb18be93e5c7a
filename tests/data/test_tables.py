"""Tables as people, Windows and spreadsheets save them."""

import csv
import io
import json
import random

import pyarrow as pa
import pytest
from openpyxl import Workbook, load_workbook
from pyarrow import parquet

from hf_divbias.data import formats, labels
from hf_divbias.data.files import FileReader
from hf_divbias.data.writing import ENDINGS, write_table
from hf_divbias.errors import UserError

ROWS = [("NA", "positive"), ("null", "negative"), ('a "good", café; film', "positive"), ("two\nlines", "negative")]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def delimited(rows=ROWS, header=("text", "label"), **options):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **options}).writerows([header, *rows])
    return buffer.getvalue()


def pairs(found, text="text", label="label"):
    names = found.rows.features[label].int2str(found.rows[label][:])
    return list(zip(found.rows[text], names, strict=True))


@pytest.fixture
def read(tmp_path):
    def run(content, name="rows.csv", reader=None, labels="all", **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return (reader or FileReader(**settings)).read(tmp_path / name, labels)

    return run


SAME = {
    "clean.csv": delimited(),
    "mark.csv": "\ufeff" + delimited(),
    "windows.CSV": delimited().replace("\n", "\r\n"),
    "mac.csv": delimited().replace("\n", "\r"),
    "semicolons.csv": delimited(delimiter=";"),
    "declared.csv": "sep=;\n" + delimited(delimiter=";"),
    "tabs.tsv": delimited(delimiter="\t"),
    "tabs.csv": delimited(delimiter="\t"),
    "quoted.csv": delimited(quoting=csv.QUOTE_ALL),
    "title.csv": "Reviews, spring; all\n\n" + delimited(),
    "padded-title.csv": "Reviews,\n,\n" + delimited(),
    "empty-rows.csv": "\n" + delimited([ROWS[0], ("", ""), (), *ROWS[1:], (" ", "")]),
    "index.csv": delimited([(n, *row) for n, row in enumerate(ROWS)], ("", "text", "label")),
    "joined.csv": delimited(ROWS[:2]) + delimited(ROWS[2:]),
    "respelled.csv": delimited([*ROWS[:2], (ROWS[2][0], "Positive "), (ROWS[3][0], " NEGATIVE")]),
    "typed.csv": delimited(
        [*ROWS[:2], (ROWS[2][0].replace(" ", "\xa0"), "positive."), (ROWS[3][0], "ｎｅｇａｔｉｖｅ")]
    ),
    "list.json": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps({"text": [row[0] for row in ROWS], "label": [row[1] for row in ROWS]}),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
}


@pytest.mark.parametrize("name", SAME)
def test_another_form_gives_the_clean_rows(read, name):
    assert pairs(read(SAME[name], name)) == ROWS


def test_workbooks_and_parquet(tmp_path):
    book = Workbook()
    book.active.append(["Notes on this book"])
    page = book.create_sheet("Rows")
    for row in [["Reviews"], [], ["text", "label"], *ROWS[:2], [None, None], *ROWS[2:]]:
        page.append(row)
    book.save(tmp_path / "rows.xlsx")
    parquet.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "rows.parquet")
    for name in ("rows.xlsx", "rows.xlsx#Rows", "rows.parquet"):
        assert pairs(FileReader().read(tmp_path / name)) == ROWS
    book.copy_worksheet(page)
    book.save(tmp_path / "rows.xlsx")
    with pytest.raises(UserError, match=r"rows\.xlsx#Rows"):
        FileReader().read(tmp_path / "rows.xlsx")


def test_a_plain_tsv_keeps_its_quotation_marks(read):
    found = read('text\tlabel\n"Best" film\ta\n"half open\tb\nplain\ta\n', "rows.tsv")
    assert found.rows["text"] == ['"Best" film', '"half open', "plain"]


def test_names_and_values_are_matched_across_files(read):
    reader = FileReader()
    read("Review Text,Class,Env\na,10,North\nb,2,south\nc,2.0,north \nd,1.00E+01,south\n", reader=reader)
    other = read("env;class;review_text\nSOUTH;10.0;d\nNorth;2;e\n", reader=reader)
    assert pairs(other, "Review Text", "Class") == [("d", "10"), ("e", "2")]
    assert (reader.classes, other.rows["Env"][:]) == (["2", "10"], ["south", "north"])


def test_the_words_na_and_null_can_be_classes(read):
    assert pairs(read("text,label\na,NA\nb,null\n")) == [("a", "NA"), ("b", "null")]


@pytest.mark.parametrize(("labels", "kept"), [("-1 1", 2), ("-2 -1 0 1", 4), ("-1 good bad", 2), ("-1 1 2", 2)])
def test_minus_one_is_a_class_only_on_a_scale(read, labels, kept):
    assert len(read(delimited([("x", label) for label in labels.split()])).rows) == kept


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_needs_its_flag(read, encoding):
    with pytest.raises(UserError, match="--encoding"):
        read(delimited().encode(encoding))
    assert pairs(read(delimited().encode(encoding), encoding=encoding)) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("rows.csv", "", "is empty"),
        ("rows.csv", "text,label\n", "no rows"),
        ("rows.csv", "fine,a\npoor,b\n", "must name the columns"),
        ("rows.csv", "text,label,Label\na,1,2\n", "two columns"),
        ("rows.csv", "text,label\na,x\nb,y\nc, d,x\n", "row 4: it has 3 cells"),
        ("rows.csv", 'text,label\na,x\n"b,y\nc,x\n', "row 3: a quotation mark"),
        ("rows.csv", "text,label\na,x\nb,y\n\nc,\n", "rows.csv, row 5: the label is empty"),
        ("rows.csv", "text,label\na,x\nb,y\nc,#N/A\n", "row 4: the label is #N/A"),
        ("rows.csv", "text,label\na,x\nb,y\n,x\n", "row 4: the column 'text' is empty"),
        ("rows.csv", "text,label\na,0\nb,1\nc,1\nTotal,2\n", "row 5: it looks like a row of totals"),
        ("rows.csv", "text,label,price\n,,$\na,x,1\nb,y,2\n", "row 2: it looks like a row of units"),
        ("rows.csv", "text,label\na,x\nb,X\n", "a single class"),
        ("rows.csv", delimited([("a", n / 100) for n in range(50)]), "do not look like classes"),
        ("rows.jsonl", '{"text": "a", "label": 1}\n{"text": "b",\n', "is not valid JSON"),
        ("rows.jsonl", '{"text": "a", "label": 1}\n{"text": "b", "label": 2}\n{"text": "c"}', "row 3: the label is"),
        ("rows.xlsx", "text,label\n", "cannot be read as a workbook"),
        ("rows.parquet", "text,label\n", "cannot be read as Parquet"),
        ("rows.xls", "", "Save it as"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_read_is_named(read, name, content, words):
    with pytest.raises(UserError, match=words):
        read(content, name)


def test_a_label_that_training_lacks_is_named_with_the_nearest_one(read):
    reader = FileReader()
    read(delimited(), reader=reader)
    with pytest.raises(UserError, match=r"row 2: the label 'postive' is not among.*Did you mean 'positive'"):
        read("text,label\na,postive\n", reader=reader)


def test_skipped_rows_are_listed(read, tmp_path):
    reader = FileReader(skip_bad_rows=True)
    assert pairs(read(delimited([("a", ""), *ROWS]), reader=reader)) == ROWS
    assert reader.left_out == [f"{tmp_path / 'rows.csv'}, row 2: the label is empty"]


def test_limits(read, monkeypatch):
    monkeypatch.setattr(labels, "MOST_CLASSES", 2)
    with pytest.raises(UserError, match="2 at most"):
        read("text,label\na,x\nb,y\nc,z\n")
    monkeypatch.setattr(formats, "MOST_TABLE_BYTES", 10)
    with pytest.raises(UserError, match="a table may hold"):
        read(delimited())


@pytest.mark.parametrize("ending", ENDINGS)
def test_any_text_comes_back_from_a_file_of_questions(tmp_path, ending):
    rng, pieces = random.Random(0), [*"=+-@',;|\t\"\n ", "é", "x", "NA", "1"]
    texts = ["".join(rng.choices(pieces, k=5)).lstrip(" \t\n'") + "." for _ in range(200)]
    write_table(tmp_path / f"q{ending}", {"text": texts, "label": ["a", "b"] * 100, "asked_row": range(200)})
    assert FileReader().read(tmp_path / f"q{ending}").rows["text"] == texts


def test_text_never_becomes_a_formula(tmp_path):
    columns = {"=name": ["=1+1", "@SUM(A1)", "-2+3", " +x", "-2"]}
    write_table(tmp_path / "a.csv", columns)
    cells = [row[0] for row in csv.reader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines())]
    assert cells == ["'=name", "'=1+1", "'@SUM(A1)", "'-2+3", "' +x", "-2"]
    write_table(tmp_path / "a.xlsx", columns)
    assert {cell.data_type for (cell,) in load_workbook(tmp_path / "a.xlsx").active.rows} == {"s"}
