"""The classes that a run has between two fits."""

from collections.abc import Sequence

from hf_divbias.storage.ledger import Answers


def classes_in_use(classes: Sequence[str], answers: Answers) -> list[str]:
    """Return these classes, followed by the added ones that have a label that counts."""
    used = dict.fromkeys(str(entry.label) for entry in answers.labels.values())
    return list(dict.fromkeys([*classes, *(name for name in answers.new_classes if name in used), *used]))
