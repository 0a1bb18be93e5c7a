"""Read a sweep file, and turn its grid and seeds into the checked settings of every run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import yaml

from hf_divbias import __version__
from hf_divbias.coercion import coerce
from hf_divbias.disk import cache_key
from hf_divbias.errors import UserError, require_choice, suggestion
from hf_divbias.settings.resolve import Values, merge, read_recipe, resolve
from hf_divbias.sweeps.tables import label

_SECTIONS = {
    "recipe": str,
    "settings": dict,
    "variants": dict,
    "grid": dict,
    "seeds": list[int],
    "report": list[str],
    "mean_over": str,
    "plot": dict,
}
VARIANT = "variant"
SET_PER_RUN = ("output_dir", "resume_from_checkpoint")


@dataclass(frozen=True)
class Cell:
    """One run: a point of the grid with one seed.

    Attributes:
        values: The recipe that `train` is given.
        key: Stands for the resolved settings, so cells that differ only in what their method ignores share a run.
    """

    title: str
    values: Values
    key: str


@dataclass(frozen=True)
class Plan:
    """A checked sweep.

    Attributes:
        points: Each combination of a variant and the grid's values, with its cell for each seed.
        report: Dotted paths into results.json. Empty stands for every test split's accuracy.
        x: The key to plot against, or None if there is none.
        y: The second key of the heat map, if one is asked for.
        mean_over: The key over whose values the table gives a mean, if any.
    """

    points: list[tuple[Values, list[Cell]]]
    report: list[str]
    x: str | None
    y: str | None
    mean_over: str | None


def read_plan(path: Path, flags: Values) -> Plan:
    """Return the sweep in `path`. `flags` override its `settings`, which override its recipe."""
    sweep = _read_sections(path)
    grid, seeds = sweep.get("grid", {}), sweep.get("seeds")
    settings, flags = _nested(sweep.get("settings", {})), _nested(flags)
    _check_axes(grid, seeds, merge(settings, flags), flags)
    recipe = read_recipe(path.parent / sweep["recipe"]) if "recipe" in sweep else {}
    shared = merge({key: value for key, value in recipe.items() if key not in SET_PER_RUN}, settings, flags)
    variants = _variants(sweep.get("variants", {}), grid, seeds, flags)
    axes = ({VARIANT: list(variants)} if variants else {}) | grid
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    seedings = [{"seed": seed} for seed in seeds] if seeds else [{}]
    cells = [(point, [_cell(shared, variants, point | seeding) for seeding in seedings]) for point in points]
    if "mean_over" in sweep:
        require_choice("mean_over", sweep["mean_over"], axes)
    return Plan(cells, sweep.get("report", []), *_plot_keys(sweep.get("plot", {}), axes), sweep.get("mean_over"))


def _read_sections(path: Path) -> Values:
    try:
        sweep = yaml.safe_load(path.read_text(encoding="utf-8"))
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the sweep file {path}: {error}") from error
    if not isinstance(sweep, dict):
        raise UserError(f"{path} must be a mapping with some of the keys {', '.join(_SECTIONS)}.")
    for key in sweep:
        if key not in _SECTIONS:
            known = ", ".join(_SECTIONS)
            raise UserError(f"{path} has the key {key!r}, but knows only {known}.{suggestion(str(key), _SECTIONS)}")
    return {key: coerce(f"{key} in {path}", value, _SECTIONS[key]) for key, value in sweep.items() if value is not None}


def _check_axes(grid: Values, seeds: list[int] | None, fixed: Mapping, flags: Mapping) -> None:
    if "seed" in grid:
        raise UserError("List the seeds under `seeds`, not in the grid, so that the table can average over them.")
    for key in SET_PER_RUN:
        if key in grid or key in fixed:
            raise UserError(f"The sweep sets {key} for each run itself. Leave it out.")
    for key, values in {**grid, **({} if seeds is None else {"seed": seeds})}.items():
        if not isinstance(key, str) or not isinstance(values, list) or not values:
            raise UserError(f"The sweep varies {key!r}, which needs a name and a list of values, but has {values!r}.")
        if len(set(map(label, values))) < len(values):
            raise UserError(f"The sweep lists a value of {key} twice: {values!r}.")
        if _is_set(flags, key):
            raise UserError(f"The sweep varies {key}, so a flag cannot set it. Change the sweep file instead.")


def _is_set(values: object, dotted: str) -> bool:
    key, _, rest = dotted.partition(".")
    return isinstance(values, Mapping) and key in values and (not rest or _is_set(values[key], rest))


def _variants(given: Mapping, grid: Values, seeds: list[int] | None, flags: Mapping) -> dict[str, Values]:
    variants = {str(name): _nested(coerce(f"The variant {name}", own or {}, dict)) for name, own in given.items()}
    taken = [*grid, *SET_PER_RUN, *["seed"] * bool(seeds), *_dotted(flags)]
    for name, own in variants.items():
        if key := next((key for key in taken if _is_set(own, key)), None):
            raise UserError(f"The variant {name} sets {key}, and so does the sweep or a flag. Leave one out.")
    return variants


def _dotted(values: Mapping) -> list[str]:
    inner = {key: _dotted(value) if isinstance(value, Mapping) else [""] for key, value in values.items()}
    return [f"{key}.{rest}".rstrip(".") for key, rests in inner.items() for rest in rests]


def _plot_keys(plot: Values, axes: Values) -> tuple[str | None, str | None]:
    for key, value in plot.items():
        require_choice("A key of plot", key, ["x", "y"])
        require_choice(f"plot.{key}", value, axes)
    others = [key for key in axes if key != plot.get("y")]
    x = plot.get("x", others[-1] if others else None)
    if "y" in plot and x not in others:
        raise UserError("A heat map needs two different keys of the grid, as plot.x and plot.y.")
    return x, plot.get("y")


def _nested(values: Values) -> Values:
    """Turn `{"a.b": 1}` into `{"a": {"b": 1}}`."""
    parts = []
    for dotted, value in values.items():
        for key in reversed(str(dotted).split(".")):
            value = {key: value}
        parts.append(value)
    return merge(*parts)


def _cell(shared: Values, variants: Mapping[str, Values], own: Values) -> Cell:
    title = ", ".join(f"{key.rpartition('.')[2]}={label(value)}" for key, value in own.items()) or "run"
    values = merge(shared, _nested(own))
    if variants:
        values = merge(values, variants[own[VARIANT]])
        del values[VARIANT]
    values.pop("hub_token", None)  # It serves only to push, and would be written into cell.yaml.
    try:
        settings = resolve({**values, "output_dir": "unused"})
    except UserError as error:
        raise UserError(f"In the cell {title}: {error}") from error
    if settings.args.push_to_hub:
        raise UserError("A sweep does not push its runs. Set push_to_hub to false, and use `hf-divbias push` on one.")
    return Cell(title, values, cache_key({**settings.values, "num_threads": None}, __version__)[:12])


def folder_name(cell: Cell) -> str:
    """Return a name that people can read and that ends with the cell's key."""
    words = re.sub(r"[^\w.=]+", "_", cell.title, flags=re.ASCII).strip("_.")
    return f"{words[:100]}-{cell.key}"
