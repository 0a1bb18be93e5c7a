"""A sweep's results as pictures: lines against one setting, or a heat map over two."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from hf_divbias.reporting.figures import panels
from hf_divbias.sweeps.tables import Row, label, title

_MARKERS = "osD^vPX"


def write_plot(rows: Sequence[Row], figures: Sequence[str], x: str, path: Path) -> None:
    """Draw a panel for each figure against the grid key `x`, with a line for each combination of the other keys."""
    with panels(path, len(figures), 3, (4, 3.2)) as every:
        for axes, figure in zip(every, figures, strict=True):
            _draw_lines(axes, rows, figure, x)
        if len(rows[0].point) > 1:
            handles, names = every[0].get_legend_handles_labels()
            every[0].figure.legend(handles, names, loc="outside lower center", ncols=3, frameon=False)


def write_heat_map(rows: Sequence[Row], figures: Sequence[str], x: str, y: str, path: Path) -> None:
    """Draw the means over the grid keys `x` and `y`: a panel for each figure and combination of the other keys.

    A figure's panels share one scale of colours.
    """
    across, down = (_values(rows, key) for key in (x, y))
    tables: dict[tuple[str, str], np.ndarray] = {}
    scales = {figure: Normalize() for figure in figures}
    for figure in figures:
        means = [(row.spread(figure) or (math.nan,))[0] for row in rows]
        scales[figure].autoscale([mean for mean in means if math.isfinite(mean)] or [0])
        for row, mean in zip(rows, means, strict=True):
            table = tables.setdefault((figure, _others(row, x, y)), np.full((len(down), len(across)), math.nan))
            table[down.index(label(row.point[y])), across.index(label(row.point[x]))] = mean
    columns = min(len(tables) // len(figures), 4) if len(tables) > len(figures) else 3
    with panels(path, len(tables), columns, (1.2 + 0.6 * len(across), 1.2 + 0.45 * len(down))) as every:
        for axes, ((figure, others), table) in zip(every, tables.items(), strict=True):
            image = axes.imshow(table, norm=scales[figure], origin="lower", aspect="auto")
            for line, column in np.argwhere(np.isfinite(table)):
                colour = "black" if np.asarray(image.norm(table[line, column])) > 0.6 else "white"
                axes.text(column, line, f"{table[line, column]:.3f}", ha="center", va="center", color=colour, size=8)
            axes.set_xticks(range(len(across)), across)
            axes.set_yticks(range(len(down)), down)
            axes.set(xlabel=title(x), ylabel=title(y), title=f"{title(figure)}\n{others}".strip())


def _values(rows: Sequence[Row], key: str) -> list[str]:
    return list(dict.fromkeys(label(row.point[key]) for row in rows))


def _others(row: Row, *keys: str) -> str:
    return ", ".join(f"{title(key)} = {label(value)}" for key, value in row.point.items() if key not in keys)


def _draw_lines(axes: Axes, rows: Sequence[Row], figure: str, x: str) -> None:
    places = _set_x_axis(axes, _values(rows, x))
    series: dict[str, list[tuple[float, float, float]]] = {}
    for row in rows:
        mean, deviation = row.spread(figure) or (math.nan, math.nan)
        series.setdefault(_others(row, x), []).append((places[label(row.point[x])], mean, deviation))
    for number, (name, points) in enumerate(series.items()):
        where, means, deviations = zip(*sorted(points), strict=True)
        axes.errorbar(where, means, deviations, label=name, marker=_MARKERS[number % len(_MARKERS)], capsize=3)
    axes.set(xlabel=title(x), title=title(figure))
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
