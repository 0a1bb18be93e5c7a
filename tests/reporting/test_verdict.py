"""The verdict on made-up results: what holds for all of them, and then case by case."""

import ast
import json
import re
import shlex
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from rich.console import Console
from transformers import BertConfig

from hf_divbias.adaptation.estimate import LEAST_LABELS, Gain, LabelProblem, SourceScores
from hf_divbias.cli import commands, common, main
from hf_divbias.hub.model_card import model_card
from hf_divbias.reporting.cards import model_facts
from hf_divbias.reporting.page import report_page
from hf_divbias.reporting.summary import summary_table
from hf_divbias.reporting.verdict import verdict
from hf_divbias.reporting.views import HeadGroup, Look, Views
from hf_divbias.selection.rules import Choice, Teaching, main_selection
from hf_divbias.settings.resolve import merge, read_recipe, resolve
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.results import Results
from tests.reporting.made_up import CONSTANT, CUE, SAME, at_random, estimated, finding, made_up, scored


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run = RunFolder(tmp_path_factory.mktemp("verdicts") / "my 'run'")
    run.path.mkdir()
    (rows := run.path.with_name("my rows.csv")).touch()
    run.write_settings({"train_file": str(rows), "test_file": str(rows), "encoding": "cp1252", "use_cpu": True})
    return run.path


@pytest.fixture(scope="module")
def cases(folder):
    """Each is what results.json holds, the results as they are read from it, and their verdict."""
    rng = np.random.default_rng(0)
    stored = [json.loads(json.dumps(at_random(rng).stored())) for _ in range(600)]
    return [(one, results, verdict(results, folder)) for one in stored for results in [Results(**one)]]


def has(word, text):
    return bool(re.search(rf"\b{word}\b", text))


def sentences(found):
    """Return what the terminal shows between the headline and the command."""
    return " ".join(line for line in str(found).splitlines()[1:] if not line.startswith("  "))


def gain_of(results):
    """Return the interval that decides, as the manual describes it."""
    choice, tests = results.choice, results.tests
    if "test" not in tests and choice and choice.estimate:
        unchanged = choice.head == "control" and not choice.fine_tuned
        return (0, 0) if unchanged or not choice.gain else (choice.gain.low, choice.gain.high)
    first = tests.get("test") or next(iter(tests.values()), None)
    return first.against_control.gain_intervals[results.metric] if first and first.control else (0, 0)


def test_no_verdict_contradicts_itself_or_its_figures(cases):
    for _, results, found in cases:
        text, (low, high), standing, choice = str(found), gain_of(results), found.standing, results.choice
        assert (has("better", found.headline), has("worse", found.headline)) == (low > 0, high < 0), text
        assert not re.search("better|worse|beats", sentences(found)), text
        if standing:
            doubted = "guessing" in found.headline or "one class" in found.headline
            assert doubted == (standing.after.low <= standing.guessing.value + 1e-9), text
            assert standing.after.low <= standing.after.value <= standing.after.high
            assert low <= 0 or standing.after.value > standing.before.value
            assert "in use is not known" not in text and "untested" not in text
        if "add little" in text + found.advice:
            assert choice.label_more is False and not choice.label_problem and "guessing" not in found.headline, text
        if "is still" in found.headline:
            assert not re.search("refitted|fine-tuned|falls|rises|after", text), text
        if choice and choice.fine_tuned:
            assert not re.search("last layer|was kept|is still", text), text
        if "No difference between" in text:
            assert not re.search("takes a shortcut|leans on|differ from", text) and results.target.rows >= 50
        assert not re.search(r"target-3|diverse-7|selection rows|95% interval|None|\bnan\b", text), text
        assert "hf-divbias" not in found.advice and "--" not in found.advice
    assert len({found.headline for *_, found in cases}) > 20


def numbers_in(value):
    if isinstance(value, dict | list):
        return [
            number for part in (value.values() if isinstance(value, dict) else value) for number in numbers_in(part)
        ]
    return [value] if isinstance(value, int | float) else []


def test_each_figure_is_in_results_json_and_in_the_table(cases):
    for stored, results, found in cases:
        known = np.array([*numbers_in(stored), LEAST_LABELS])
        text = sentences(found).replace("90% interval", "")
        for number, decimals in re.findall(r"([-+]?\d+(?:\.(\d+))?)", text):
            gaps = np.abs(np.r_[known, 100 * known] - float(number))
            assert gaps.min() <= 0.5001 * 10 ** -len(decimals), (number, text)
        if standing := found.standing:
            figures = [one for one in (standing.before, standing.after, standing.gain, standing.guessing) if one]
            assert {part for one in figures for part in (one.value, one.low, one.high)} <= {*known, None}
            assert standing.after.number in [cell for column in summary_table(results).columns for cell in column.cells]


