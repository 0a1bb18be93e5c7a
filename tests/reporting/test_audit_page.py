"""What an audit's page tells a user to do."""

import shlex

import numpy as np

from hf_divbias.auditing.sample import Sample
from hf_divbias.auditing.search import find_shortcuts
from hf_divbias.reporting.audit import Subject, audit_page, next_steps

CUE = "-- it's <b>"


def audited(classes):
    labels = np.arange(60) % 2
    rows = Sample([[f"w{n} {CUE}" if label else f"w{n} a{n} b{n}"] for n, label in enumerate(labels)], labels)
    return find_shortcuts(rows, classes, lambda given: np.array([[0, 3 * (CUE in text)] for (text,) in given]))


def test_commands_quote_the_cue_and_repeat_the_users_flags():
    subject = Subject("my run", "my run/model", {"train": "a.csv"}, ["--encoding", "cp1252"], ["no", "yes"])
    steps = next_steps(audited(["no", "yes"]), subject)
    again, blind = (shlex.split(command) for step in steps for command in step.commands)
    assert again[2] == "my run" and "TARGET --encoding cp1252 --class_names no yes" in " ".join(again)
    assert blind[3] == "my run/model" and blind[-4:-2] == ["--ignore_words", f" {CUE}"]


def test_a_failing_cue_that_the_model_does_without_is_to_be_ignored_too():
    def rows(cues, labels):
        return Sample([[f"w{n} {('north', 'south')[cue]}"] for n, cue in enumerate(cues)], labels)

    def model(given):
        return np.array([[0, 3 * ("south" in text)] for (text,) in given])

    labels = np.arange(120) % 2
    audit = find_shortcuts(rows(labels, labels), ["no", "yes"], model, test=rows(np.arange(120) // 60, labels))
    assert [found.cue for found in audit.shown] == ["south"]
    steps = next_steps(audit, Subject("m", "m", {"train": "a.csv"}, [], []))
    assert any("--ignore_words south north" in command for step in steps for command in step.commands)


def test_cues_classes_and_names_stay_text():
    page = audit_page(audited(["no", "<i>yes"]), Subject("<u>model", "<u>model"))
    assert all(f"<{tag}>" not in page and f"&lt;{tag}&gt;" in page for tag in "iu")
    assert "<mark>-- it&#39;s &lt;b&gt;</mark>" in page and 'id="shown"' not in page and 'id="suspected"' in page
