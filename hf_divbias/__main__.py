"""`python -m hf_divbias`, and so `accelerate launch -m hf_divbias`."""

import sys

from hf_divbias.cli import main

if __name__ == "__main__":
    sys.exit(main())
