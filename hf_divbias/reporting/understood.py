"""What was understood of the data, for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

_MOST_LINES, _MOST_COLUMNS = 30, 6


def count_columns(data: Mapping[str, Any]) -> dict[str, list[int]]:
    """Return the rows of each class in each split and, after train, in each of its environments."""
    environments = {f"train: {name}": counts for name, counts in data["environment_counts"].items()}
    return {"train": data["class_counts"]["train"], **environments, **data["class_counts"]}


def understood(data: Mapping[str, Any], classes: Sequence[str]) -> str:
    """Return the columns, the counts and the findings of a survey."""
    counts = count_columns(data)
    across = len(classes) <= _MOST_COLUMNS
    titles, lines = (list(classes), list(counts)) if across else (list(counts), list(classes))
    table = Table("Rows" if across else "Class")
    for title in titles[:_MOST_COLUMNS]:
        table.add_column(Text(title), justify="right")
    for index, line in enumerate(lines[:_MOST_LINES]):
        cells = counts[line] if across else [column[index] for column in counts.values()]
        table.add_row(Text(line), *(f"{cell:,}" for cell in cells[:_MOST_COLUMNS]))
    if len(lines) > _MOST_LINES or len(titles) > _MOST_COLUMNS:
        table.caption = "More counts are in results.json."
    console = Console(color_system=None)
    with console.capture() as drawn:
        console.print(table)
    columns = ", ".join(f"{role} = {name!r}" for role, name in data["columns"].items())
    rows = ", ".join(f"{name} {count:,}" for name, count in data["rows"].items())
    opening = [f"Columns: {columns}.", f"Rows: {rows}. Classes: {len(classes):,}."]
    return "\n".join([*opening, drawn.get().rstrip(), *(f"Note: {finding}" for finding in data["findings"])])
