"""The command line that every program in dataset_scripts/ shares."""

import os
import shlex
import sys
from argparse import ArgumentParser
from dataclasses import fields
from pathlib import Path

from hf_divbias.builders import get_builder
from hf_divbias.cli import run_guarded
from hf_divbias.cli.flags import add_flags, parse
from hf_divbias.errors import UserError


def main(name: str, argv: list[str] | None = None) -> int:
    """Build, write and perhaps push the built-in data set `name`. Return the exit status."""
    return run_guarded(lambda: _run(name, sys.argv[1:] if argv is None else argv))


def _run(name: str, argv: list[str]) -> None:
    given = parse(_parser(name), argv)
    folder, root, seed, config, overwrite = map(
        given.pop, ("output_dir", "data_root", "seed", "config_name", "overwrite")
    )
    repo_id, private, revision = map(given.pop, ("push_to_hub", "private", "revision"))
    if repo_id is None and (private or revision):
        raise UserError("--private and --revision say where to push, so they need --push_to_hub ID.")
    from datasets import disable_progress_bars

    from hf_divbias.builders.publish import Publication, publish_dataset
    from hf_divbias.hub.upload import Destination, HubError

    if not sys.stderr.isatty():
        disable_progress_bars()
    hub = None if repo_id is None else Destination(repo_id, private, revision, repo_type="dataset")
    root = Path(root).expanduser() if root else None
    try:
        publish_dataset(Publication(name, folder.expanduser(), given, root, seed, config, hub, overwrite))
    except HubError as error:
        raise HubError(f"{error}\nTo try again: {shlex.join(['python', sys.argv[0], *argv])}") from None


def _parser(name: str) -> ArgumentParser:
    builder = get_builder(name)
    parser = ArgumentParser(description=builder.description.replace("%", "%%"), allow_abbrev=False)
    add = parser.add_argument
    add("--output_dir", type=Path, required=True, metavar="DIR", help="The folder to write, which load_dataset opens.")
    add(
        "--data_root",
        default=os.environ.get("HF_DIVBIAS_DATA"),
        metavar="DIR",
        help="Local copies of the sources. Default: HF_DIVBIAS_DATA, or else they come from the Hub.",
    )
    add("--seed", type=int, default=42, metavar="N", help="Default: 42.")
    add("--config_name", default="default", metavar="NAME", help="Add this variant beside those already there.")
    add("--overwrite", action="store_true", help="Replace a config of the same name, in the folder and on the Hub.")
    add("--push_to_hub", metavar="ID", help="Also upload the config to this data set repository.")
    add("--private", action="store_true", default=None, help="Create the repository as private; refuse a public one.")
    add("--revision", metavar="BRANCH", help="The branch to push to, made if missing. Default: main.")
    add_flags(parser, f"options of {name}", fields(builder.options))
    return parser
