"""A run's versions, as a table for the terminal."""

from pathlib import PurePath

from pandas import DataFrame, isna
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from hf_divbias.metrics.scores import METRICS
from hf_divbias.reporting.standing import Figure


def print_history(versions: DataFrame) -> None:
    """Print what `Run.history` returns."""
    metrics = " or ".join(METRICS[name] for name in versions.metric.unique())
    caption = (
        "* is in use. Labels are those of the version's target + those of earlier ones. The estimate is the "
        f"{metrics} on that target, in percent, with a 90% interval."
    )
    titles = "Version", "Date", "Target", "Labels", "Classes", "Model", "Estimate"
    columns = (Column(title, overflow="fold", no_wrap=title != "Target") for title in titles)
    table = Table(*columns, caption=caption, caption_justify="left", box=None, pad_edge=False)
    for one in versions.itertuples():
        earlier, figure = one.labels - one.target_labels, Figure(one.estimate, one.low, one.high, decimals=0)
        target = "" if isna(one.target_number) else f"{one.target_number:.0f}"
        cells = (
            f"{one.version}{' *' * one.in_use}",
            one.time[:10],
            target + ("" if isna(one.target) else f": {PurePath(one.target).name}"),
            f"{one.target_labels:,}" + f" + {earlier:,}" * bool(earlier),
            f"{one.classes:,}",
            one.head,
            "" if isna(one.estimate) else figure.number + (figure.limits and f" ({figure.limits})"),
        )
        table.add_row(*map(Text, cells))
    Console().print(table)
