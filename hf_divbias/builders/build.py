"""Build a built-in data set from options that came as YAML, JSON or flags."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import get_type_hints

from hf_divbias.builders import get_builder
from hf_divbias.builders.base import BiasModel, Builder, Built, Context, Options
from hf_divbias.coercion import coerce
from hf_divbias.errors import UserError, suggestion

logger = logging.getLogger(__name__)


def build_dataset(name: str, options: Mapping[str, object], data_root: Path | None, seed: int) -> Built:
    """Build the data set `name`. An option `seed` overrides `seed`, so that runs can share their data."""
    builder = get_builder(name)
    parsed, seed = parse_options(builder, options, seed)
    if data_root is not None:
        data_root = Path(data_root).expanduser()
    built = builder.build(parsed, Context(data_root=data_root, seed=seed, score_bias=_score_bias))
    for note in built.notes:
        logger.info(note)
    return built


def parse_options(builder: Builder, options: Mapping[str, object], seed: int) -> tuple[Options, int]:
    """Return an instance of `builder.options` and the seed to build with, or refuse the options."""
    if not isinstance(options, Mapping):
        raise UserError(f"The options of {builder.name} must be a mapping of names to values, not {options!r}.")
    types = {**get_type_hints(builder.options), "seed": int}
    values = {}
    for key, value in {"seed": seed, **options}.items():
        if key not in types:
            known = ", ".join(types)
            raise UserError(f"{builder.name} has no option {key!r}.{suggestion(str(key), types)} It has: {known}.")
        values[key] = coerce(f"The option {key} of {builder.name}", value, types[key])
    seed = values.pop("seed")
    if not 0 <= seed < 2**32:
        raise UserError(f"The seed is {seed}, but must be between 0 and {2**32 - 1}.")
    return builder.options(**values), seed


def _score_bias(model: BiasModel, splits: Mapping) -> dict:
    """Import the trainers only for the data sets that need them."""
    from hf_divbias.builders.score_bias import score_bias

    return score_bias(model, splits)
