"""A sweep's results over seeds, as tables."""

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

from rich.table import Table
from rich.text import Text

from hf_divbias.data.writing import guarded
from hf_divbias.disk import write_text

_TEST_ACCURACY = re.compile(r"splits\.test(_[^.]*)?\.accuracy")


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


def read_figures(path: Path, patterns: Sequence[str] = ()) -> dict[str, float]:
    """Return the numbers in a results.json by dotted path, and for each pattern with a * the mean of its matches."""
    numbers = dict(_numbers(json.loads(path.read_text(encoding="utf-8")), ()))
    matches = {
        pattern: [numbers[key] for key in numbers if re.fullmatch(re.escape(pattern).replace(r"\*", "[^.]*"), key)]
        for pattern in patterns
        if "*" in pattern
    }
    return numbers | {pattern: fmean(values) for pattern, values in matches.items() if values}


def with_means(rows: Sequence[Row], key: str) -> list[Row]:
    """Follow each set of rows that differ only in `key` with their mean, seed by seed, once all have finished."""
    sets: dict[str, list[Row]] = {}
    for row in rows:
        sets.setdefault(label({**row.point, key: None}), []).append(row)
    table, seeds = [], max(len(row.runs) for row in rows)
    for members in sets.values():
        together = (
            zip(*(row.runs for row in members), strict=True) if all(len(r.runs) == seeds for r in members) else ()
        )
        runs = [
            {path: fmean(run[path] for run in own) for path in own[0] if all(path in run for run in own)}
            for own in together
        ]
        table += [*members, Row({**members[0].point, key: "mean"}, runs)]
    return table


def _numbers(value: object, keys: tuple[str, ...]) -> Iterator[tuple[str, float]]:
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


def label(value: object) -> str:
    """Return a setting's value as one line of text."""
    return " ".join(value.split()) if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def console_table(rows: Sequence[Row], figures: Sequence[str]) -> Table:
    """Return the table for a terminal."""
    header, *body = _lines(rows, figures)
    table = Table(caption="mean ± population standard deviation")
    for name in header:
        table.add_column(Text(name), overflow="fold")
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
    header = [*map(title, [*rows[0].point, *figures]), "seeds"]
    body = [
        [*map(label, row.point.values()), *(_spread_text(row.spread(path)) for path in figures), str(len(row.runs))]
        for row in rows
    ]
    return [header, *body]


def title(path: str) -> str:
    """Return the short name of a figure or a grid key."""
    return path.removeprefix("splits.").removeprefix("dataset_options.").replace(".", " ")


def _spread_text(spread: tuple[float, float] | None) -> str:
    return "" if spread is None else "{:.3f} ± {:.3f}".format(*spread)


def _csv_cell(value: object) -> object:
    return value if type(value) in (int, float) else guarded(label(value))
