"""A filled sheet counts by its ids, whatever became of its texts, and is never written over."""

import itertools
import json
import shutil

import pandas as pd
import pytest
from openpyxl import load_workbook

from hf_divbias import Run
from hf_divbias.cli import main
from tests.tiny import CLASSES, image_rows, text_rows, weights

WORDS = ["доставка", "оплата", "посылка", "счёт", "куртка", "лампа", "матрас"]


def reviews(count, seed):
    """Each text has Russian words of its own, which a Western code page loses."""
    rows = text_rows(count, seed, shifted=seed > 0).to_pandas()
    tails = itertools.islice(itertools.permutations(WORDS, 4), seed * 100, None)
    texts = [f"{text}, {' '.join(tail)}" for text, tail in zip(rows.text, tails, strict=False)]
    return pd.DataFrame({"text": texts, "label": [CLASSES[label] for label in rows.label]})


def answered(questions):
    return questions.assign(label=[CLASSES["great" in text] for text in questions.text])


def counted(run):
    return {tuple(entry.inputs): entry.label for entry in run._folder.ledger.read().labels.values()}


@pytest.fixture(scope="module")
def quick(models):
    return {"model_name_or_path": models("bert"), "audit": False, "disable_tqdm": True}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, quick):
    """A run that has asked nothing, a sheet that its twin asked, and the weights that this sheet gives."""
    root = tmp_path_factory.mktemp("sheets")
    reviews(60, 0).to_csv(root / "train.csv", index=False)
    reviews(40, 1).drop(columns="label").assign(ticket=range(40)).to_csv(root / "new.csv", index=False)
    Run.train(train=root / "train.csv", target=root / "new.csv", output_dir=root / "run", **quick)
    twin = Run.open(shutil.copytree(root / "run", root / "twin"))
    sheet = answered(twin.ask(12))
    return root, sheet, weights(twin.select(sheet).path / "model")


@pytest.fixture
def run(trained, tmp_path):
    return Run.open(shutil.copytree(trained[0] / "run", tmp_path / "run"))


def select(run, sheet, *flags, encoding="utf-8"):
    (path := run.path / "filled.csv").write_bytes(sheet.to_csv(index=False).encode(encoding, "replace"))
    return main(["select", str(run.path), "--selection_file", str(path), *flags])


DAMAGE = {
    "cut": lambda sheet: sheet.assign(text=sheet.text.str[:9]),
    "dropped": lambda sheet: sheet.drop(columns="text"),
    "only ids and labels": lambda sheet: sheet[["asked_row", "label"]],
    "comments in its place": lambda sheet: sheet.drop(columns="text").assign(comment="hard one"),
    "emptied": lambda sheet: sheet.assign(text=""),
    "taken for a formula": lambda sheet: sheet.assign(text=["#NAME?", *sheet.text[1:]]),
    "opened in a wrong code page": lambda sheet: sheet.assign(text=[t.encode().decode("latin-1") for t in sheet.text]),
    "in capitals, ids as floats": lambda sheet: sheet.assign(
        text=sheet.text.str.upper(), asked_row=sheet.asked_row / 1
    ),
}


@pytest.mark.parametrize(
    ("damage", "encoding", "flags"),
    [
        *((name, "utf-8", []) for name in DAMAGE),
        (None, "cp1252", []),
        (None, "cp1251", []),
        (None, "cp1251", ["--encoding", "cp1252"]),
    ],
)
def test_a_damaged_sheet_gives_the_model_of_the_intact_one(run, trained, damage, encoding, flags):
    _, sheet, wanted = trained
    assert select(run, DAMAGE[damage](sheet) if damage else sheet, *flags, encoding=encoding) == 0
    assert counted(run) == {(text,): label for text, label in zip(sheet.text, sheet.label, strict=True)}
    assert all(tensor.equal(wanted[name]) for name, tensor in weights(run.path / "model").items())


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize(
    "moved",
    [
        lambda texts: sorted(texts),
        lambda texts: [texts[1], texts[0], *texts[2:]],
        lambda texts: [text[:-5] for text in sorted(texts)],
    ],
)
def test_texts_beside_the_ids_of_other_rows_are_refused(run, trained, capsys, moved, recorded):
    sheet = answered(run.ask(12)) if recorded else trained[1]
    assert select(run, sheet.assign(text=moved(list(sheet.text)))) == 2
    assert "delete the column asked_row" in capsys.readouterr().err and not counted(run)


def test_a_sheet_from_other_rows_counts_by_its_own_questions_even_if_translated(run):
    other = reviews(30, 2)
    sheet = answered(run.ask(6, target=other))
    run.select(sheet.assign(text=[f"a translation, number {number}" for number in sheet.number]))
    assert counted(run) == {(text,): label for text, label in other.values[sheet.index]}


def test_another_runs_sheet_counts_by_its_texts_unless_those_are_lost(run, trained, capsys):
    sheet = answered(Run.open(trained[0] / "twin").ask(6, target=reviews(30, 3)))
    run.ask(32)
    assert select(run, sheet.assign(text="??? ????? ??? film"), encoding="cp1252") == 2
    assert "garbled" in capsys.readouterr().err
    assert select(run, sheet) == 0
    assert counted(run) == {(text,): label for text, label in zip(sheet.text, sheet.label, strict=True)}


def test_train_takes_a_damaged_sheet_by_its_ids_too(trained, quick, tmp_path):
    root, sheet, _ = trained
    rows = {"train": root / "train.csv", "target": root / "new.csv", "selection": DAMAGE["cut"](sheet)}
    assert {*counted(Run.train(**rows, output_dir=tmp_path, **quick))} == {(text,) for text in sheet.text}


