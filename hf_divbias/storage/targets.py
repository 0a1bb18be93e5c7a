"""A run's targets, of which the latest is the current one."""

from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.ledger import Answers


def target_names(folder: RunFolder, answers: Answers) -> dict[int, str | None]:
    """Return the name of the target that each labelled row belongs to, by the row's id."""
    return {row: entry.target for row, entry in answers.labels.items()}