class ParsedError(Exception):
    """The command got as far as its work."""


class Runs:
    @staticmethod
    def train(recipe, **flags):
        raise ParsedError(resolve(merge(read_recipe(recipe), flags)))

    @staticmethod
    def open(path, **machine):
        raise ParsedError(path)


def stop(**flags):
    raise ParsedError(flags)


def test_each_command_parses_and_keeps_the_users_files(cases, folder, monkeypatch):
    for module in (commands, common):
        monkeypatch.setattr(module, "import_run", lambda: Runs)
    monkeypatch.setattr("hf_divbias.prediction.audit.audit", stop)
    steps, rows, verbs = {found.step for *_, found in cases if found.step}, str(folder.with_name("my rows.csv")), set()
    for step in steps:
        ast.parse(step.python or "")
    for command in {step.command for step in steps if step.command}:
        program, verb, *words = shlex.split(command)
        with pytest.raises(ParsedError) as stopped:
            main([verb, *words])
        (given,) = stopped.value.args
        if verb == "train":
            assert (given.data["train"], given.run.encoding) == (rows, "cp1252")
            assert given.run.method == "erm" or given.args.ignore_words in ([CUE], ["-x"])
        elif verb == "audit":
            assert (given["model"], given["train"], given["encoding"]) == (str(folder), rows, "cp1252")
        else:
            assert given == folder
        verbs.add(f"{program} {verb}")
    assert verbs == {f"hf-divbias {verb}" for verb in ("train", "audit", "ask", "select", "label")}


def test_the_card_says_the_same_without_the_users_words_or_paths(cases, folder):
    for _, results, found in cases:
        facts = model_facts(results, main_selection(results.selections))
        assert facts.headline == found.headline and (not found.standing or facts.figures[0] == str(found.standing))
        assert "via app" not in repr(facts) and folder.parent.name not in repr(facts)
        assert not (results.choice and results.choice.fine_tuned and "last layer" in facts.about + facts.choice)


def test_the_report_and_the_whole_card_show_the_verdicts_figure(cases, folder):
    model = SimpleNamespace(main_input_name="input_ids", config=BertConfig())
    for _, results, found in [case for case in cases if case[2].standing][:40]:
        views = Views(
            "target", results.head, [HeadGroup([results.head], 1, [Look(results.head, [], [])])], [], None, []
        )
        page, number = report_page(results, views, folder), found.standing.after.number
        card = model_card(model_facts(results, main_selection(results.selections)), model).text
        assert f'own">{number}<' in page.partition('id="figures"')[2] and "<i>late" not in page
        assert f"{number}%" in card and "not known" not in card
        assert found.standing.split is None or f"| **{number}** |" in card


def test_a_planted_phrase_is_named_and_offered_to_be_ignored(folder):
    found = verdict(made_up(None, {"test": scored(0.48, SAME)}, found=[finding("billing"), finding()]), folder)
    assert found.headline.endswith("is still the plain control, and it is not shown to beat guessing.")
    assert f"“{CUE}”, which is in 95% of the training rows of billing" in found.shortcut
    assert "No shortcut" not in found.shortcut and "No difference" not in found.shortcut
    assert shlex.split(found.step.command)[3:5] == ["--ignore_words", CUE]


def test_a_repeated_run_is_not_pushed_and_needs_its_rows(tmp_path):
    results, run = made_up(found=[finding()]), RunFolder(tmp_path)
    run.write_settings({"train_file": "a.csv", "push_to_hub": True})
    assert "--push_to_hub False" in verdict(results, tmp_path).step.command
    run.write_settings({"train_file": None})
    step = verdict(results, tmp_path).step
    assert step.command is None and "train=YOUR_TRAIN" in step.python


@pytest.mark.parametrize(
    ("status", "rows", "said"),
    [
        ("shown", 300, "takes a shortcut"),
        ("suspected", 300, "No difference between"),
        ("suspected", 12, "too few rows to tell"),
    ],
)
def test_a_shortcut_is_claimed_and_a_shift_denied_only_on_evidence(folder, status, rows, said):
    text = verdict(made_up(found=[finding(status=status, in_class=0.2)], target=rows), folder).shortcut
    claims = ("takes a shortcut", "No difference between", "too few rows to tell")
    assert [claim for claim in claims if claim in text] == [said] and CUE in text


