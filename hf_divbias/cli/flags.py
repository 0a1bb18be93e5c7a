"""Settings as command-line flags. Their values stay text: they are converted where those of a recipe are.

Most settings belong to subclasses of `TrainingArguments`, which take seconds to import. So the parser of `train` begins
with the everyday settings, and learns the rest only if the command line needs them.
"""

import re
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Collection, Iterable, Sequence
from dataclasses import MISSING, Field, dataclass, fields
from difflib import get_close_matches
from importlib import import_module
from typing import Any, get_args, get_origin

import yaml

from hf_divbias.builders import NAMES
from hf_divbias.coercion import setting
from hf_divbias.data.paths import existing_path
from hf_divbias.errors import UserError, suggestion
from hf_divbias.settings.declarations import RunSettings
from hf_divbias.training.methods import METHODS

EVERYDAY = {
    "the data": "train_file target_file selection_file test_file dataset",
    "reading files": "text_column text_pair_column image_column label_column environment_column group_column encoding "
    "skip_bad_rows",
    "the model": "model_name_or_path class_names max_length method backbone_training metric ignore_words ignore_column "
    "ignore_findings audit_file",
    "the run": "output_dir resume_from_checkpoint seed use_cpu",
}
_CHOICES = {"method": METHODS, "dataset": NAMES}
_MISSPELLING = 0.87  # No other setting's name is so similar to one of `RunSettings` or an everyday one.


@dataclass
class _OfTrainers:
    """The everyday settings that the trainers' configs declare, as the short help describes them."""

    backbone_training: str = setting("", "frozen (quickest), first (fine-tuned, then frozen) or joint (end to end).")
    metric: str = setting("balanced_accuracy", "What the model is adapted for: also accuracy, macro_f1 or worst_group.")
    ignore_words: list[str] = setting([], "Words or phrases that the model is to ignore.")
    ignore_column: str = setting("", "A column of the training rows that marks a cue to ignore.")
    output_dir: str = setting("", "The folder for the run.")
    resume_from_checkpoint: bool = setting(False, "Go on with the run in output_dir after an interruption.")
    seed: int = setting(42, "The seed of all random choices.")
    use_cpu: bool = setting(False, "Leave any GPU alone.")


def add_setting_flags(parser: ArgumentParser, argv: Sequence[str], leave_out: Collection[str] = ()) -> None:
    """Add a flag for each setting that this command line may need. `--help all` shows them all."""
    known = {found.name: found for owner in (RunSettings, _OfTrainers) for found in fields(owner)}
    typed = {word.partition("=")[0] for word in argv if word.startswith("--")} - parser._option_string_actions.keys()
    names = {re.sub("^no_", "", word[2:].replace("-", "_")) for word in typed}
    shows_all = "all" in argv and bool({"--help", "-h"} & {*argv})
    if shows_all or not all(get_close_matches(name, known, 1, _MISSPELLING) for name in names):
        known = import_module("hf_divbias.settings.resolve").all_fields() | known
    known = {name: found for name, found in known.items() if name not in leave_out}
    for title, group in EVERYDAY.items():
        add_flags(parser, title, [known.pop(name) for name in group.split() if name in known])
    ours = {name: found for name, found in known.items() if hasattr(found.metadata.get("help"), "limits")}
    add_flags(parser, "further settings", ours.values(), shows_all)
    add_flags(parser, "settings of TrainingArguments", [known[name] for name in known if name not in ours], shows_all)
    parser.epilog = None if shows_all else "--help all lists the further settings, such as those of each method."


def add_flags(parser: ArgumentParser, title: str, settings: Iterable[Field], shown: bool = True) -> None:
    """Add a group. A flag that is not typed leaves no value, so a recipe's or a default stands."""
    group = parser.add_argument_group(title if shown else None)
    for found in settings:
        name, kinds = found.name, (found.type, *get_args(found.type))
        shape: dict[str, Any] = {"dest": name, "default": SUPPRESS, "metavar": "X"}
        if name in ("dataset_options", "selection_file"):
            shape |= {"nargs": "+", "action": "extend"}
        elif bool in kinds:
            shape |= {"nargs": "?", "const": True}
        elif {list, tuple} & set(map(get_origin, kinds)):
            shape |= {"nargs": "*"}
        group.add_argument(f"--{name}", help=_help(found) if shown else SUPPRESS, **shape)
        if "_" in name:
            group.add_argument(f"--{name.replace('_', '-')}", help=SUPPRESS, **shape)
        if found.default is True:
            group.add_argument(f"--no_{name}", action="store_false", dest=name, default=SUPPRESS, help=SUPPRESS)


def parse(parser: ArgumentParser, argv: Sequence[str]) -> dict[str, Any]:
    """Return what was typed, by name, after making sure that the files to read exist."""
    parsed, unknown = parser.parse_known_args(argv)
    if unknown:
        if not unknown[0].startswith("-"):
            raise UserError("A word on the command line belongs to no flag. A file's name comes first, then the flags.")
        wrong = [word.partition("=")[0] for word in unknown if word.startswith("--") or word is unknown[0]]
        known = [flag for flag in parser._option_string_actions if "-" not in flag[2:]]
        raise UserError("\n".join(f"There is no flag {word}.{suggestion(word, known)}" for word in wrong))
    values = vars(parsed)
    for name, value in values.items():
        if name in ("run", "recipe") or (name.endswith("_file") and name != "output_file"):
            for path in value if isinstance(value, list) else [value]:
                if path not in (None, "", "null"):
                    existing_path(path)
    if "dataset_options" in values:
        values["dataset_options"] = {k: v for text in values["dataset_options"] for k, v in _options(text).items()}
    return values


def _help(found: Field) -> str:
    text = found.metadata.get("help", "").replace("%%", "%")
    text += f" Known: {', '.join(_CHOICES[found.name])}." if found.name in _CHOICES else ""
    default = found.default if found.default_factory is MISSING else found.default_factory()
    if default and "default" not in text.lower():
        text += f" Default: {' '.join(map(str, default if isinstance(default, list) else [default]))}."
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
