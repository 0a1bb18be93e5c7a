"""The built-in data sets. Each is a module with a `BUILDER`, imported when it is asked for."""

from importlib import import_module
from typing import TYPE_CHECKING

from hf_divbias.errors import UserError, suggestion

if TYPE_CHECKING:
    from hf_divbias.builders.base import Builder

NAMES = [
    "digits",
    "collages",
    "bar",
    "pacs",
    "vlcs",
    "toy",
    "biased-snli",
    "biased-text",
    "hypothesis-snli",
    "overlap-mnli",
]


def get_builder(name: str) -> "Builder":
    """Return the builder of one of `NAMES`, or say which there are."""
    if name not in NAMES:
        raise UserError(f"{name!r} is not a built-in data set ({', '.join(NAMES)}).{suggestion(name, NAMES)}")
    return import_module(f"{__name__}.{name.replace('-', '_')}").BUILDER
