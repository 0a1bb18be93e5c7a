"""docs/reference.md against the program."""

import re

import pytest
import yaml
from transformers import TrainingArguments

import hf_divbias
from hf_divbias import objectives
from hf_divbias.cli import COMMANDS, main
from hf_divbias.settings.declarations import Reading
from hf_divbias.settings.resolve import all_fields
from tests.tiny import ROOT

PAGE = (ROOT / "docs/reference.md").read_text()
TRAIN, _, REST = PAGE.partition("## Other commands")


def flags(text):
    return set(re.findall(r"--(\w+)", text))


def test_it_lists_our_settings_and_no_others():
    ours = all_fields().keys() - TrainingArguments.__dataclass_fields__.keys()
    assert ours <= flags(TRAIN) - {"help"} <= all_fields().keys()


def test_its_defaults_are_the_real_ones():
    stated = {name: yaml.safe_load(value) for name, value in re.findall(r"(?m)^\| `--(\w+)` \| `([^`]+)` \|", TRAIN)}
    assert len(stated) > 20
    assert stated == {name: all_fields()[name].default for name in stated}


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"train", "sweep"}))
def test_it_lists_the_flags_of_each_command(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    usage = capsys.readouterr().out.partition("\n\n")[0]
    own = flags(usage) - Reading.__dataclass_fields__.keys() - {"use_cpu", "num_threads"}
    assert flags(re.search(rf"(?m)^\| \[`{command} .*", REST)[0]) == own


def test_it_lists_the_public_names():
    assert {*hf_divbias.__all__, *objectives.__all__} <= set(re.findall(r"`(\w+)`", REST))
