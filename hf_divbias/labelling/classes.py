"""The classes that an answer may name: the model's, and those that the user has added since it was fitted."""

from collections.abc import Iterable, Sequence

from hf_divbias.data.labels import DEFAULT_RULES, UNLABELLED, LabelRules, match_labels
from hf_divbias.data.spelling import cell_text
from hf_divbias.errors import UserError
from hf_divbias.storage.ledger import Answers

LONGEST_NAME = 200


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


def classes_in_use(classes: Sequence[str], answers: Answers) -> list[str]:
    """Return the model's classes, followed by the added ones that have a label that counts."""
    used = dict.fromkeys(str(entry.label) for entry in answers.labels.values())
    return list(dict.fromkeys([*classes, *(name for name in answers.new_classes if name in used), *used]))
