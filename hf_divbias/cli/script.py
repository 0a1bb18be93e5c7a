"""The command line that every program in dataset_scripts/ shares."""

import os
import shlex
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from datasets import disable_progress_bars

from hf_divbias.builders.base import Builder
from hf_divbias.builders.build import find_builder, option_types
from hf_divbias.builders.publish import Publication, publish_dataset
from hf_divbias.cli.guard import run_guarded
from hf_divbias.coercion import is_list
from hf_divbias.errors import UserError
from hf_divbias.hub.dataset_card import DEFAULT_CONFIG
from hf_divbias.hub.upload import Destination, HubError

_OPTION = "option."


def main(name: str, argv: list[str] | None = None) -> int:
    """Build, write and perhaps push the built-in data set `name`. Return the exit status."""
    if not sys.stderr.isatty():
        disable_progress_bars()
    return run_guarded(lambda: _run(name, sys.argv[1:] if argv is None else argv))


def _run(name: str, argv: list[str]) -> None:
    arguments = _parser(find_builder(name)).parse_args(argv)
    job = Publication(
        name,
        arguments.output_dir.expanduser(),
        {key.removeprefix(_OPTION): value for key, value in vars(arguments).items() if key.startswith(_OPTION)},
        Path(arguments.data_root).expanduser() if arguments.data_root else None,
        arguments.seed,
        arguments.config_name,
        _destination(arguments),
        arguments.overwrite,
    )
    try:
        publish_dataset(job)
    except HubError as error:
        raise HubError(f"{error}\nTo try again: {shlex.join(['python', sys.argv[0], *argv])}") from None


def _destination(arguments: Namespace) -> Destination | None:
    if arguments.push_to_hub is not None:
        return Destination(arguments.push_to_hub, arguments.private, arguments.revision, repo_type="dataset")
    if arguments.private or arguments.revision:
        raise UserError("--private and --revision say where to push, so they need --push_to_hub ID.")
    return None


def _parser(builder: Builder) -> ArgumentParser:
    parser = ArgumentParser(description=builder.description, allow_abbrev=False)
    add = parser.add_argument
    add("--output_dir", type=Path, required=True, metavar="DIR", help="The folder to write, which load_dataset opens.")
    add(
        "--data_root",
        default=os.environ.get("HF_DIVBIAS_DATA"),
        metavar="DIR",
        help="Local copies of the sources. Default: HF_DIVBIAS_DATA, or else they come from the Hub.",
    )
    add("--seed", type=int, default=42, metavar="N", help="Default: 42.")
    add("--config_name", default=DEFAULT_CONFIG, metavar="NAME", help="Add this variant beside those already there.")
    add("--overwrite", action="store_true", help="Replace a config of the same name, in the folder and on the Hub.")
    add("--push_to_hub", metavar="ID", help="Also upload the config to this data set repository.")
    add("--private", action="store_true", default=None, help="Create the repository as private; refuse a public one.")
    add("--revision", metavar="BRANCH", help="The branch to push to, made if missing. Default: main.")
    _add_options(parser, builder)
    return parser


def _add_options(parser: ArgumentParser, builder: Builder) -> None:
    """Take the options as text: the workflow converts them, as it does those of a recipe."""
    group, types = parser.add_argument_group(f"options of {builder.name}"), option_types(builder)
    for option in fields(builder.options):
        default = option.default_factory() if callable(option.default_factory) else option.default
        shape: dict[str, Any] = {"nargs": "+"} if is_list(types[option.name]) else {}
        if types[option.name] is bool:
            shape = {"nargs": "?", "const": True}
        group.add_argument(
            f"--{option.name}",
            dest=_OPTION + option.name,
            default=SUPPRESS,
            metavar="true|false" if types[option.name] is bool else "VALUE",
            help=(option.metadata.get("help", "") + _default_text(default)).replace("%", "%%"),
            **shape,
        )


def _default_text(default: Any) -> str:
    items = default if isinstance(default, list | tuple) else [default]
    return "" if default in (None, "") else f" Default: {' '.join(map(str, items))}."
