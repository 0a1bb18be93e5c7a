"""A run's settings as command-line flags."""

import argparse
from collections.abc import Sequence
from dataclasses import Field
from typing import Any, get_args

import yaml
from transformers import TrainingArguments

from hf_divbias.coercion import is_list
from hf_divbias.errors import UserError, suggestion
from hf_divbias.run.settings import all_fields, merge


def add_setting_flags(parser: argparse.ArgumentParser, leave_out: Sequence[str] = ()) -> None:
    """Add a flag for each setting, ours first. A flag that is not typed leaves no value, so a recipe's stands."""
    ours = parser.add_argument_group("settings")
    inherited = parser.add_argument_group("settings of transformers' TrainingArguments")
    for name, found in all_fields().items():
        if name in leave_out:
            continue
        group = inherited if name in TrainingArguments.__dataclass_fields__ else ours
        text = found.metadata.get("help", "").replace("%%", "%").replace("%", "%%")
        if (
            group is ours
            and found.default
            and isinstance(found.default, str | int | float)
            and name != "backbone_training"
        ):
            text += f" Default: {found.default}."
        group.add_argument(f"--{name}", default=argparse.SUPPRESS, help=text, metavar="X", **_shape(name, found))
        hidden: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        if "_" in name:
            group.add_argument(f"--{name.replace('_', '-')}", **hidden, **_shape(name, found))
        if found.default is True:
            group.add_argument(f"--no_{name}", action="store_false", **hidden)


def parse_flags(parser: argparse.ArgumentParser, argv: Sequence[str]) -> dict[str, Any]:
    """Return what was typed, by name."""
    parsed, unknown = parser.parse_known_args(argv)
    if unknown:
        if not unknown[0].startswith("-"):
            raise UserError("A word on the command line belongs to no flag. A file's name comes first, then the flags.")
        words = [unknown[0], *(word for word in unknown[1:] if word.startswith("--"))]
        wrong, known = [word.partition("=")[0] for word in words], [f"--{name}" for name in all_fields()]
        raise UserError("\n".join(f"There is no flag {word}.{suggestion(word, known)}" for word in wrong))
    values = vars(parsed)
    if "dataset_options" in values:
        values["dataset_options"] = merge(*map(_options, values["dataset_options"]))
    return values


def _shape(name: str, found: Field) -> dict[str, Any]:
    if name == "dataset_options":
        return {"nargs": "+", "action": "extend"}
    if name == "resume_from_checkpoint" or bool in (found.type, *get_args(found.type)):
        return {"nargs": "?", "const": True}
    return {"nargs": "*"} if is_list(found.type) else {}


def _options(text: str) -> dict[str, Any]:
    """Read `name=value`, or a mapping in YAML or JSON."""
    name, equals, value = text.partition("=")
    try:
        options = {name: yaml.safe_load(value)} if equals and name.isidentifier() else yaml.safe_load(text)
    except yaml.YAMLError:
        options = None
    if not isinstance(options, dict):
        raise UserError(f"Cannot read --dataset_options {text!r}. Write size=1000, or '{{strengths: [0.7, 0.9]}}'.")
    return options
