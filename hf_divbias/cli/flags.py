"""Settings as command-line flags. Their values stay text: they are converted where those of a recipe are."""

import re
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import yaml

from hf_divbias.builders import NAMES
from hf_divbias.cli.declared import TRAINING_ARGUMENTS, Flag, declared
from hf_divbias.data.paths import existing_path
from hf_divbias.errors import UserError, suggestion
from hf_divbias.training.methods import METHODS

_CHOICES = {"method": METHODS, "dataset": NAMES}


def setting_flags() -> dict[str, Flag]:
    """Return the settings of a run, and of every method."""
    flags = declared("hf_divbias.settings.resolve", "RunSettings")
    flags |= declared("hf_divbias.training.config", "BaseConfig")
    for home in METHODS.values():
        flags |= {name: flag for name, flag in declared(home.partition(":")[0], "Config").items() if name not in flags}
    return flags


def add_setting_flags(parser: ArgumentParser, leave_out: Collection[str] = ()) -> None:
    """Add a flag for each setting, ours first."""
    flags = {name: flag for name, flag in setting_flags().items() if name not in leave_out}
    theirs = declared(TRAINING_ARGUMENTS, "TrainingArguments")
    add_flags(parser, "settings", {name: flag for name, flag in flags.items() if name not in theirs})
    add_flags(parser, "settings of transformers' TrainingArguments", {n: flags[n] for n in flags if n in theirs})


def add_flags(parser: ArgumentParser, title: str, flags: Mapping[str, Flag]) -> None:
    """Add a group. A flag that is not typed leaves no value, so a recipe's or a default stands."""
    group = parser.add_argument_group(title)
    for name, flag in flags.items():
        shape: dict[str, Any] = {"dest": name, "default": SUPPRESS, "metavar": "X"}
        if name == "dataset_options":
            shape |= {"nargs": "+", "action": "extend"}
        elif name == "resume_from_checkpoint" or "bool" in flag.annotation.split(" | "):
            shape |= {"nargs": "?", "const": True}
        elif re.search(r"(^|\| )(list|tuple)\[", flag.annotation):
            shape |= {"nargs": "*"}
        group.add_argument(f"--{name}", help=_help(name, flag), **shape)
        if "_" in name:
            group.add_argument(f"--{name.replace('_', '-')}", help=SUPPRESS, **shape)
        if flag.default is True:
            group.add_argument(f"--no_{name}", action="store_false", dest=name, default=SUPPRESS, help=SUPPRESS)


def parse(parser: ArgumentParser, argv: Sequence[str]) -> dict[str, Any]:
    """Return what was typed, by name, after making sure that the files to read exist."""
    parsed, unknown = parser.parse_known_args(argv)
    if unknown:
        if not unknown[0].startswith("-"):
            raise UserError("A word on the command line belongs to no flag. A file's name comes first, then the flags.")
        wrong = [word.partition("=")[0] for word in unknown if word.startswith("--") or word is unknown[0]]
        known = re.findall(r"--\w+", parser.format_help())
        raise UserError("\n".join(f"There is no flag {word}.{suggestion(word, known)}" for word in wrong))
    values = vars(parsed)
    for name, value in values.items():
        if name in ("run", "recipe") or (name.endswith("_file") and name != "output_file"):
            for path in value if isinstance(value, list) else [value] * (value not in (None, "", "null")):
                existing_path(path)
    if "dataset_options" in values:
        values["dataset_options"] = {k: v for text in values["dataset_options"] for k, v in _options(text).items()}
    return values


def _help(name: str, flag: Flag) -> str:
    text = flag.help.replace("%%", "%") + (f" Known: {', '.join(_CHOICES[name])}." if name in _CHOICES else "")
    if flag.default and "default" not in text.lower():
        text += f" Default: {' '.join(map(str, flag.default if isinstance(flag.default, list) else [flag.default]))}."
    return text.replace("%", "%%")


def _options(text: str) -> dict:
    """Read `name=value`, or a mapping in YAML or JSON."""
    name, equals, value = text.partition("=")
    try:
        options = {name: yaml.safe_load(value)} if equals and name.isidentifier() else yaml.safe_load(text)
    except yaml.YAMLError:
        options = None
    if not isinstance(options, dict):
        raise UserError(f"Cannot read --dataset_options {text!r}. Write size=1000, or '{{strengths: [0.7, 0.9]}}'.")
    return options
