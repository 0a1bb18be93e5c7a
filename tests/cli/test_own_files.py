"""From a user's files through `train`, `ask` and `select` to `evaluate` and `predict`."""

import csv
import json
import shutil

import pytest
import torch
from datasets import Dataset, DatasetDict
from huggingface_hub import ModelCard
from openpyxl import load_workbook
from PIL import Image
from transformers import pipeline

from hf_divbias.cli import main
from tests.tables import paint
from tests.tiny import CLASSES, flags, image_rows, results, text_rows, weights


def command(*words, status=0):
    assert main(list(map(str, words))) == status


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write(path, rows, **options):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(rows)
    return path


def reviews(count, seed, shifted):
    rows = enumerate(text_rows(count, seed, shifted))
    return [{"ticket": f"=T{n}", "Review": row["text"], "Sentiment": CLASSES[row["label"]]} for n, row in rows]


def answered(rows):
    return [row | {"label": "Good " if "great" in row["Review"] else "BAD"} for row in rows]


def unseen(rows, *seen):
    return [row for row in rows if row["Review"] not in {other["Review"] for part in seen for other in part}]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("own")
    splits = {"train": (200, 0, False), "target": (120, 1, True), "test": (100, 2, True)}
    files = {f"{name}_file": write(folder / f"{name}.csv", reviews(*how)) for name, how in splits.items()}
    settings = {"model_name_or_path": models("bert"), "num_heads": 6, "max_steps": 100, "learning_rate": 0.03}
    command("train", *flags(output_dir=folder / "run", **files, **settings))
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained / "run", tmp_path / "run")


def test_before_selection_the_model_is_the_control_and_says_so(run):
    assert results(run)["data"]["columns"] == {"text": "Review", "label": "Sentiment"}
    assert results(run)["splits"]["test"]["heads"]["selected_head"] == "control"
    assert "is still the plain control" in (run / "report.html").read_text()


def test_ask_writes_new_rows_without_their_labels_and_keeps_filled_ones(run, trained, capsys):
    command("ask", run)
    rows, target = read(run / "questions.csv"), read(trained / "target.csv")
    assert list(rows[0]) == ["number", "Review", "label", "asked_row", "ticket"]
    assert len({row["Review"] for row in rows} - {row["Review"] for row in read(trained / "train.csv")}) == 32
    for row in rows:
        source = target[int(row["asked_row"]) - 2]
        assert (row["label"], row["Review"], row["ticket"]) == ("", source["Review"], "'" + source["ticket"])
    command("ask", run)
    assert read(run / "questions-2.csv") == rows
    command("ask", run, "--output_file", run / "questions.csv", status=2)
    assert "--overwrite" in capsys.readouterr().err


def test_a_partly_filled_file_selects_the_model_that_a_pipeline_then_is(run, trained, capsys):
    command("ask", run)
    rows = read(run / "questions.csv")
    command("select", run, "--selection_file", write(run / "a.csv", answered(rows[:25]) + rows[25:], delimiter=";"))
    found, test = results(run), read(trained / "test.csv")
    assert (found["choices"]["selection"]["rows"], found["splits"]["selection"]["left_out"]) == (25, 7)
    assert "refitted with 25 labels" in capsys.readouterr().out
    assert found["candidates"]["adapted"]["fitted_on"] == "selection"
    test = unseen(test, read(trained / "train.csv"), rows[:25])
    said = pipeline("text-classification", run / "model")([row["Review"] for row in test])
    right = sum(answer["label"] == row["Sentiment"] for answer, row in zip(said, test, strict=True))
    assert right / len(test) == found["splits"]["test"]["accuracy"]
    assert "was refitted with" in (run / "report.html").read_text()


def test_a_workbook_chooses_as_a_csv_does(run, trained):
    command("ask", run, "--output_file", run / "q.xlsx")
    book = load_workbook(run / "q.xlsx")
    for _, text, label, *_ in book.active.iter_rows(min_row=2):
        label.value = "good" if "great" in text.value else "bad"
    book.save(run / "q.xlsx")
    command("select", run, "--selection_file", run / "q.xlsx", "--rule", "likelihood")
    first = results(run)["choices"]
    command("select", run, "--head", "control")
    command("ask", trained / "run", "--output_file", run / "q.csv")
    command("select", run, "--selection_file", write(run / "q.csv", answered(read(run / "q.csv"))), "--rule=likelihood")
    assert results(run)["choices"] == first


def test_a_head_by_its_id_and_back(run):
    before = weights(run / "model")
    command("select", run, "--head", "diverse-3")
    test = results(run)["splits"]["test"]
    assert test["accuracy"] == test["heads"]["each"]["diverse-3"]
    assert not torch.equal(weights(run / "model")["classifier.weight"], before["classifier.weight"])
    command("select", run, "--head", "control")
    torch.testing.assert_close(weights(run / "model"), before)


@pytest.mark.parametrize(
    ("label", "words", "message"),
    [
        ("", ["--selection_file", "a.csv"], "none has a label"),
        ("god", ["--selection_file", "a.csv"], "Did you mean 'good'?"),
        ("", ["--head", "diverse-99"], "There is no head"),
        ("", [], "--selection_file"),
    ],
)
def test_a_mistake_in_select_leaves_the_run_as_it_was(run, monkeypatch, capsys, label, words, message):
    monkeypatch.chdir(run)
    write(run / "a.csv", [{"Review": "the film", "label": label}])
    before = results(run)
    command("select", run, *words, status=2)
    assert message in capsys.readouterr().err
    assert results(run) == before


