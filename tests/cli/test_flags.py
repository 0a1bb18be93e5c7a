"""The short help and the check of a command line import no large library, yet every setting is a flag."""

import re
import sys
from argparse import ArgumentParser

import pytest

from hf_divbias.cli import COMMANDS, main
from hf_divbias.cli.flags import add_setting_flags
from hf_divbias.settings.resolve import all_fields
from tests.children import program


def listed(capsys, *words):
    with pytest.raises(SystemExit):
        main(["train", "--help", *words])
    return set(re.findall(r"(?m)^  --(\w+)", capsys.readouterr().out))


def test_the_short_help_has_the_everyday_settings_and_the_long_one_all(capsys):
    short = listed(capsys)
    assert len(short) == 27 and {"train_file", "ignore_words", "output_dir"} < short
    assert short < listed(capsys, "all") == all_fields().keys()


def test_no_setting_is_taken_for_a_misspelling_of_another():
    for name in all_fields():
        add_setting_flags(parser := ArgumentParser(allow_abbrev=False), [f"--{name}"])
        assert name in vars(parser.parse_args([f"--{name}", "1"]))


def test_help_and_slips_need_no_large_library(tmp_path):
    code = f"""
import contextlib, sys
from hf_divbias.cli import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
slips = ["train --trian_file a", "train --train_file a.csv", "train a.yaml", "ask run", "evaluate m --test_file a.csv"]
assert [main(slip.split()) for slip in slips] == [2] * len(slips)
assert not {{"torch", "transformers", "datasets", "numpy"}} & sys.modules.keys()
"""
    output = program(sys.executable, "-c", code, cwd=tmp_path)
    assert "Did you mean '--train_file'?" in output and "There is no file or folder a.csv" in output
