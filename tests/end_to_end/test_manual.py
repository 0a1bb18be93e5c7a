"""The commands and programs of the manual, as they stand there."""

import csv
import re
import shlex
import sys
from importlib import import_module
from pathlib import Path

import pytest

from hf_divbias import Run, builders
from hf_divbias.cli import main
from hf_divbias.heads.pool import KINDS
from hf_divbias.run.backbones import DEFAULT_BACKBONES
from hf_divbias.settings import resolve as settings
from hf_divbias.training.methods import METHODS
from tests.tiny import CLASSES, ROOT, image_rows, results, text_rows


def blocks(page, languages="bash|python"):
    return re.findall(rf"```({languages})\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def follow(page, answer=None, languages="bash|python", failing=()):
    for language, code in blocks(page, languages):
        if language == "python":
            exec(code, {})
            continue
        for line in code.replace("\\\n", "").splitlines():
            words = shlex.split(line)[1:]
            assert main(words) == (words[0] in failing)
            if words[0] == "ask":
                write(words[-1], [row | {"label": answer(row)} for row in read(words[-1])])


def read(name):
    return list(csv.DictReader(Path(name).read_text("utf-8-sig").splitlines()))


def write(name, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


def reviews(count, seed):
    rows = text_rows(count, seed, shifted=seed > 0)
    return [{"text": row["text"], "label": CLASSES[row["label"]], "site": row["environment"]} for row in rows]


@pytest.fixture
def backbones(models, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(DEFAULT_BACKBONES, "text", models("distilbert"))
    monkeypatch.setitem(DEFAULT_BACKBONES, "image", models("timm"))


def test_the_text_tutorial(backbones):
    write("reviews.csv", reviews(200, 0))
    write("new.csv", [{"text": row["text"]} for row in reviews(200, 1)])
    write("test.csv", reviews(20, 2))
    follow("tutorial-text.md", lambda row: CLASSES["great" in row["text"]])
    assert results(Path("runs/reviews"))["choices"]["selection"]["rows"] == 32
    assert sum(row["prediction"] == CLASSES["great" in row["text"]] for row in read("predictions.csv")) > 150


def test_the_tutorial_of_three_months(backbones, capsys):
    def answer(row):
        return "fraud" if "fraud" in row["text"] else CLASSES["great" in row["text"]]

    def month(seed, opening="", frauds=0):
        texts = [opening + row["text"] for row in reviews(150, seed)]
        return [{"text": text} for text in texts + [f"{'fraud ' * 12}{text}" for text in texts[:frauds]]]

    write("tickets.csv", reviews(200, 0))
    write("march.csv", month(1))
    write("april.csv", month(2, "the the "))
    write("may.csv", month(3, "the the ", frauds=25))
    write("checked.csv", [row | {"label": answer(row)} for row in month(4, "the the ", frauds=25)])
    follow("tutorial-months.md", answer, failing=["audit"])
    history = Run.open("runs/router").history()
    assert history[["labels", "classes"]].to_numpy().tolist() == [[0, 2], [32, 2], [64, 2], [96, 3]]
    assert list(history.in_use) == [False, False, True, False] and "unlike any class" in capsys.readouterr().out
    assert {row["target"] for row in read("labels.csv")} == {"march.csv", "april.csv", "may.csv"}
    frauds = [row["prediction"] for row in read("routed.csv") if answer(row) == "fraud"]
    assert frauds.count("fraud") >= 0.8 * len(frauds)


def test_the_image_tutorial(backbones):
    truth = {}
    for seed, (split, count) in enumerate({"photos": 20, "new": 36, "test": 4}.items()):
        for number, row in enumerate(image_rows(count, seed)):
            name = ("cat", "dog")[row["label"]]
            path = Path(split, "" if split == "new" else name, f"{number or 'a'}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            row["image"].save(path)
            truth[path.name] = name
    follow("tutorial-images.md", lambda row: truth[Path(row["image"]).name])
    assert sum(row["prediction"] == truth[row["image"]] for row in read("predictions.csv")) > 32


def test_the_commands_for_irm_and_the_baselines(backbones):
    rows = reviews(40, 0)
    others = {row["label"] for row in rows}
    write("tickets.csv", rows + [row | {"label": min(others - {row["label"]})} for row in rows[:8]])
    for name in ("reviews.csv", "test.csv"):
        write(name, [row | {"source": row["site"]} for row in reviews(24, 1)])
    follow("irm.md", languages="bash")
    follow("baselines.md")
    assert [results(Path("runs", name))["method"] for name in ("irm", "inferred", "dro")] == ["irm", "irm", "group_dro"]


@pytest.mark.parametrize("page", ["irm.md", "diverse-heads.md"])
def test_the_python_examples(backbones, page):
    ((_, code),) = blocks(page, "python")
    names = {"train": text_rows(24).rename_column("environment", "site"), "selection": text_rows(8, 1, True)}
    names["target"] = text_rows(20, 2, True).remove_columns("label")
    exec(code.replace("distilbert/distilbert-base-uncased", DEFAULT_BACKBONES["text"]), names)
    assert names["trainer"].state.global_step > 0


def example_module(monkeypatch, name, index):
    """Import an example of extending.md from a file, which is where the commands look for flags."""
    Path(f"{name}.py").write_text(blocks("extending.md", "python")[index][1])
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, name, import_module(name))
    return sys.modules[name]


def test_adding_a_kind_of_head(backbones, monkeypatch, train, texts):
    example_module(monkeypatch, "nearest", 0)
    monkeypatch.setitem(KINDS, "nearest", "nearest:NearestMean")
    run = Run.open(train(dataset=texts, num_heads=2, max_steps=5))
    assert run.results.splits["train"].heads.each["nearest"] > 0.7
    assert run.select(head="nearest").results.candidates["nearest"].kind == "nearest"
    for page in ("report.html", "model/README.md"):
        assert "the nearest class mean of 60 training rows" in (run.path / page).read_text()


def test_adding_a_method(backbones, monkeypatch, request, train, texts):
    example_module(monkeypatch, "worst", 1)
    monkeypatch.setitem(METHODS, "worst", "worst:WORST")
    settings.all_fields.cache_clear()
    request.addfinalizer(settings.all_fields.cache_clear)
    run = train(dataset=texts, method="worst", gap_weight=3, max_steps=2, logging_steps=1)
    first = results(run)["history"][0]
    assert first["penalty"] > 0
    assert first["loss"] == pytest.approx(first["risk"] + 3 * first["penalty"], abs=1e-3)
    card = (run / "model/README.md").read_text()
    assert "worst environment" in card and "`gap_weight` | 3" in card and "Plain training" not in card


def test_adding_a_data_set(backbones, monkeypatch, train):
    monkeypatch.setitem(sys.modules, "hf_divbias.builders.tagged", example_module(monkeypatch, "tagged", 2))
    monkeypatch.setattr(builders, "NAMES", [*builders.NAMES, "tagged"])
    found = results(train(dataset="tagged", dataset_options=["size=40"], num_heads=2, max_steps=5))
    assert found["data"]["rows"] == {"train": 40, "selection": 40, "test": 40}
    assert len(found["splits"]["test"]["groups"]) == 4


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        heading = rf"(?im)^#+ {anchor.replace('-', '[ -]')}$"
        assert not anchor or re.search(heading, re.sub("[`.?]", "", target.read_text())), anchor