def test_evaluate_and_predict_agree_with_the_run(run, trained, tmp_path):
    rows = unseen(read(trained / "test.csv"), read(trained / "train.csv"))
    rows = [row | {"opening": row["Review"].split()[0]} for row in rows]
    file, wanted = write(tmp_path / "rows.csv", rows), results(run)["splits"]["test"]["accuracy"]
    model = shutil.copytree(run / "model", tmp_path / "stock")
    command("evaluate", model, "--test_file", file, "--group_column", "opening", "--output_file", tmp_path / "s.json")
    command("predict", run, "--target_file", file, "--output_file", tmp_path / "said.csv")
    (scores,) = json.loads((tmp_path / "s.json").read_text())["splits"].values()
    said = read(tmp_path / "said.csv")
    assert scores["accuracy"] == wanted == sum(row["prediction"] == row["Sentiment"] for row in said) / len(rows)
    group = [row["prediction"] == "good" for row in said if (row["Sentiment"], row["opening"]) == ("good", "north")]
    assert scores["groups"]["good / north"] == {"rows": len(group), "accuracy": sum(group) / len(group)}


def test_a_backbone_without_a_trained_head_is_not_evaluated(models, trained, capsys):
    command("evaluate", models("bert"), "--test_file", trained / "test.csv", status=2)
    assert "no trained classifier" in capsys.readouterr().err


def test_image_folders_with_a_contact_sheet(train, models, tmp_path):
    truth = {}
    for split, seed in (("photos", 0), ("new", 1)):
        for number, row in enumerate(image_rows(20, seed)):
            path = tmp_path / split / (CLASSES[row["label"]] if split == "photos" else "") / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            row["image"].save(path)
            truth[str(path)] = CLASSES[row["label"]]
    files = {"train_file": tmp_path / "photos", "target_file": tmp_path / "new"}
    run = train(**files, model_name_or_path=models("timm"), num_heads=3, max_steps=100, learning_rate=0.03)
    command("ask", run, "--rows", 6)
    assert Image.open(run / "questions.png").width > 300
    rows = [row | {"label": truth[row["image"]]} for row in read(run / "questions.csv")]
    command("select", run, "--selection_file", write(run / "questions.csv", rows))
    said = pipeline("image-classification", run / "model")([row["image"] for row in rows], top_k=1)
    assert [answer[0]["label"] for answer in said] == [row["label"] for row in rows]


def test_after_select_the_card_names_the_base_model_and_repeats_the_choice(run, tmp_path):
    config = run / "heads/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model": "owner/base"}))
    answers = write(tmp_path / "answers.csv", reviews(30, 5, True))
    for words in (["--head", "diverse-1"], ["--selection_file", answers], *2 * [["--rule", "likelihood"]]):
        command("select", run, *words)
    card = ModelCard.load(run / "model/README.md")
    assert card.data.base_model == "owner/base"
    assert [line for line in card.text.splitlines() if line.startswith("hf-divbias select OUT")] == [
        "hf-divbias select OUT --selection_file YOUR_SELECTION_FILE",
        "hf-divbias select OUT --selection_rule likelihood",
    ]


def test_evaluate_warns_of_rows_that_made_the_choice(run, tmp_path, caplog):
    command("ask", run)
    answers = write(tmp_path / "answers.csv", answered(read(run / "questions.csv")))
    command("select", run, "--selection_file", answers)
    caplog.clear()
    command("evaluate", run, "--test_file", answers)
    assert "do not show accuracy in use" in caplog.text
    assert f"32 rows of {answers} stand in the run's selection" in caplog.text


def test_the_report_names_the_words_that_give_the_label_away(run):
    (finding,) = [one for one in results(run)["data"]["findings"] if "may be shortcuts" in one]
    assert "'north'" in finding and "film" not in finding
    assert "may be shortcuts" in (run / "report.html").read_text()


@pytest.mark.parametrize("source", ["train_file", "dataset"])
def test_an_environment_column_of_any_name_is_offered_and_gives_the_groups(train, models, tmp_path, capsys, source):
    rows = [row | {"Site": "ab"[n % 2]} for n, row in enumerate(reviews(40, 0, False))]
    DatasetDict(train=Dataset.from_list(rows)).save_to_disk(tmp_path / "rows")
    data = {"train_file": write(tmp_path / "rows.csv", rows), "dataset": tmp_path / "rows"}
    settings = {source: data[source], "method": "irm", "model_name_or_path": models("bert"), "max_steps": 2}
    train(status=2, **settings)
    assert "among: ticket, Review, Sentiment, Site." in capsys.readouterr().err
    found = results(train(environment_column="site", **settings))
    assert set(found["splits"]["train"]["groups"]) == {"bad / a", "bad / b", "good / a", "good / b"}
    assert found["data"]["columns"]["group"] == "Site"


@pytest.mark.parametrize("flag", ["--train_file", "--dataset"])
def test_an_archive_must_be_unpacked(tmp_path, capsys, flag):
    (tmp_path / "shapes.tar.gz").touch()
    command("train", flag, tmp_path / "shapes.tar.gz", "--output_dir", tmp_path / "run", status=2)
    assert "is an archive. Unpack it" in capsys.readouterr().err


def test_an_image_in_two_classes_is_noted(tmp_path, models):
    paint(tmp_path / "shapes", red=["a/1.png", "b/1.png"], blue=["a/2.png"], green=["b/2.png"])
    settings = flags(model_name_or_path=models("timm"), method="erm", max_steps=1, output_dir=tmp_path / "run")
    command("train", "--train_file", tmp_path / "shapes", *settings)
    assert (
        "1 image of train stands, byte for byte, under both 'a' and 'b'"
        in results(tmp_path / "run")["data"]["findings"][0]
    )
