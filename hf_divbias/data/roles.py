"""What a split is for. Its name is a role, with any suffix that pairs splits, as in `selection_a` and `test_a`."""

from collections.abc import Iterable
from enum import StrEnum


class Role(StrEnum):
    """The roles of splits."""

    TRAIN = "train"
    VALIDATION = "validation"
    TARGET = "target"
    SELECTION = "selection"
    TEST = "test"

    def has(self, split: str) -> bool:
        """Say whether a split has this role. Names such as `test2` count, but only exact ones may choose a head."""
        return split.partition("_")[0] == self if self is Role.SELECTION else split.startswith(self)

    def among(self, splits: Iterable[str]) -> list[str]:
        """Return the splits that have this role."""
        return [split for split in splits if self.has(split)]


def suffix(split: str) -> str:
    """Return what follows the role in a split's name, with its underscore."""
    return "".join(split.partition("_")[1:])
