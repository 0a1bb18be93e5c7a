"""fastText's format: one text on each line, with its label written as `__label__NAME`."""

import re
from dataclasses import replace
from pathlib import Path

from hf_divbias.data.grid import Header
from hf_divbias.data.table import Table

_LABEL = re.compile(r"(?<!\S)__label__([^\s,;|]+)(?!\S)( ,(?= ))?")


def is_fasttext(text: str, header: Header) -> bool:
    """Say whether the first line has such a label, and is not a row of a TSV file."""
    first = text.lstrip().partition("\n")[0]
    return bool(_LABEL.search(first)) and first.count("\t") <= (0 if header.names else 1)


def read_fasttext(path: Path, text: str) -> Table:
    """Return the columns `text` and `label`. A line with several labels has a list of them."""
    lines = {number: line for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1) if line.strip()}
    texts = [_LABEL.sub("", line).strip() for line in lines.values()]
    labels = [[match[1] for match in _LABEL.finditer(line)] for line in lines.values()]
    cells = [found[0] if len(found) == 1 else found for found in labels]
    return replace(Table.from_cells(path, ["text", "label"], [texts, cells], ()), numbers=list(lines))
