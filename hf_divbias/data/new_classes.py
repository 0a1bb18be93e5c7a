"""Classes that the user adds to those of training, and the advice for labels that are neither."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

from hf_divbias.data.files import FileReader, UnknownLabelError
from hf_divbias.data.label_columns import single_labels
from hf_divbias.data.labels import DEFAULT_RULES, UNLABELLED, LabelRules, match_labels
from hf_divbias.data.layout import label_column
from hf_divbias.data.spelling import cell_text
from hf_divbias.data.table import Table
from hf_divbias.errors import UserError

LONGEST_NAME = 200

_MISSPELLING, _MOST_OFFERED = 0.8, 20


def class_called(name: object, classes: Sequence[str], rules: LabelRules = DEFAULT_RULES) -> str:
    """Return the class that a name stands for, whatever its letter case and spacing, or else the name of a new one."""
    text = cell_text(name)
    if (index := match_labels([text], classes, rules).get(text, UNLABELLED)) != UNLABELLED:
        return classes[index]
    if not 0 < len(text) <= LONGEST_NAME:
        raise UserError(f"A new class needs a name of 1 to {LONGEST_NAME} characters.")
    return " ".join(text.split())


def with_classes(classes: Sequence[str], names: Iterable[object], rules: LabelRules = DEFAULT_RULES) -> list[str]:
    """Return the classes, followed by the names that stand for none of them."""
    found = list(classes)
    for name in names:
        if (own := class_called(name, found, rules)) not in found:
            found.append(own)
    return found


@contextmanager
def offering_new_classes(reader: FileReader, table: Table, given: Sequence[str]) -> Iterator[None]:
    """If the table is refused for unknown labels, advise adding classes in place of leaving the rows out.

    Args:
        given: The new classes that the user has named already.
    """
    try:
        yield
    except UnknownLabelError as error:
        cells = table.columns.get(label_column(table, reader.given, reader.layout) or "", [])
        labels, classes = list(filter(None, map(cell_text, single_labels(cells, {})))), reader.classes or ()
        known = match_labels({*labels}, classes, reader.label_rules)
        names = _likely_new([label for label in labels if label not in known], classes) or ["NAME"]
        listing, flag = str(error).rpartition("\n")[0], shlex.join(["--new_classes", *given, *names])
        raise UnknownLabelError(f"{listing}\nMend what is wrong. If a label is a new class, add it: {flag}") from None


def _likely_new(labels: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Return the labels that look like neither a class nor a commoner label."""
    unknown = [label for label, _ in Counter(labels).most_common(_MOST_OFFERED)]
    new: list[str] = []
    for label in unknown:
        if not get_close_matches(label.casefold(), [name.casefold() for name in (*classes, *new)], 1, _MISSPELLING):
            new.append(label)
    return new
