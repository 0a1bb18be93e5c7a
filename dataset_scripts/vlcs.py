"""Build VLCS, with one collection left out, as Parquet with a card. See --help."""

from hf_divbias.cli.script import main

if __name__ == "__main__":
    raise SystemExit(main("vlcs"))