def test_the_sheet_counts_after_the_target_file_is_gone(trained, quick, tmp_path):
    target = shutil.copy(trained[0] / "new.csv", tmp_path)
    run = Run.train(train=trained[0] / "train.csv", target=target, output_dir=tmp_path / "run", **quick)
    (tmp_path / "new.csv").unlink()
    assert len(counted(run.select(trained[1].drop(columns="text")))) == 12
    assert list(run.ask(2)) == ["number", "text", "label", "asked_row", "ticket"]


FILLED = {
    "in cp1251": lambda sheet: sheet.to_csv(index=False).encode("cp1251"),
    "in UTF-16": lambda sheet: sheet.to_csv(index=False).encode("utf-16"),
    "headed Label": lambda sheet: sheet.rename(columns={"label": "Label"}).to_csv(index=False).encode(),
    "headed answer": lambda sheet: sheet.rename(columns={"label": "answer"}).to_csv(index=False).encode(),
    "in a new column": lambda sheet: sheet.assign(mine=sheet.label, label="").to_csv(index=False).encode(),
    "misspelt": lambda sheet: sheet.assign(label="goood").to_csv(index=False).encode(),
    "with a stray quote": lambda sheet: sheet.to_csv(index=False).replace(',"', ',""', 1).encode(),
    "without its ids": lambda sheet: sheet[["text", "label"]].to_csv(index=False).encode(),
}


@pytest.mark.parametrize("form", FILLED)
def test_a_filled_sheet_is_never_written_over(run, trained, capsys, form):
    (path := run.path / "q.csv").write_bytes(content := FILLED[form](trained[1]))
    assert main(["ask", str(run.path), "--output_file", str(path), "--overwrite"]) == 2
    assert path.read_bytes() == content and "is not replaced" in capsys.readouterr().err


def test_an_empty_sheet_or_one_that_was_taken_in_is_written_over(run):
    for name in ("q.csv", "q.xlsx"):
        run.ask(4, output_file=run.path / name)
        run.ask(5, output_file=run.path / name, overwrite=True)
    book = load_workbook(path := run.path / "q.xlsx")
    book.active["C2"] = "Good"
    book.save(path)
    with pytest.raises(ValueError, match="holds 1 labels"):
        run.ask(4, output_file=path, overwrite=True)
    assert len(run.select(path).ask(4, output_file=path, overwrite=True)) == 4


def test_rejected_labels_are_listed_and_not_asked_again_until_they_are_mended(run):
    sheet = answered(run.ask(8))
    assert select(run, sheet.assign(label=["unsure", *sheet.label[1:]]), "--skip_bad_rows") == 0
    (line,) = json.loads((run.path / "results.json").read_text())["data"]["bad_rows"]
    assert "row 2: the label 'unsure'" in line and "unsure" in (run.path / "report.html").read_text()
    assert not {*run.ask(40).index} & {*sheet.index}
    assert (run.select(sheet).results.data.bad_rows, run.results.choice.rows) == ([], 8)


def test_texts_that_differ_only_in_capitals_are_different_rows(quick, tmp_path):
    train = reviews(30, 0)
    shouted = train.assign(text=train.text.str.upper())
    run = Run.train(train=train, target=shouted[:10], test=shouted[10:], output_dir=tmp_path, **quick)
    assert (run.results.splits["test"].rows, len(run.ask(10))) == (20, 10)
    assert run.select(train[:3], shouted[:3]).results.choice.rows == 6


def test_images_count_by_their_ids_after_their_copies_are_deleted_and_the_run_is_moved(tmp_path):
    settings = {"model_name_or_path": "none", "num_heads": 2, "max_steps": 5, "disable_tqdm": True, "audit": False}
    run = Run.train(train=image_rows(20), target=image_rows(10, 1), output_dir=tmp_path / "run", **settings)
    sheet = run.ask(4, output_file=tmp_path / "q.csv")
    sheet = sheet.assign(label=[CLASSES[index % 2] for index in sheet.index])
    with pytest.raises(ValueError, match="the image is not that of the row"):
        run.select(sheet.assign(image=list(sheet.image[::-1])))
    shutil.rmtree(tmp_path / "q_images")
    moved = Run.open(run.path.rename(tmp_path / "moved")).select(sheet)
    assert sorted([*sheet.index, *moved.ask(10).index]) == list(range(10))


def test_a_row_that_was_typed_over_counts_as_it_stands_and_a_corrected_one_by_its_id(run):
    sheet = answered(run.ask(6))
    run.select(sheet.assign(text=["a ticket of my own", f"{sheet.text.iloc[1]} indeed", *sheet.text[2:]]))
    assert {*counted(run)} == {("a ticket of my own",), *((text,) for text in sheet.text[1:])}


@pytest.mark.parametrize("kept", [{}, {"label": ""}])
def test_answers_may_stand_in_a_column_that_is_named(run, trained, kept):
    assert select(run, trained[1].rename(columns={"label": "Queue"}).assign(**kept), "--label_column", "Queue") == 0
    assert len(counted(run)) == 12


def test_the_target_file_is_not_written_over_and_a_sheet_with_listed_rejects_is(run, trained):
    with pytest.raises(ValueError, match="is the run's target file"):
        run.ask(4, output_file=trained[0] / "new.csv", overwrite=True)
    assert select(run, trained[1].assign(label=["unsure", *trained[1].label[1:]]), "--skip_bad_rows") == 0
    assert len(run.ask(4, output_file=run.path / "filled.csv", overwrite=True)) == 4


def test_a_workbook_offers_the_classes_and_lets_another_be_typed(run):
    run.ask(2, output_file=run.path / "q.xlsx")
    (menu,) = load_workbook(run.path / "q.xlsx").active.data_validations.dataValidation
    assert menu.type == "list" and not menu.showErrorMessage
