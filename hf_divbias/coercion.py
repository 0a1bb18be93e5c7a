"""Declare settings, and read their loosely typed values from YAML, JSON or the command line."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import field, fields
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

from hf_divbias.errors import UserError

_WORDS: dict[object, str] = {
    dict: "a mapping",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    NoneType: "null",
}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class _Help(str):
    """Carries a setting's limits too, since `HfArgumentParser` hands every key of the metadata to argparse."""

    limits: tuple[float, float]


def setting(default: object, text: str = "", least: float = -math.inf, most: float = math.inf) -> Any:
    """Return a dataclass field whose help is `text`. `require_ranges` holds it, or its items, to the limits."""
    metadata = {"help": _Help(text)}
    metadata["help"].limits = least, most
    return (
        field(default_factory=default.copy, metadata=metadata)
        if isinstance(default, list | dict)
        else field(default=default, metadata=metadata)
    )


def require_ranges(settings: Any) -> None:
    """Refuse numbers in a dataclass that lie outside the range of their `setting`."""
    for found in fields(settings):
        value, limits = getattr(settings, found.name), getattr(found.metadata.get("help"), "limits", ())
        if value is not None and any(map(math.isfinite, limits)):
            require_range(found.name, value, *limits)


def require_range(name: str, value: object, least: float, most: float = math.inf) -> None:
    """Refuse anything but a finite number within these limits, or a list of one or more."""
    items = value if isinstance(value, list | tuple) and value else [value]
    if not all(isinstance(item, Real) and least <= float(item) <= most and math.isfinite(item) for item in items):
        limits = f"from {least} to {most}" if most < math.inf else f"of {least} or more"
        raise UserError(f"{name} is {value!r}, but must be a number {limits}.")


def coerce(what: str, value: object, annotation: object) -> Any:
    """Return `value` as an `annotation`, or refuse it in a sentence that starts with `what`.

    YAML reads `1e-3` as text, and people write one number for a list of one; both are accepted.
    """
    try:
        return _convert(value, annotation)
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"{what} is {value!r}, but must be {_describe(annotation)}.") from None


def _is_union(annotation: object) -> bool:
    return get_origin(annotation) in (Union, UnionType)


def _convert(value: object, annotation: object) -> object:
    if _is_union(annotation):
        return _first_fit(value, get_args(annotation))
    if get_origin(annotation) in (list, tuple, Sequence):
        return _convert_list(value, annotation)
    if get_origin(annotation) is Literal:
        choices = get_args(annotation)
        return choices[[str(choice) for choice in choices].index(str(value))]
    return _convert_scalar(value, annotation)


def _first_fit(value: object, alternatives: tuple) -> object:
    if NoneType in alternatives and value in ("null", ["null"]):  # How a flag says None.
        return None
    for alternative in alternatives:
        with suppress(TypeError, ValueError):
            return _convert(value, alternative)
    raise ValueError(value)


def _convert_list(value: object, annotation: object) -> Sequence:
    items = value if isinstance(value, list | tuple) else [value]
    kinds = get_args(annotation)
    if get_origin(annotation) is not tuple or kinds[-1] is Ellipsis:
        kinds = kinds[:1] * len(items)
    converted = [_convert(item, kind) for item, kind in zip(items, kinds, strict=True)]
    return converted if get_origin(annotation) is list else tuple(converted)


def _convert_scalar(value: Any, kind: Any) -> Any:
    if kind is bool:
        return _BOOLEANS[str(value).lower()] if str(value).lower() in _BOOLEANS else _refuse(value)
    if kind in (int, float):
        number = float(value)
        if isinstance(value, bool) or not math.isfinite(number) or (kind is int and not number.is_integer()):
            _refuse(value)
        return kind(number)
    if kind in (str, Path):
        return kind(value) if isinstance(value, str | Path) else _refuse(value)
    return value if kind is Any or isinstance(value, get_origin(kind) or kind) else _refuse(value)


def _refuse(value: object) -> NoReturn:
    raise ValueError(value)


def _describe(annotation: object) -> str:
    parts = get_args(annotation)
    if _is_union(annotation):
        return " or ".join(map(_describe, parts))
    if get_origin(annotation) in (list, tuple, Sequence):
        length = f" of {len(parts)}" if get_origin(annotation) is tuple and parts[-1] is not Ellipsis else ""
        return f"a list{length} with each item {_describe(parts[0])}"
    if get_origin(annotation) is Literal:
        return "one of " + ", ".join(map(str, parts))
    return _WORDS.get(annotation, str(annotation))
