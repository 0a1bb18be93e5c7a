"""The built-in data sets. Each is a module with a `BUILDER`, imported when it is asked for."""

from importlib import import_module

from hf_divbias.builders.base import Builder

_MODULES = {
    "digits": "digits",
    "collages": "collages",
    "bar": "bar",
    "pacs": "pacs",
    "vlcs": "vlcs",
    "toy": "toy",
    "biased-snli": "biased_snli",
    "biased-text": "biased_text",
    "hypothesis-snli": "hypothesis_snli",
    "overlap-mnli": "overlap_mnli",
}

NAMES = tuple(_MODULES)


def get_builder(name: str) -> Builder:
    """Return the builder of one of `NAMES`."""
    return import_module(f"{__name__}.{_MODULES[name]}").BUILDER
