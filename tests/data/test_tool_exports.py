"""Files as labelling tools, fastText and spreadsheets leave them."""

import json
import shutil
from datetime import date, time

import pandas as pd
import pytest
from openpyxl import Workbook, load_workbook

from hf_divbias.data.files import FileReader
from hf_divbias.data.layout import ASKED
from hf_divbias.data.writing import write_table
from hf_divbias.errors import UserError
from tests.tables import REVIEWS, TEXTS, from_files, paint, reviews, rows_of, write

VERDICTS = [("accept", *row) for row in REVIEWS] + [("reject", "it broke", "good"), ("ignore", "hm", "unsure")]


def lines(path, records):
    return write(path, "".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize("column", ["label", "accept", "queue"])
def test_only_what_prodigy_accepted_is_learnt(tmp_path, caplog, column):
    records = [{"text": t, column: [one] if column == "accept" else one, "answer": a} for a, t, one in VERDICTS]
    pd.DataFrame(records).to_csv(tmp_path / "a.csv", index=False)
    for path in (lines(tmp_path / "a.jsonl", records), tmp_path / "a.csv"):
        task = from_files(path, FileReader({"label": "queue"} if column == "queue" else {}), test=path)
        assert (rows_of(task), rows_of(task, "test"), task.classes) == (REVIEWS, REVIEWS, ["bad", "good"])
        assert task.left_out == {"train": 2, "test": 2} and "'answer'" in caplog.text


def test_prodigys_verdicts_on_a_single_label_are_the_classes(tmp_path):
    path = lines(tmp_path / "a.jsonl", [{"text": text, "label": "SPAM", "answer": one} for one, text, _ in VERDICTS])
    task = from_files(path, test=path)
    assert rows_of(task) == rows_of(task, "test") == [(text, one) for one, text, _ in VERDICTS[:-1]]


def test_other_answers_and_those_beside_a_question_withdraw_nothing():
    frame = pd.DataFrame(REVIEWS, columns=["text", "label"])
    assert rows_of(from_files(frame.assign(answer=["reject", "maybe"] * 6))) == REVIEWS
    asked = frame.assign(answer="reject", **{ASKED: range(12)})
    assert rows_of(from_files(frame, selection=asked), "selection") == REVIEWS


def test_a_cancelled_annotation_in_a_flat_export_is_no_label(tmp_path):
    header = ("annotation_id", "annotator", "lead_time", "was_cancelled", "text", "verdict")
    rows = [(1, 1, 2.5, verdict != "accept", text, label) for verdict, text, label in VERDICTS]
    assert rows_of(from_files(write(tmp_path / "a.csv", [header, *rows]))) == REVIEWS


@pytest.mark.parametrize("form", ["__label__{1} {0}", "{0} __label__{1}", "__label__{1}\t{0}", "__label__{1} , {0}"])
def test_fasttext_lines(tmp_path, form):
    rows = [(f'{text}, "so; there', label) for text, label in REVIEWS]
    text = "".join(form.format(*row) + "\r\n" for row in rows)
    assert rows_of(from_files(write(tmp_path / "a.txt", text))) == rows
    with pytest.raises(UserError, match="row 14: it holds several labels"):
        from_files(write(tmp_path / "a.txt", f"{text}\n__label__good __label__bad so so"))
    with pytest.raises(UserError, match=r"fastText.*\.txt"):
        from_files(write(tmp_path / "a.train", text))


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar"])
def test_the_advice_for_an_archive_works(tmp_path, kind):
    paint(tmp_path / "in", red=["shapes/a/1.png"], blue=["shapes/b/1.png"])
    archive = shutil.make_archive(tmp_path / "shapes", kind, tmp_path / "in")
    with pytest.raises(UserError, match="is an archive"):
        from_files(archive)
    shutil.unpack_archive(archive, tmp_path / "out")
    assert rows_of(from_files(tmp_path / "out")) == [("red", "a"), ("blue", "b")]


def sheet(path, labels):
    book = Workbook()
    for row in [("text", "label"), *zip(TEXTS, labels, strict=False)]:
        book.active.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "converted",
    [
        {"1-2": date(2025, 1, 2), "3-5": date(2025, 5, 3), "10-20": date(2020, 10, 1), "6/50": date(1950, 6, 1)},
        {"1-2": "2-Jan", "3-5": "03.05.2025", "6-10": "6/10/25", "11-20": "Nov-20", "1-3": 45660},
        {"SEPT2": date(2025, 9, 2), "2024-03": date(2024, 3, 1), "1:2": time(1, 2), "1.2.2024": date(2024, 2, 1)},
        {"10%": 0.1, "12.5%": "12,50%", "0.50": 0.5, "$5": 5, "1,000": 1000, "2E3": 2000},
        {"true": True, "false": "FALSCH"},
    ],
)
def test_labels_that_a_spreadsheet_converted_are_read_as_their_classes(tmp_path, converted):
    reader, labels = FileReader(classes=list(converted)), converted.values()
    for path in (sheet(tmp_path / "a.xlsx", labels), reviews(tmp_path / "a.csv", zip(TEXTS, labels, strict=False))):
        assert reader.read(path).rows["label"][:] == list(range(len(converted)))


def test_a_converted_label_that_fits_no_single_class_is_explained(tmp_path):
    reader = FileReader(classes=["1-2", "2-1", "3-5"])
    for label, words in ((date(2025, 1, 2), "turned '1-2' or '2-1' into a date"), ("07. Okt", "turned it into a date")):
        with pytest.raises(UserError, match=f"{words}.*format Text"):
            reader.read(sheet(tmp_path / "a.xlsx", [label]))
    with pytest.raises(UserError, match="'5-3' is not among"):
        reader.read(sheet(tmp_path / "a.xlsx", ["5-3"]))


def test_training_labels_that_are_dates(tmp_path, caplog):
    assert from_files(sheet(tmp_path / "a.xlsx", ["1-2", date(2025, 1, 2), "3-5"])).classes == ["1-2", "3-5"]
    assert "are dates" not in caplog.text
    from_files(sheet(tmp_path / "a.xlsx", [date(2025, 1, 2), "50+"]))
    assert "are dates. A spreadsheet" in caplog.text


def test_the_labels_and_ids_of_questions_have_the_format_text(tmp_path):
    columns = {"label": [""], ASKED: [2], "id": ["007"], "long": [10**18], "price": [2.5]}
    write_table(tmp_path / "q.xlsx", columns, ["1-2", "3-5"])
    assert [cell.number_format for cell in load_workbook(tmp_path / "q.xlsx").active[2]] == [*"@@@@", "General"]
