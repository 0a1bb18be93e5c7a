"""A sweep's results over seeds, as tables and a plot."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich.table import Table
from rich.text import Text

from hf_divbias.data.writing import guarded
from hf_divbias.storage import staged, write_text

_TEST_ACCURACY = re.compile(r"splits\.test(_[^.]*)?\.accuracy")
_MARKERS = "osD^vPX"


@dataclass(frozen=True)
class Row:
    """One point of the grid. `runs` has, for each finished seed, its figures by dotted path."""

    point: Mapping[str, Any]
    runs: Sequence[Mapping[str, float]]

    def spread(self, path: str) -> tuple[float, float] | None:
        """Return the mean and the population standard deviation, or None if no run has this figure."""
        values = [run[path] for run in self.runs if path in run]
        if not all(map(math.isfinite, values)):
            return math.nan, math.nan  # Leaving out a seed that diverged would flatter the mean.
        return (fmean(values), pstdev(values)) if values else None


def read_figures(path: Path) -> dict[str, float]:
    """Return the numbers in a results.json by their dotted paths."""
    return dict(_numbers(json.loads(path.read_text(encoding="utf-8")), ()))


def _numbers(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _numbers(inner, (*keys, key))
    elif isinstance(value, int | float):
        yield ".".join(keys), float(value)


def known_figures(rows: Sequence[Row]) -> list[str]:
    """Return every dotted path that some run has."""
    return list(dict.fromkeys(path for row in rows for run in row.runs for path in run))


def default_figures(rows: Sequence[Row]) -> list[str]:
    """Return the path of every test split's accuracy."""
    return [path for path in known_figures(rows) if _TEST_ACCURACY.fullmatch(path)]


def label(value: Any) -> str:
    """Return a setting's value as one line of text."""
    return " ".join(value.split()) if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def console_table(rows: Sequence[Row], figures: Sequence[str]) -> Table:
    """Return the table for a terminal."""
    header, *body = _lines(rows, figures)
    table = Table(caption="mean ± population standard deviation")
    for title in header:
        table.add_column(Text(title), overflow="fold")
    for line in body:
        table.add_row(*map(Text, line))
    return table


def write_tables(rows: Sequence[Row], figures: Sequence[str], folder: Path) -> None:
    """Write table.md, and table.csv with the means and deviations apart and unrounded."""
    header, *body = ([re.sub(r"([|<])", r"\\\1", cell) for cell in line] for line in _lines(rows, figures))
    lines = [header, ["---"] * len(header), *body]
    write_text(folder / "table.md", "".join(f"| {' | '.join(line)} |\n" for line in lines))

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    titles = [*rows[0].point, *(f"{path} {part}" for path in figures for part in ("mean", "std")), "seeds"]
    writer.writerow(map(_csv_cell, titles))
    for row in rows:
        numbers = [number for path in figures for number in row.spread(path) or ("", "")]
        writer.writerow([*map(_csv_cell, row.point.values()), *numbers, len(row.runs)])
    write_text(folder / "table.csv", text.getvalue())


def _lines(rows: Sequence[Row], figures: Sequence[str]) -> list[list[str]]:
    header = [*map(_title, [*rows[0].point, *figures]), "seeds"]
    body = [
        [*map(label, row.point.values()), *(_spread_text(row.spread(path)) for path in figures), str(len(row.runs))]
        for row in rows
    ]
    return [header, *body]


def _title(path: str) -> str:
    return path.removeprefix("splits.").removeprefix("dataset_options.").replace(".", " ")


def _spread_text(spread: tuple[float, float] | None) -> str:
    return "" if spread is None else "{:.3f} ± {:.3f}".format(*spread)


def _csv_cell(value: Any) -> Any:
    return value if type(value) in (int, float) else guarded(label(value))


def write_plot(rows: Sequence[Row], figures: Sequence[str], x: str, path: Path) -> None:
    """Draw a panel for each figure against the grid key `x`, with a line for each combination of the other keys."""
    columns = min(len(figures), 3)
    lines = math.ceil(len(figures) / columns)
    with rc_context({"text.parse_math": False}):
        canvas = Figure(figsize=(max(5, 4 * columns), 3.2 * lines + 0.5), layout="constrained")
        for number, figure in enumerate(figures, 1):
            _draw_panel(canvas.add_subplot(lines, columns, number), rows, figure, x)
        if len(rows[0].point) > 1:
            handles, names = canvas.axes[0].get_legend_handles_labels()
            canvas.legend(handles, names, loc="outside lower center", ncols=max(2, columns), frameon=False)
        with staged(path) as draft:
            canvas.savefig(draft, format="png", dpi=150, bbox_inches="tight")


def _draw_panel(axes: Axes, rows: Sequence[Row], figure: str, x: str) -> None:
    places = _set_x_axis(axes, list(dict.fromkeys(label(row.point[x]) for row in rows)))
    series: dict[str, list[tuple[float, float, float]]] = {}
    for row in rows:
        name = ", ".join(f"{_title(key)} = {label(value)}" for key, value in row.point.items() if key != x)
        mean, deviation = row.spread(figure) or (math.nan, math.nan)
        series.setdefault(name, []).append((places[label(row.point[x])], mean, deviation))
    for number, (name, points) in enumerate(series.items()):
        where, means, deviations = zip(*sorted(points), strict=True)
        axes.errorbar(where, means, deviations, label=name, marker=_MARKERS[number % len(_MARKERS)], capsize=3)
    axes.set(xlabel=_title(x), title=_title(figure))
    axes.grid(alpha=0.3)


def _set_x_axis(axes: Axes, labels: Sequence[str]) -> dict[str, float]:
    """Return each value's place: to scale if all are numbers, and otherwise evenly spaced."""
    try:
        places = [float(text) for text in labels]
    except ValueError:
        places = list(range(len(labels)))
    if min(places) > 0 and max(places) >= 20 * min(places):
        axes.set_xscale("log")
        axes.minorticks_off()
    crowded = sum(map(len, labels)) > 36
    axes.set_xticks(places, labels, rotation=30 if crowded else 0, ha="right" if crowded else "center")
    return dict(zip(labels, places, strict=True))