def test_test_rows_take_the_place_of_the_estimate(folder):
    alone, source = (
        verdict(made_up(estimated(0.73), more), folder) for more in ({}, {"test_source": scored(0.9, 0.7)})
    )
    for found in alone, source:
        assert "estimated from 32 labels: 60% before, and 73% (90% interval 67 to 79) after" in str(found)
        assert found.outcome == "better" and "for <i>late delivery" not in found.notes[1]
    tested = verdict(made_up(estimated(0.73), {"test": scored(0.9, 0.7)}), folder)
    assert (
        tested.outcome == "worse" and "estimated" not in str(tested) and tested.step.command.endswith("--head control")
    )


def test_rounding_hides_no_sign_and_no_gain_is_no_change(folder):
    assert verdict(made_up(estimated(gain=Gain(0.05, 0.002, 0.1))), folder).standing.gain.limits == "+0.2 to +10"
    assert verdict(made_up(estimated(gain=Gain(0, 0, 0))), folder).headline.startswith("Nothing has changed")


def test_after_select_the_table_is_not_that_of_the_training_rows():
    with (console := Console(width=80)).capture() as drawn:
        console.print(summary_table(made_up(estimated(source=SourceScores(250, 0.97, 0.91)))))
    assert re.search(r"target, estimated.* 60 .* 80 .*\+20.*\n.*like train.*97.0.*91.0.*\n└", drawn.get())
    assert summary_table(made_up(Choice("adapted", "adapt", 8))) is None


@pytest.mark.parametrize("unseen", [True, False])
def test_a_loss_on_rows_that_the_control_knows_is_called_overstated(folder, unseen):
    text = verdict(made_up(estimated(source=SourceScores(250, 0.97, 0.91, unseen))), folder).source_loss
    assert "falls from 97.0% to 91.0%" in text and ("overstated" in text) != unseen


def test_wrong_labels_outrank_a_teacher_and_that_outranks_more_labels(folder):
    choice = estimated(label_more=True, teaching=Teaching("e5", estimated(0.91).estimate, None, True))
    step = verdict(made_up(choice), folder).step
    assert shlex.split(step.command) == ["hf-divbias", "select", str(folder)] and "91%" in step.text
    wrong = verdict(made_up(replace(choice, label_problem=LabelProblem.ONE_CLASS)), folder)
    assert wrong.advice == wrong.step.text and "All labels are of one class" in wrong.advice


def test_irm_is_judged_by_the_same_metric_and_may_be_worse(folder):
    found = verdict(made_up(None, {"test": scored(0.95, 0.7)}, "irm", {"weight": 100.0}), folder)
    assert found.headline == "The new model is worse than the plain control."
    assert found.standing.metric == "balanced accuracy" and "--method erm" in found.step.command
    untested = verdict(made_up(None, {"validation": scored(0.95, 0.7)}, "irm", {"weight": 100.0}), folder)
    assert "loses to the plain control on the validation rows" in untested.headline


@pytest.mark.parametrize(
    ("method", "details", "control", "blamed"),
    [("irm", {"weight": 100.0}, 0.95, True), ("irm", {"weight": 100.0}, CONSTANT, False), ("dfr", {}, 0.95, False)],
)
def test_one_class_is_blamed_only_on_a_penalty_that_can_be_the_cause(folder, method, details, control, blamed):
    found = verdict(made_up(None, {"test": scored(control, CONSTANT)}, method, details), folder)
    assert "gives one class to all rows" in found.headline and "always answers billing" in found.notes[0]
    assert ("weight may be too high" in str(found)) == blamed


def test_the_intervals_of_an_earlier_release_keep_their_name(folder):
    stored = made_up(estimated(), {"test": scored(0.7, 0.95)}).stored()
    del stored["splits"]["test"]["against_control"]["level"], stored["splits"]["test"]["intervals"]
    text = str(verdict(Results(**stored), folder))
    assert "95% interval" in text and "90% interval" not in text


def test_a_users_text_stays_text(folder):
    found = verdict(made_up(estimated(), found=[finding(), finding("\x1b[2J")]), folder)
    assert "<b>via" not in found.html() and "&lt;b&gt;via app" in found.html() and "\x1b" not in str(found)
    assert "run.select(run.ask()" in found.html()
