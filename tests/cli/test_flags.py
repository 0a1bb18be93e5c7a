"""Flags are read from source, so that help and the check of a command line import no large library."""

import sys
from dataclasses import fields
from typing import get_args, get_type_hints

import pytest

from hf_divbias import builders
from hf_divbias.cli import COMMANDS
from hf_divbias.cli.declared import declared
from hf_divbias.cli.flags import setting_flags
from hf_divbias.settings.resolve import all_fields
from tests.children import program


def assert_alike(flags, real, types):
    assert flags.keys() == real.keys()
    for name, flag in flags.items():
        assert flag.help and flag.help == (real[name].metadata.get("help") or flag.help), name
        assert ("bool" in flag.annotation.split(" | ")) == (bool in (types[name], *get_args(types[name]))), name
        if isinstance(real[name].default, bool):
            assert flag.default is real[name].default, name


def test_the_flags_of_train_are_the_fields_of_the_real_classes():
    real = all_fields()
    assert_alike(setting_flags(), real, {name: found.type for name, found in real.items()})


@pytest.mark.parametrize("name", builders.NAMES)
def test_so_are_the_options_of_a_data_set(name):
    options = builders.get_builder(name).options
    flags = declared(builders.module_of(name), "Options")
    assert_alike(flags, {found.name: found for found in fields(options)}, get_type_hints(options))


def test_help_and_slips_need_no_large_library(tmp_path):
    code = f"""
import contextlib, sys
from hf_divbias.cli import main, script
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
for name in {builders.NAMES}:
    with contextlib.suppress(SystemExit):
        script.main(name, ["--help"])
slips = ["train --trian_file a", "train --train_file a.csv", "train a.yaml", "ask run", "evaluate m --test_file a.csv"]
assert [main(slip.split()) for slip in slips] == [2] * len(slips)
assert not {{"torch", "transformers", "datasets", "numpy"}} & sys.modules.keys()
"""
    output = program(sys.executable, "-c", code, cwd=tmp_path)
    assert "Did you mean '--train_file'?" in output and "There is no file or folder a.csv" in output
