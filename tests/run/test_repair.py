"""Repair from the user's own classifier, and by the name of a cue."""

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from hf_divbias import Run
from hf_divbias.auditing.named import word_pattern
from tests.tiny import CLASSES, text_rows, weights

QUICK = {"num_heads": 2, "max_steps": 5, "disable_tqdm": True, "save_strategy": "no"}


def reviews(count, seed):
    rows = text_rows(count, seed, shifted=seed > 0).to_pandas()
    return pd.DataFrame({"text": rows.text, "label": [CLASSES[label] for label in rows.label]})


def classifier(models, folder, names):
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(
        models("distilbert"), id2label=dict(enumerate(names))
    ).save_pretrained(folder)
    AutoTokenizer.from_pretrained(models("distilbert")).save_pretrained(folder)
    return str(folder)


def logits(folder, texts):
    return np.array(
        [
            [one["score"] for one in sorted(row, key=lambda one: one["label"].lower())]
            for row in pipeline("text-classification", folder, top_k=None, function_to_apply="none")(list(texts))
        ]
    )


@pytest.mark.parametrize(("names", "given"), [(["GOOD", "BAD"], []), (["LABEL_1", "LABEL_0"], ["good", "bad"])])
def test_a_trained_classifier_is_the_control_untouched_and_keeps_its_class_and_ids(models, tmp_path, names, given):
    own, target = classifier(models, tmp_path / "own", names), reviews(60, 1)
    run = Run.train(
        train=reviews(60, 0),
        target=target,
        model_name_or_path=own,
        class_names=given,
        output_dir=tmp_path / "run",
        **QUICK,
    )
    np.testing.assert_allclose(logits(run.path / "model", target.text), logits(own, target.text), atol=1e-4)
    assert "is still the original classifier" in repr(run)
    repaired = AutoModelForSequenceClassification.from_pretrained(run.select(target).path / "model")
    assert (type(repaired).__name__, list(repaired.config.id2label.values())) == (
        "DistilBertForSequenceClassification",
        given or names,
    )
    assert run.results.head == "adapted" and run.evaluate(reviews(60, 2)).accuracy > 0.6


def test_a_classifier_of_other_classes_is_a_backbone_and_says_so(models, tmp_path):
    settings = {
        "train": reviews(30, 0),
        "model_name_or_path": classifier(models, tmp_path / "own", ["no", "yes"]),
        **QUICK,
    }
    results = Run.train(output_dir=tmp_path / "run", **settings).results
    assert not results.has_own_control and "--class_names" in results.data.findings[-1]
    with pytest.raises(ValueError, match="must name your classes"):
        Run.train(output_dir=tmp_path / "other", class_names=["good", "poor"], **settings)


@pytest.mark.parametrize("how", ["ignore_words", "ignore_words_file", "ignore_column"])
def test_a_named_cue_is_ignored_with_no_target_label(models, tmp_path, how):
    train = pd.concat([reviews(400, 0), reviews(40, 5)], ignore_index=True)
    (tmp_path / "words.txt").write_text("\ufeffNorth\r\n\r\nsouth\r\n")
    cue = {"ignore_words": ["north", "south"], "ignore_words_file": tmp_path / "words.txt", "ignore_column": "opening"}[
        how
    ]
    rows = {"train": train.assign(opening=train.text.str[:5]), "test": reviews(200, 2)}
    run = Run.train(**rows, model_name_or_path=models("sentence"), output_dir=tmp_path / "run", **{how: cue}, **QUICK)
    effect, test = run.results.candidates["blind"].details, run.results.splits["test"]
    assert run.results.head == "blind" and effect["after"] < effect["before"] / 2
    assert test.accuracy > test.control.accuracy
    assert f"{effect['before']:.1%}" in (run.path / "report.html").read_text()
    assert (
        "north"
        not in ((run.path / "model/README.md").read_text() + (run.path / "heads/config.json").read_text()).lower()
    )
    assert "blind" in (
        run.select(reviews(20, 3)).results.head,
        run.results.candidates[run.results.head].details.get("base"),
    )


@pytest.mark.parametrize(
    ("cue", "message"),
    [
        ({"ignore_column": "opening"}, "cannot be told from the class"),
        ({"ignore_words": "north", "method": "erm"}, "cannot ignore"),
    ],
)
def test_a_cue_that_cannot_be_ignored_is_refused(models, tmp_path, cue, message):
    train = reviews(30, 0).assign(opening=lambda rows: rows.text.str[:5])
    with pytest.raises(ValueError, match=message):
        Run.train(train=train, model_name_or_path=models("bert"), output_dir=tmp_path / "run", **cue)
    assert not any(tmp_path.glob("run/*"))


def test_words_are_found_whole_in_any_case_and_marks_as_they_are():
    assert word_pattern(["gay", "trans people", "!!"]).findall("Gay, gayly TRANS  people!!") == [
        "Gay",
        "TRANS  people",
        "!!",
    ]


def test_a_second_repair_by_name_keeps_the_first(models, tmp_path):
    usual = {"train": text_rows(60), "num_heads": 2, "max_steps": 5, "disable_tqdm": True, "save_strategy": "no"}
    Run.train(model_name_or_path=models("bert"), ignore_words=["north"], output_dir=tmp_path / "a", **usual)
    Run.train(model_name_or_path=tmp_path / "a/model", ignore_words=["south"], output_dir=tmp_path / "b", **usual)
    both = ["north", "south"]
    Run.train(model_name_or_path=models("bert"), ignore_words=both, output_dir=tmp_path / "both", **usual)
    torch.testing.assert_close(weights(tmp_path / "b/model"), weights(tmp_path / "both/model"), atol=1e-3, rtol=1e-3)
