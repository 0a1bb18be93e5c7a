import html
import re
import shlex

import numpy as np
import pytest
import torch
from transformers import pipeline

from hf_divbias import Run
from hf_divbias.cli import main
from hf_divbias.training import stock_head
from tests import tiny

HEADS = {"diversity_space": "tokens", "num_heads": 3, "max_steps": 30, "learning_rate": 0.05, "audit": False}


def accuracy(folder, task, rows, column):
    answers = [one[0]["label"] for one in pipeline(task, str(folder / "model"), top_k=1)(list(rows[column]))]
    return np.mean(np.array(answers) == rows.features["label"].int2str(rows["label"]))


def printed_commands(folder):
    page = (folder / "report.html").read_text()
    section = page[page.index('<section id="attention">') :].partition("</section>")[0]
    return section, [shlex.split(html.unescape(one))[1:] for one in re.findall("<code>(.*?)</code>", section)]


def test_a_head_is_chosen_by_its_marked_words_and_keeps_its_weights_in_a_stock_class(models, tmp_path):
    splits, folder = tiny.text_splits(), tmp_path / "a <b> run"
    marked = splits["target"].map(lambda row: {"text": f"<i>{row['text']}"}).remove_columns("label")
    how = {"model_name_or_path": models("sentence"), "output_dir": folder, "disable_tqdm": True}
    run = Run.train(train=splits["train"], target=marked, test=splits["test"], **how, **HEADS)
    section, commands = printed_commands(folder)
    assert "<mark" in section and "&lt;" in section and "<i>" not in section and "<b>" not in section
    assert main(commands[-1]) == 0
    results = tiny.results(folder)
    assert results["selections"]["selection"] == commands[-1][-1] and commands[-1][-1].startswith("diverse-")
    assert accuracy(folder, "text-classification", splits["test"], "text") == results["splits"]["test"]["accuracy"]
    run.select(splits["selection"])
    own = accuracy(folder, "text-classification", splits["test"], "text")
    assert own == pytest.approx(run.results.splits["test"].accuracy)


def test_heads_that_read_the_shortcut_are_marked_and_come_last(models, tmp_path, capsys):
    target, how = tiny.text_rows(200, 1, shifted=True), HEADS | {"audit": True, "max_steps": 150, "token_layer": 0}
    rows = tiny.text_rows(200).map(lambda row, n: {"text": row["text"].rpartition(" ")[0]} if n % 5 == 0 else {}, True)
    files = {"train_file": tmp_path / "train.csv", "target_file": tmp_path / "target.csv"}
    for own, path in zip((rows, target), files.values(), strict=True):
        own.select_columns(["text", "label"]).to_csv(path)
    words = tiny.flags(**files, **how, model_name_or_path=models("sentence"), output_dir=tmp_path / "a")
    assert main(["train", *words]) == 0
    assert "how to choose one by eye" in capsys.readouterr().out
    section, commands = printed_commands(tmp_path / "a")
    shares = [float(share) for share in re.findall(r"“(?:north|south)”.*? changes ([\d.]+)% of its answers", section)]
    assert shares[0] < 10 and shares[-1] > 25
    assert section.count("It leans on what the audit found") == sum(share >= 25 for share in shares)
    Run.open(tmp_path / "a").select(target.select_columns(["text", "label"]).take(30).to_pandas())
    section, labelled = printed_commands(tmp_path / "a")
    scores = [float(share) for share in re.findall(r"It has ([\d.]+)% of your labelled rows right", section)]
    assert scores == sorted(scores, reverse=True) and scores[0] > 85 > scores[-1]
    assert labelled[-1] == commands[-1]


def test_a_head_on_a_feature_map_is_shown_in_heat_maps_and_distilled(models, images, train, monkeypatch):
    folder = train(dataset=images, model_name_or_path=models("timm"), token_layer=-3, **HEADS)
    section, commands = printed_commands(folder)
    pictures = re.findall('<img src="(.*?)" alt="The attention', section)
    assert len(set(pictures)) == len(pictures) == 5 * len(commands)
    assert main([*commands[0], "--fine_tune", "false"]) == 0
    assert (folder / "model/one_head.py").exists()
    monkeypatch.setattr(stock_head, "_AGREED", 2)  # On these images a new last layer would agree in full.
    monkeypatch.setattr(stock_head, "_ROUNDS", 1)
    with torch.random.fork_rng():
        assert main(commands[0]) == 0
    results = tiny.results(folder)
    assert not (folder / "model/one_head.py").exists() and results["choices"]["selection"]["distilled"] == 1
    own = accuracy(folder, "image-classification", tiny.image_splits()["test"], "image")
    assert own == results["splits"]["test"]["accuracy"] == 1
    assert "distilled" in (folder / "model/README.md").read_text()
