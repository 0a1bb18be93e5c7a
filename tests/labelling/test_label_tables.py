"""The table of a run's labels is read back whole, by that run and by others."""

import shutil

import pandas as pd
import pytest
from openpyxl import load_workbook
from PIL import Image

from hf_divbias import Run
from hf_divbias.cli import main
from hf_divbias.data.writing import ENDINGS
from tests.tables import from_files, rows_of, write
from tests.tiny import CLASSES, image_rows, text_rows

ODD = [
    "=A1+1",
    "'=A1",
    "''@bob",
    "'tis",
    "-1,5",
    "- a list",
    "007",
    "1e3",
    "1-2",
    "TRUE",
    "NA",
    "#N/A",
    "Total",
    "text",
]
ODD += ['say "no"; or\ttab', "two\nlines", "счёт 😀", "_x0041_\x07", "??? ???"]
NAMES = {"text_column": "source", "text_pair_column": "Antwort", "label_column": "target", "group_column": "time"}


def pairs(texts):
    """Their columns have the names that the table of labels uses for its notes."""
    cycles = {"target": ["=good", "1-2"], "time": ["+north", "south", "south"]}
    columns = {name: [values[n % len(values)] for n in range(len(texts))] for name, values in cycles.items()}
    return pd.DataFrame({"source": texts, "Antwort": texts[::-1], **columns})


def facts(table):
    return sorted(table[["text", "text_pair", "label", "group"]].values.tolist())


@pytest.fixture(scope="module")
def trained(tmp_path_factory, models):
    """A run with no labels, and its copy with those of the odd texts."""
    root, texts = tmp_path_factory.mktemp("tables"), text_rows(30, 0)["text"][:]
    settings = {"model_name_or_path": models("bert"), "audit": False, "disable_tqdm": True, **NAMES}
    Run.train(train=pairs(texts), target=pairs(ODD), output_dir=root / "empty", **settings)
    Run.open(shutil.copytree(root / "empty", root / "labelled")).select(pairs(ODD))
    return root


@pytest.fixture
def run(trained, tmp_path):
    return Run.open(shutil.copytree(trained / "labelled", tmp_path / "run"))


@pytest.mark.parametrize("ending", ENDINGS)
def test_each_format_gives_another_run_the_same_labels_and_this_run_no_new_one(run, trained, tmp_path, ending):
    path, kept = tmp_path / f"labels{ending}", [run.path / "ledger.jsonl", run.path / "model/model.safetensors"]
    before = [part.read_bytes() for part in kept]
    assert main(["labels", str(run.path), "--output_file", str(path)]) == 0
    assert main(["select", str(run.path), "--selection_file", str(path)]) == 0
    assert [part.read_bytes() for part in kept] == before
    other = Run.open(shutil.copytree(trained / "empty", tmp_path / "other")).select(path).labels()
    assert facts(other) == sorted(pairs(ODD).values.tolist()) and {*other.source} == {str(path)}
    assert rows_of(from_files(path)) == list(pairs(ODD).iloc[:, :3].itertuples(index=False, name=None))


def test_the_table_says_where_labels_came_from_and_holds_no_formula(run, capsys):
    table = run.labels(run.path / "labels.xlsx")
    assert list(table) == ["text", "text_pair", "label", "group", "target", "source", "time", "asked", "labelled_row"]
    assert {*table.source} == {"<answers>"} and pd.to_datetime(table.time).is_monotonic_increasing
    assert table.target.notna().all()
    assert "f" not in {cell.data_type for row in load_workbook(run.path / "labels.xlsx").active for cell in row}
    assert [main(["labels", str(run.path), *flags]) for flags in ([], [], ["--overwrite"])] == [0, 2, 0]
    assert "holds 19 labels: =good 10, 1-2 9" in capsys.readouterr().out
    assert not pd.read_csv(run.path / "labels.csv").text.str.startswith(("=", "@"), na=False).any()
    assert main(["labels", str(run.path), "--output_file", str(run.path / "ledger.jsonl"), "--overwrite"]) == 2
    assert facts(run.select(table[:5], forget_labels=True).labels()) == facts(table[:5])
    assert run.select(forget_labels=True).labels(run.path / "none.csv").empty


def test_a_label_that_is_changed_in_the_table_reaches_its_row_though_the_text_is_damaged(run, caplog):
    table = run.labels()
    table.loc[16, "label"] = "1-2"
    damaged = table.assign(text=table.text.str[:4]).to_csv(index=False).encode("ascii", "replace")
    assert facts(run.select(write(run.path / "edited.csv", damaged)).labels()) == facts(table)
    assert "edited.csv, row 18: 'счёт 😀' / \"''@bob\" is now '1-2', and was '=good' (<answers>)" in caplog.text
    typed_over = table[:1].assign(text="a row of my own", text_pair="and its answer")
    assert facts(run.select(typed_over).labels()) == facts(pd.concat([table, typed_over]))


def test_its_headers_may_be_in_capitals_but_a_note_is_never_learnt_as_the_text(run):
    run.labels(path := run.path / "labels.csv")
    header, _, rest = path.read_text().partition("\n")
    assert [row[0] for row in rows_of(from_files(write(path, f"{header.upper()}\n{rest}")))] == ODD
    with pytest.raises(ValueError, match="No text column"):
        from_files(run.labels().drop(columns=["text", "text_pair"]))


def test_images_that_only_the_run_had_lie_beside_the_table(tmp_path):
    settings = {"model_name_or_path": "none", "num_heads": 2, "max_steps": 5, "disable_tqdm": True, "audit": False}
    rows = image_rows(6, 1)
    run = Run.train(train=image_rows(20), selection=rows, output_dir=tmp_path / "run", **settings)
    run.labels(path := tmp_path / "out/labels.xlsx")
    before = (run.path / "ledger.jsonl").read_bytes()
    run.select(path)
    moved = path.parent.rename(tmp_path / "moved") / path.name
    run.select(shutil.copy(moved, run.path))  # No image lies where this one says.
    assert (run.path / "ledger.jsonl").read_bytes() == before
    shutil.rmtree(run.path)
    table = Run.train(train=moved, selection=moved, output_dir=tmp_path / "other", **settings).labels()
    assert [Image.open(name).tobytes() for name in table.image] == [image.tobytes() for image in rows["image"]]
    assert list(table.label) == [CLASSES[label] for label in rows["label"]]
