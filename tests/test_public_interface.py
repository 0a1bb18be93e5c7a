"""Every public class and function documents its arguments, and shows an example that works."""

import doctest
import inspect
import re
from dataclasses import fields, is_dataclass

import pytest
from transformers import TrainingArguments

import hf_divbias
from hf_divbias import objectives

PUBLIC = {name: getattr(module, name) for module in (hf_divbias, objectives) for name in module.__all__}


def undocumented(function, text):
    names = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]
    return [name for name in names if not re.search(rf"(?m)^\s+([\w*]+, )*\**{name}(, [\w*]+)*:", text)]


@pytest.mark.parametrize("name", PUBLIC)
def test_its_arguments_are_documented(name):
    public = PUBLIC[name]
    if is_dataclass(public) and issubclass(public, TrainingArguments):
        assert all(found.metadata["help"] for found in fields(public) if found.init) and "Args:" in public.__doc__
    elif inspect.isclass(public):
        assert name in ("Run", "MultiHeadModel") or "Args:" in public.__doc__  # Those two are made by their methods.
    else:
        assert undocumented(public, public.__doc__) == []
    if name in ("Run", "Adapter"):
        methods = [getattr(public, own) for own in vars(public) if own[0] != "_" and not own.startswith("set_")]
        assert [
            (one, missing) for one in filter(callable, methods) if (missing := undocumented(one, one.__doc__))
        ] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_its_examples_work(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    runner, report = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), []
    for example in doctest.DocTestFinder().find(PUBLIC[name], name):
        runner.run(example, out=report.append)
    assert runner.tries and not runner.failures, "".join(report)
