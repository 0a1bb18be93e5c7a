"""`hf-divbias push`."""

import argparse
from pathlib import Path

from hf_divbias.hub.upload import Destination
from hf_divbias.run.push import push


def main(argv: list[str]) -> None:
    """Upload a run's model."""
    parser = argparse.ArgumentParser(
        prog="hf-divbias push",
        description="Upload a finished run's model, processor and card. The token comes from HF_TOKEN or your login.",
    )
    parser.add_argument("run", type=Path, help="The run's output_dir.")
    parser.add_argument("--hub_model_id", required=True, help="The repository, as namespace/name.")
    parser.add_argument("--split", help="Upload model_X/, the choice of the split selection_X, in place of model/.")
    parser.add_argument("--hub_private_repo", action="store_true", default=None, help="Make a new repository private.")
    parser.add_argument("--hub_revision", help="The branch, which is made if it is missing.")
    parser.add_argument("--push_heads", action="store_true", help="Upload all heads too, under heads/.")
    given = parser.parse_args(argv)
    destination = Destination(given.hub_model_id, given.hub_private_repo, given.hub_revision)
    print(f"Uploaded: {push(given.run, destination, given.split, given.push_heads)}")
