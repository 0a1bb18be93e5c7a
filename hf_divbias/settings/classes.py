"""The setting `class_names`, and the classes of a run that has no training rows."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hf_divbias.data.spelling import value_key, written_key
from hf_divbias.errors import UserError

ClassNames = list[str] | dict[str, str]

SEPARATOR = ":"


def typed_class_names(value: object) -> ClassNames:
    """Return a list of names or, if any comes as the key of a mapping, each name's description."""
    items: Sequence[Any] = [] if value is None else value if isinstance(value, list | tuple) else [value]
    pairs = [pair for item in items for pair in (item.items() if isinstance(item, Mapping) else [(item, None)])]
    for name, description in pairs:
        if not isinstance(name, str) or not isinstance(description, str | None):
            wrong = description if isinstance(name, str) else name
            raise UserError(
                f"class_names holds {wrong!r}, but names and descriptions must be text. In YAML, put it in quotes."
            )
    if not any(isinstance(item, Mapping) for item in items):
        return [name for name, _ in pairs]
    _require_different([name for name, _ in pairs], str)
    return {name: description or "" for name, description in pairs}


def described_classes(names: ClassNames, exact: bool | None = None) -> dict[str, str]:
    """Return each class's description, which may be empty. In a list it follows the name, after a colon and a space."""
    pairs = names.items() if isinstance(names, dict) else (f"{one} ".partition(f"{SEPARATOR} ")[::2] for one in names)
    found = [(name.strip(), description.strip()) for name, description in pairs]
    if len(found) < 2 or not all(name for name, _ in found):
        raise UserError(
            f"--class_names needs two or more names, none of them empty, and has: {', '.join(map(repr, names))}. Write "
            f'them apart, as in --class_names billing "delivery{SEPARATOR} late or lost parcels".'
        )
    _require_different([name for name, _ in found], written_key if exact else value_key)
    return dict(found)


def _require_different(names: list[str], key: Callable[[str], str]) -> None:
    counts = Counter(map(key, names))
    if same := [name for name in names if counts[key(name)] > 1]:
        raise UserError(f"--class_names names a class more than once: {', '.join(map(repr, same[:10]))}.")
