"""Whatever the order of answers, skips, kills and commands, from two writers, a run holds each row's latest answer."""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

from hf_divbias import Run
from hf_divbias.cli import main
from hf_divbias.labelling.screen import class_keys
from hf_divbias.labelling.session import SKIP
from hf_divbias.storage.ledger import Entry, Event, Ledger
from hf_divbias.storage.rows import StoredRows
from tests.tiny import CLASSES, text_rows


class Killed(BaseException):
    pass


def frame(count, seed):
    rows = text_rows(count, seed, seed > 0).to_pandas().drop_duplicates("text", ignore_index=True)
    return pd.DataFrame({"text": rows.text + " the" * seed, "label": [CLASSES[label] for label in rows.label]})


TARGET = frame(24, 1)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, models):
    settings = {"model_name_or_path": models("bert"), "audit": False, "disable_tqdm": True}
    return Run.train(train=frame(40, 0), target=TARGET, output_dir=tmp_path_factory.mktemp("writers"), **settings).path


@pytest.fixture
def path(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def page_of(path, round_size=3):
    return Run.open(path)._labelling(1000, round_size)


def held(path):
    return {entry.inputs[0]: entry.label for entry in Run.open(path)._folder.ledger.read().labels.values()}


def killed_at(count, monkeypatch, command):
    """Run a command that dies at its nth rename, and leaves what it has written."""
    calls = iter(range(count - 1))

    def dying(real):
        def call(*arguments, **named):
            if next(calls, None) is None:
                raise Killed
            return real(*arguments, **named)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(os, name, dying(getattr(os, name)))
        try:
            command()
        except Killed:
            return True
    return False


@pytest.mark.parametrize("seed", range(3))
def test_the_run_holds_each_rows_latest_answer(path, monkeypatch, seed):
    rng, pages = random.Random(seed), [page_of(path), page_of(path)]
    history = []  # Of (text, label or None for a skip), as the test knows it.
    given = []  # Of (row, answer): those of either page, before or after a restart, that no file has overruled.

    def wanted():
        return {text: label for text, label in history if label}

    for _ in range(40):
        who = rng.randrange(2)
        page, action = (
            pages[who],
            rng.choices(["answer", "undo", "restart", "select", "forget", "ask"], [9, 2, 1, 2, 0.3, 1])[0],
        )
        row = rng.choice(given)[0] if given and rng.random() < 0.2 else page.current  # A change of mind, or a new row.
        if action == "answer" and row is not None:
            label = rng.choice([SKIP, 0, 1])
            history.append(answer := [page.inputs(row)[0], None if label == SKIP else CLASSES[label]])
            given.append((row, answer))
            page.answer(row, label)
            page.refit_if_due()
        elif action == "undo" and given:
            undone = given.pop()[1]
            history = [answer for answer in history if answer is not undone]
            page.undo(page.undoable()[-1].row)
        elif action == "restart":  # It was killed while it wrote a line.
            with (path / "ledger.jsonl").open("a") as file:
                file.write('{"event":"label","row":1,"la')
            pages[who] = page_of(path)
        elif action in ("select", "forget"):
            rows = TARGET.sample(3, random_state=rng.randrange(99)).assign(label=rng.choices(CLASSES, k=3))
            after = (history if action == "select" else []) + rows.values.tolist()
            before = (path / "results.json").read_bytes(), len(Ledger(path / "ledger.jsonl").entries())
            run, forget = Run.open(path), action == "forget"
            died = killed_at(rng.randrange(1, 30), monkeypatch, lambda: run.select(rows, forget_labels=forget))  # noqa: B023
            Run.open(path)
            if not died or len(Ledger(path / "ledger.jsonl").entries()) > before[1]:
                history = after
                given = [one for one in given if action == "select" and one[1][0] not in {*rows.text}]
                assert run.results.choice.rows == len(wanted())
            else:
                assert (path / "results.json").read_bytes() == before[0]
        elif action == "ask" and (answered := {text for text, _ in history}) != {*TARGET.text}:
            assert {*Run.open(path).ask(100).text} == {*TARGET.text} - answered
        assert held(path) == wanted()
        assert [entry.row for entry in page.undoable()] == [row for row, _ in given]
    pages[0].finish()
    fitted = StoredRows.load(path / "rows").splits["selection"]
    assert sorted(CLASSES[label] for label in fitted.labels) == sorted(wanted().values())


def test_answers_that_a_killed_page_left_count_for_ask_and_select_and_can_be_forgotten(path):
    page, texts = page_of(path, round_size=8), []
    for label in (0, 1, SKIP):
        texts += page.inputs()
        page.answer(page.current, label)
    run = Run.open(path)
    assert not {*run.ask(100).text} & {*texts}
    assert run.select().results.choice.rows == 2
    run.select(pd.DataFrame({"text": texts[:1], "label": "good"}))
    assert page_of(path).count == 2 and held(path)[texts[0]] == "good"
    run.select(forget_labels=True)
    assert page_of(path).count == 0 and {*run.ask(100).text} == {*TARGET.text}


def test_a_refit_follows_each_round_of_labels_and_skips_do_not_count(path):
    page, fitted = page_of(path, round_size=3), []
    for label in (SKIP, 0, 1, 0, SKIP, 1, 0, 1):
        page.answer(page.current, label)
        shown = page.current
        page.refit_if_due()
        assert page.current == shown
        fitted.append(getattr(Run.open(path).results.choice, "rows", 0))
    assert fitted == [0, 0, 0, 3, 3, 3, 3, 6]


def test_a_label_from_a_file_is_changed_though_its_row_is_not_in_the_target(path):
    Run.open(path).select(pd.DataFrame({"text": ["great great", "awful awful"], "label": "good"}))
    page = page_of(path)
    (row,) = (row for row in page.answers.labels if page.inputs(row) == ["awful awful"])
    page.answer(row, CLASSES.index("bad"))
    assert held(path) == {"great great": "good", "awful awful": "bad"}
    page.undo(row)
    page.undo(row)
    assert held(path)["awful awful"] == "good"


@pytest.mark.parametrize(
    ("classes", "keys"),
    [
        (["bad", "good"], "12"),
        (["LABEL_0", "LABEL_1"], "01"),
        (["2 stars", "1 star", "5 stars"], "215"),
        (["-1", "0", "1"], "201"),
        (["mp3", "vinyl"], "12"),
        (["LABEL_0", "LABEL_1", "other"], "012"),
        (["1", "10", *"23456789"], "1023456789"),
    ],
)
def test_no_class_has_the_key_that_names_another(classes, keys):
    assert class_keys(classes) == list(keys)


def test_writers_at_the_same_moment_lose_no_line(tmp_path):
    def write(source):
        for row in range(40):
            Ledger(tmp_path / "ledger").append(
                [Entry(event=Event.LABEL, source=source, row=row, inputs=["a\n" * 9999])]
            )

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, "abc"))
    found = [(entry.source, entry.row) for entry in Ledger(tmp_path / "ledger").entries()]
    assert sorted(found) == [(source, row) for source in "abc" for row in range(40)]


