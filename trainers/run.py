"""`accelerate launch trainers/run.py [RECIPE.yaml] [FLAGS]` is the same job as `hf-divbias train`."""

import sys

from hf_divbias.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
