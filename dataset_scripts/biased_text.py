"""Plant tokens in any labelled text data set, and write it as Parquet with a card. See --help."""

from hf_divbias.cli.script import main

if __name__ == "__main__":
    raise SystemExit(main("biased-text"))