def test_a_read_only_run_is_asked_and_left_as_it_is(path, tmp_path, monkeypatch, capsys):
    """Modes do not bind root, so the system's answer is imitated."""
    before = {file: file.stat().st_mtime_ns for file in (path, *path.rglob("*"))}
    monkeypatch.setattr(os, "access", lambda name, mode: not Path(name).is_relative_to(path))
    assert main(["ask", str(path), "--rows", "4", "--output_file", str(tmp_path / "q.csv")]) == 0
    assert main(["ask", str(path)]) == 2 and "--output_file" in capsys.readouterr().err
    assert main(["select", str(path), "--head", "control"]) == 2 and "read-only" in capsys.readouterr().err
    assert len(pd.read_csv(tmp_path / "q.csv")) == 4
    assert {file: file.stat().st_mtime_ns for file in (path, *path.rglob("*"))} == before


def test_a_page_counts_the_labels_of_the_current_target(path):
    run = Run.open(path).select(TARGET[:5])
    page = run._labelling(4, 3, frame(24, 2))
    earlier = next(iter(page.answers.labels))
    page.answer(earlier, "bad")
    page.answer(page.current, "good")
    assert (page.count, page.goal, page_of(path).count, len(page.answers.labels)) == (1, 4, 1, 6)


def test_a_class_that_was_fitted_and_then_undone_leaves_the_model(path):
    page = page_of(path, round_size=2)
    for name in ("good", "fruad"):
        page.answer(row := page.current, name)
    page.refit_if_due()
    assert page.results.classes == [*CLASSES, "fruad"]
    page.undo(row)
    assert page.classes == list(CLASSES)
    page.answer(row, "fraud")
    page.finish()
    assert Run.open(path).results.classes == [*CLASSES, "fraud"]
