"""What an audit's page tells a user to do."""

import shlex
from dataclasses import replace

import numpy as np
import pytest

from hf_divbias.auditing.sample import Sample
from hf_divbias.auditing.search import find_shortcuts
from hf_divbias.reporting.audit import Subject, audit_page, audit_summary, next_steps

CUE = "-- it's <b>"


def audited(classes):
    labels = np.arange(60) % 2
    rows = Sample([[f"w{n} {CUE}" if label else f"w{n} a{n} b{n}"] for n, label in enumerate(labels)], labels)
    return find_shortcuts(rows, classes, lambda given: np.array([[0, 3 * (CUE in text)] for (text,) in given]))


def commands(steps):
    return [shlex.split(step.command) for step in steps if step.command]


def test_commands_quote_the_cue_and_repeat_the_users_flags():
    flags = {"encoding": "cp1252", "class_names": ["no", "yes"]}
    (blind,) = commands(
        next_steps(audited(["no", "yes"]), Subject("my run", "my run/model", {"train": "a.csv"}, flags))
    )
    assert blind[3] == "my run/model" and "a.csv --encoding cp1252 --class_names no yes" in " ".join(blind)
    assert blind[-3] == f"--ignore_words={CUE}"


def test_rows_from_memory_get_python_in_place_of_a_command():
    steps = next_steps(audited(["no", "yes"]), Subject("m", "m", {"train": None}))
    assert not commands(steps) and steps[1].python.startswith("Run.train(train=YOUR_TRAIN, model_name_or_path='m'")


def tickets(count, seed=0, ending=""):
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    texts = [
        f"w{n} {('Delivery', 'billed')[label]} x{n}{' via app' * int(label and rng.random() < 0.7)} y{n}{ending}"
        for n, label in enumerate(labels)
    ]
    return Sample([[text] for text in texts], labels)


def reader(given):
    return np.array([[2 * ("Delivery" in text), 2 * ("billed" in text) + ("via app" in text)] for (text,) in given])


def test_the_classes_own_names_are_not_offered_as_words_to_ignore():
    audit = find_shortcuts(tickets(200), ["late_delivery", "billing"], reader)
    assert [found.cue for found in audit.shortcuts if found.kind == "words"][2] == "via app"
    (blind,) = commands(next_steps(audit, Subject("m", "m", {"train": "a.csv"})))
    assert blind[-4:-2] == ["--ignore_words", "via app"]


def test_a_shift_alone_calls_for_no_second_repair():
    audit = find_shortcuts(tickets(200), ["a", "b"], lambda given: 0 * reader(given), test=tickets(200, 1, " new"))
    plain = Subject("m", "m", {"train": "a.csv", "test": "b.csv"})
    assert audit.shift.detected and not audit.shortcuts
    assert "--test_file b.csv --target_file b.csv" in next_steps(audit, plain)[0].command
    assert not commands(next_steps(audit, replace(plain, run="run", repaired=True)))
    assert commands(next_steps(audit, replace(plain, run="run"))) == [["hf-divbias", "ask", "run"]]


@pytest.mark.parametrize(("rows", "said"), [(4, "Too few rows"), (20, "Too few rows"), (200, "No distribution shift")])
def test_a_shift_is_denied_only_on_enough_rows(rows, said):
    assert said in audit_summary(find_shortcuts(tickets(200), ["a", "b"], reader, test=tickets(rows, 1)))


def test_a_failing_cue_that_the_model_does_without_is_to_be_ignored_too():
    def rows(cues, labels):
        return Sample([[f"w{n} {('north', 'south')[cue]}"] for n, cue in enumerate(cues)], labels)

    def model(given):
        return np.array([[0, 3 * ("south" in text)] for (text,) in given])

    labels = np.arange(120) % 2
    audit = find_shortcuts(rows(labels, labels), ["no", "yes"], model, test=rows(np.arange(120) // 60, labels))
    assert [found.cue for found in audit.shown] == ["south"]
    steps = next_steps(audit, Subject("m", "m", {"train": "a.csv"}))
    assert "--ignore_words south north" in steps[0].command


def test_cues_classes_and_names_stay_text():
    page = audit_page(audited(["no", "<i>yes"]), Subject("<u>model", "<u>model"))
    assert all(f"<{tag}>" not in page and f"&lt;{tag}&gt;" in page for tag in "iu")
    assert "<mark>-- it&#39;s &lt;b&gt;</mark>" in page and 'id="shown"' not in page and 'id="suspected"' in page
